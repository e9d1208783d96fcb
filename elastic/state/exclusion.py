"""`checkpoint.exclude`: a checkpoint leaves out only what a worker would build again."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

import torch

from elastic.comm.shards import local, split_dims
from elastic.comm.team import Team, meet
from elastic.errors import ConfigError
from elastic.state.snapshot import digest_of, model_tensors

if TYPE_CHECKING:
    from elastic.step.learner import Learner

_CHUNK = 1 << 22
_ROUNDING = 1e-7
"""Other hardware may build the same weights with other last bits."""


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


class Exclusions:
    """Siblings make it together, from a model as it was built."""

    def __init__(self, learner: Learner) -> None:
        patterns = learner.config.checkpoint.exclude
        built = {key: t for key, t in model_tensors(learner).items() if is_excluded(key, patterns)}
        self._digests = {key: digest_of(local(tensor)) for key, tensor in built.items()}
        self._magnitudes = _magnitudes(learner, built)

    def agree(self, learner: Learner, team: Team) -> dict[str, float]:
        """The keys to leave out, each with its magnitude. Every member calls it."""
        if not self._digests:
            return {}
        changed = []
        if team.rank == 0:
            learner.pulse.enter("audit")
            now = model_tensors(learner)
            changed = [k for k, built in self._digests.items() if digest_of(local(now[k])) != built]
        learner.pulse.enter("vote")
        on_any_shard = {key for part in team.vote(changed)[0] for key in part}
        return {key: value for key, value in self._magnitudes.items() if key not in on_any_shard}


def check_rebuilt(learner: Learner, left_out: Mapping[str, float], checkpoint: str) -> None:
    """Before a restore: is what the checkpoint lacks the same in this newly built model?"""
    if problem := mismatch(_magnitudes(learner, left_out), left_out, checkpoint):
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


def _magnitudes(learner: Learner, keys: Collection[str]) -> dict[str, float]:
    if not keys:
        return {}
    tensors, own = model_tensors(learner), dict.fromkeys(keys, 0.0)
    for key in keys:
        if learner.mesh.owns(split_dims(tensors[key])):
            own[key] = magnitude(local(tensors[key]))
    parts = meet(learner.mesh.siblings, learner.pulse, own)
    return {key: sum(part[key] for part in parts) for key in keys}
