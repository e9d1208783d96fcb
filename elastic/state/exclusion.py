"""`checkpoint.exclude`: a checkpoint leaves out only what a worker would build again."""

import math
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

import torch

from elastic.comm.generation import GenerationGroups, meet
from elastic.comm.shards import digest_of, local, split_dims
from elastic.errors import ConfigError
from elastic.protocol.phases import PhaseTracker
from elastic.state.snapshot import model_tensors
from elastic.state.train_state import TrainState

_CHUNK = 1 << 22
_ROUNDING = 1e-7
"""Other hardware may build the same weights with other last bits."""


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def excluded_by(model: torch.nn.Module) -> set[str]:
    """The keys that the model itself names, in `elastic_exclude`, as frozen and built again."""
    return set(getattr(model, "elastic_exclude", ()))


class Exclusions:
    """The excluded weights as they were built. Siblings make theirs together."""

    def __init__(self, state: TrainState, patterns: Sequence[str], phases: PhaseTracker) -> None:
        self._state = state
        self._phases = phases
        named = excluded_by(state.model)
        tensors = model_tensors(state).items()
        built = {key: t for key, t in tensors if key in named or is_excluded(key, patterns)}
        self._digests = {key: digest_of(local(tensor)) for key, tensor in built.items()}
        self._magnitudes = _magnitudes(state, built, phases)

    def agree(self, groups: GenerationGroups) -> dict[str, float]:
        """The keys that are still as built, each with its magnitude. All members call it."""
        if not self._digests:
            return {}
        changed = self._changed() if groups.rank == 0 else []
        self._phases.enter("vote")
        on_any_shard = {key for part in groups.vote(changed)[0] for key in part}
        return {key: value for key, value in self._magnitudes.items() if key not in on_any_shard}

    def alone(self) -> dict[str, float]:
        """Like `agree`, without a vote. Shards cannot do without one, so they leave nothing out."""
        if self._state.mesh.size > 1:
            return {}
        changed = self._changed()
        return {key: value for key, value in self._magnitudes.items() if key not in changed}

    def _changed(self) -> list[str]:
        self._phases.enter("audit")
        now = model_tensors(self._state)
        return [key for key, built in self._digests.items() if digest_of(local(now[key])) != built]


def check_rebuilt(
    state: TrainState, left_out: Mapping[str, float], checkpoint: str, phases: PhaseTracker
) -> None:
    """Before a restore: raise unless this new model has the weights that the checkpoint lacks."""
    if problem := mismatch(_magnitudes(state, left_out, phases), left_out, checkpoint):
        raise ConfigError(
            f"{problem} Use the run.init_from and the model() that the run began with."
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
    """The sum of the finite absolute values, which unlike a digest adds up over shards."""
    wide = torch.complex128 if tensor.is_complex() else torch.float64
    chunks = tensor.reshape(-1).split(_CHUNK)
    return sum(chunk.to(wide).abs().nan_to_num_(0.0, 0.0).sum().item() for chunk in chunks)


def _magnitudes(state: TrainState, keys: Collection[str], phases: PhaseTracker) -> dict[str, float]:
    if not keys:
        return {}
    tensors = model_tensors(state)
    own = dict.fromkeys(keys, 0.0)
    for key in keys:
        if state.mesh.owns(split_dims(tensors[key])):
            own[key] = magnitude(local(tensors[key]))
    parts = meet(state.mesh.siblings, phases, own)
    return {key: sum(part[key] for part in parts) for key in keys}
