"""`checkpoint.exclude`: a checkpoint leaves out only what a worker would build again."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch

from elastic.comm.generation import GenerationGroups, meet
from elastic.comm.shards import local, split_dims
from elastic.errors import ConfigError
from elastic.state.snapshot import digest_of, model_tensors

if TYPE_CHECKING:
    from elastic.step.context import StepContext

_CHUNK = 1 << 22
_ROUNDING = 1e-7
"""Other hardware may build the same weights with other last bits."""


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


class Exclusions:
    """Siblings make it together, from a model as it was built."""

    def __init__(self, context: StepContext) -> None:
        patterns = context.config.checkpoint.exclude
        built = {key: t for key, t in model_tensors(context).items() if is_excluded(key, patterns)}
        self._digests = {key: digest_of(local(tensor)) for key, tensor in built.items()}
        self._magnitudes = _magnitudes(context, built)

    def agree(self, context: StepContext, groups: GenerationGroups) -> dict[str, float]:
        """The keys to leave out, each with its magnitude. Every member calls it."""
        if not self._digests:
            return {}
        changed = []
        if groups.rank == 0:
            context.phases.enter("audit")
            now = model_tensors(context)
            changed = [k for k, built in self._digests.items() if digest_of(local(now[k])) != built]
        context.phases.enter("vote")
        on_any_shard = {key for part in groups.vote(changed)[0] for key in part}
        return {key: value for key, value in self._magnitudes.items() if key not in on_any_shard}


def check_rebuilt(context: StepContext, left_out: Mapping[str, float], checkpoint: str) -> None:
    """Before a restore: is what the checkpoint lacks the same in this newly built model?"""
    if problem := mismatch(_magnitudes(context, left_out), left_out, checkpoint):
        raise ConfigError(
            f"{problem} Resume with the run.init_from and the model() that the run began with."
        )


def mismatch(rebuilt: Mapping[str, float], left_out: Mapping[str, float], checkpoint: str) -> str:
    for key, expected in left_out.items():
        if not math.isclose(rebuilt[key], expected, rel_tol=_ROUNDING):
            return (
                f"{checkpoint} leaves out {key} (checkpoint.exclude), and model() and "
                "run.init_from now give it other values."
            )
    return ""


def magnitude(tensor: torch.Tensor) -> float:
    """The sum of its finite absolute values, which unlike a digest adds up over shards."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    chunks = tensor.reshape(-1).split(_CHUNK)
    return sum(chunk.to(wide).abs().nan_to_num_(0.0, 0.0).sum().item() for chunk in chunks)


def _magnitudes(context: StepContext, keys: Collection[str]) -> dict[str, float]:
    if not keys:
        return {}
    tensors, own = model_tensors(context), dict.fromkeys(keys, 0.0)
    for key in keys:
        if context.mesh.owns(split_dims(tensors[key])):
            own[key] = magnitude(local(tensors[key]))
    parts = meet(context.mesh.siblings, context.phases, own)
    return {key: sum(part[key] for part in parts) for key in keys}
