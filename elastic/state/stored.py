"""Where a checkpoint differs from a snapshot.

Its model is for use elsewhere, so that has the weights that are evaluated. Where an optimizer
trains on others, those are stored too. And outside the model it holds no tensor twice.
"""

from dataclasses import replace
from typing import Any

import torch

from elastic.comm.shards import local
from elastic.state.part import MODEL, Piece
from elastic.state.snapshot import Snapshot, capture, layouts, model_tensors
from elastic.state.train_state import TrainState

_TRAINED = "training_weights/"


def for_checkpoint(state: TrainState) -> Snapshot:
    """Like `capture`. It changes no bit of the state, so only the workers that save call it."""
    snapshot = capture(state)
    pieces = dict(snapshot.pieces)
    trained = []
    if switched := set(state.optimizers.switched()):
        with state.optimizers.evaluation_weights():
            evaluated = {p: local(p).to("cpu", copy=True) for p in switched}
        for key, tensor in model_tensors(state).items():
            if tensor in switched:
                trained.append(key)
                pieces[_TRAINED + key] = piece = pieces[MODEL + key]
                pieces[MODEL + key] = replace(piece, tensor=evaluated[tensor])
    first_keys: dict[int, str] = {}
    aliases = {}
    unique: dict[str, Piece] = {}
    for key, piece in pieces.items():
        if key.startswith(MODEL) or first_keys.setdefault(id(piece), key) == key:
            unique[key] = piece
        else:
            aliases[key] = first_keys[id(piece)]
    return Snapshot(snapshot.tree | {"training_weights": trained, "aliases": aliases}, unique)


def stored_layouts(state: TrainState, tree: dict[str, Any]) -> dict[str, torch.Tensor]:
    """`layouts`, for the keys of a checkpoint."""
    like = layouts(state, tree)
    return like | {_TRAINED + key: like[MODEL + key] for key in tree.get("training_weights", ())}


def for_training(tree: dict[str, Any], tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """A checkpoint's tensors as `install` takes them."""
    parts = tensors | {key: tensors[first] for key, first in tree.get("aliases", {}).items()}
    for key in tree.get("training_weights", ()):
        parts[MODEL + key] = parts.pop(_TRAINED + key)
    return parts
