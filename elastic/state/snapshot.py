"""The training state as one value, for joiners and checkpoints alike."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import xxhash

from elastic.comm.shards import digest_of
from elastic.state.part import MODEL as MODEL
from elastic.state.part import Piece as Piece
from elastic.state.part import Reader, Recorder
from elastic.state.train_state import TrainState


@dataclass(frozen=True)
class Snapshot:
    tree: dict[str, Any]
    """JSON: everything but the tensors, which it names by their keys."""
    pieces: dict[str, Piece]
    """Tied weights are one Piece under several keys."""
    unaudited: frozenset[str] = frozenset()
    """The entries of `tree` in which replicas may differ."""

    def distinct(self) -> list[tuple[list[str], Piece]]:
        """Each piece once, with all its keys."""
        found: dict[int, tuple[list[str], Piece]] = {}
        for key, piece in self.pieces.items():
            found.setdefault(id(piece), ([], piece))[0].append(key)
        return list(found.values())

    def steadied(self) -> "Snapshot":
        """With copies of the tensors that a forward pass may change. True until the next update."""
        pieces: dict[str, Piece] = {}
        for keys, piece in self.distinct():
            kept = piece if piece.steady else replace(piece, tensor=piece.tensor.clone())
            pieces |= dict.fromkeys(keys, kept)
        return replace(self, pieces=pieces)


def capture(state: TrainState) -> Snapshot:
    """A snapshot that holds views of the live state, not copies."""
    recorder = Recorder(state.mesh)
    tree = {name: part.describe(name, recorder) for name, part in state.parts.items()}
    layout = {
        "follows": recorder.follows,
        "strides": recorder.strides,
        "on_device": recorder.on_device,
    }
    unaudited = [name for name, part in state.parts.items() if not part.audited]
    return Snapshot(tree | layout, recorder.pieces, frozenset([*unaudited, *layout]))


def capture_parameters(state: TrainState) -> Snapshot:
    """Views of the parameters alone. It calls none of the Task's code."""
    recorder = Recorder(state.mesh)
    for name, parameter in state.parameters.items():
        recorder.keep(MODEL + name, parameter)
    return Snapshot({}, recorder.pieces)


def model_tensors(state: TrainState) -> dict[str, torch.Tensor]:
    """The live tensors of the model's state dict."""
    entries = state.model.state_dict(keep_vars=True)
    return {key: value for key, value in entries.items() if isinstance(value, torch.Tensor)}


def layouts(state: TrainState, tree: dict[str, Any]) -> dict[str, torch.Tensor]:
    """For each key that may be sharded, the live tensor whose layout it takes here."""
    return {MODEL + key: value for key, value in model_tensors(state).items()} | {
        key: state.parameters[name] for key, name in tree["follows"].items()
    }


@torch.no_grad()
def install(state: TrainState, tree: dict[str, Any], parts: dict[str, torch.Tensor]) -> None:
    """Replace the state by a snapshot's. Call `StepContext.reset` afterwards.

    `parts` are this worker's pieces, with any strides. The state may keep them. Absent weights
    stay as built.
    """
    reader = Reader(tree, parts, layouts(state, tree), state.optimizers.stepped)
    for name, part in state.parts.items():
        if name in tree:
            part.restore(tree[name], reader)


def digest(snapshot: Snapshot, before_each: Callable[[], None] = lambda: None) -> str:
    """Equal on replicas that hold the same state. `before_each` tensor may raise, to give up."""
    hashed = _hash_of_tree(snapshot)
    for key in sorted(snapshot.pieces):
        if key.partition("/")[0] not in snapshot.unaudited:
            before_each()
            hashed.update(digest_of(snapshot.pieces[key].tensor))
    return hashed.hexdigest()


def outline(snapshot: Snapshot) -> str:
    """A digest that reads no tensor: equal if two states differ at most in the tensors' values."""
    hashed = _hash_of_tree(snapshot)
    for keys, piece in snapshot.distinct():
        hashed.update(repr((keys, piece.tensor.dtype, piece.shape, piece.tensor.is_cpu)).encode())
    return hashed.hexdigest()


def _hash_of_tree(snapshot: Snapshot) -> xxhash.xxh3_128:
    tree = {name: part for name, part in snapshot.tree.items() if name not in snapshot.unaudited}
    return xxhash.xxh3_128(json.dumps(tree, sort_keys=True).encode())
