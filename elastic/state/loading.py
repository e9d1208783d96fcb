"""Reading checkpoints onto any mesh: each worker takes just the regions that it holds."""

import json
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError

from elastic.comm.shards import is_sharded, local, region
from elastic.errors import CheckpointError, ConfigError
from elastic.protocol.phases import PhaseTracker
from elastic.rundir import checkpoints
from elastic.rundir.pinning import find_pinned
from elastic.rundir.storage import Folder
from elastic.state.codec import decode
from elastic.state.exclusion import check_rebuilt
from elastic.state.module_loading import load_state_dict
from elastic.state.snapshot import MODEL, install, layouts
from elastic.state.stored import for_training, stored_layouts
from elastic.state.tensor_files import mapped_tensors
from elastic.state.tensor_ranges import Region, open_regions
from elastic.state.train_state import TrainState
from elastic.util.credentials import without_credentials

_OF_THE_MODEL = ("model", "strides", "frozen", "eval_mode", "step")
"""Entries of `state.json`. Strides, and which parameters are frozen, decide which kernels run."""


def read_tensors(
    folder: Folder, files: Iterable[str], like: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Tensors by snapshot key: whole, or this worker's region where `like` has a sharded one."""

    def region_of(prefix: str, stored: str) -> Region | None:
        live = like.get(prefix + stored)
        return region(live) if live is not None and is_sharded(live) else None

    tensors: dict[str, torch.Tensor] = {}
    for name in files:
        prefix = (
            "" if name.startswith("training") and folder.exists(checkpoints.MANIFEST) else MODEL
        )
        with open_regions(folder, name, partial(region_of, prefix)) as file:
            parts = json.loads((file.metadata() or {}).get("parts", "{}"))
            for stored, source in mapped_tensors(file):
                key = prefix + stored
                place = parts.get(stored, {"shape": source.shape, "offset": [0] * source.dim()})
                if (wanted := region_of(prefix, stored)) is None:
                    wanted = tuple(slice(0, length) for length in place["shape"])
                else:
                    _check_shape(stored, place["shape"], like[key], folder)
                if key not in tensors:
                    tensors[key] = source.new_empty([s.stop - s.start for s in wanted])
                _copy_overlap(tensors[key], [s.start for s in wanted], source, place["offset"])
    return tensors


def _copy_overlap(
    target: torch.Tensor, target_at: list[int], source: torch.Tensor, source_at: list[int]
) -> None:
    for dim, (here, there) in enumerate(zip(target_at, source_at, strict=True)):
        start = max(here, there)
        length = min(here + target.shape[dim], there + source.shape[dim]) - start
        if length <= 0:
            return
        target = target.narrow(dim, start - here, length)
        source = source.narrow(dim, start - there, length)
    target.copy_(source)


def _check_shape(key: str, shape: Any, like: torch.Tensor, folder: Folder) -> None:
    if tuple(shape) != tuple(like.shape):
        raise ConfigError(
            f"{key} has shape {tuple(shape)} in {folder}, but {tuple(like.shape)} in the model."
        )


def restore(state: TrainState, checkpoint: Folder, phases: PhaseTracker) -> None:
    """Install a checkpoint that has been verified. Siblings call it together."""
    tree = json.loads(checkpoint.read("state.json"))
    check_rebuilt(state, tree.get("left_out", {}), str(checkpoint), phases)
    files = checkpoints.tensor_files(checkpoint, ("model", "training"))
    tensors = read_tensors(checkpoint, files, stored_layouts(state, tree))
    install(state, tree, for_training(tree, tensors))


def restore_model(state: TrainState, checkpoint: Folder, phases: PhaseTracker) -> None:
    """Like `restore`, for the model alone, with the weights that are evaluated."""
    tree = json.loads(checkpoint.read("state.json"))
    check_rebuilt(state, tree.get("left_out", {}), str(checkpoint), phases)
    tree = {name: tree[name] for name in _OF_THE_MODEL if name in tree} | {"follows": {}}
    files = checkpoints.tensor_files(checkpoint, "model")
    tensors = read_tensors(checkpoint, files, layouts(state, tree))
    for key, parameter in state.parameters.items():
        if MODEL + key in tensors and not is_sharded(parameter):
            _check_shape(key, tensors[MODEL + key].shape, parameter, checkpoint)
    _check_ties(state.model, _model_weights(tree["model"], tensors), checkpoint)
    install(state, tree, tensors)


def _check_ties(model: torch.nn.Module, weights: Mapping[str, Any], folder: Folder) -> None:
    """Else the last of two weights would silently overwrite the first."""
    firsts: dict[int, str] = {}
    for key, live in model.state_dict(keep_vars=True).items():
        if isinstance(saved := weights.get(key), torch.Tensor):
            first = firsts.setdefault(id(live), key)
            if saved is not weights[first] and not torch.equal(local(saved), local(weights[first])):
                raise ConfigError(
                    f"{first} and {key} are one tensor in the model, but differ in {folder}. "
                    "Evaluate with the model that was trained, whose weights were not tied."
                )


def read_found(
    folder: Folder, files: list[str], like: Mapping[str, torch.Tensor]
) -> dict[str, Any]:
    """The weights that `checkpoints.find_weights` has found, and so verified."""
    try:
        tensors = read_tensors(folder, files, like)
        if not folder.exists(checkpoints.MANIFEST):
            return {key[len(MODEL) :]: tensor for key, tensor in tensors.items()}
        tree = json.loads(folder.read("state.json"))["model"]
    except (OSError, SafetensorError) as error:
        raise CheckpointError(without_credentials(f"Cannot read {folder}: {error}")) from None
    return _model_weights(tree, tensors)


def _model_weights(tree: Any, tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    absent = torch.empty(0)
    weights = decode(tree, lambda key: tensors.get(key, absent))
    return {key: value for key, value in weights.items() if value is not absent}


def read_weights(checkpoint: Folder) -> dict[str, Any]:
    checkpoints.verify(checkpoint)
    return read_found(checkpoint, checkpoints.tensor_files(checkpoint, "model"), {})


def load_weights(location: str | os.PathLike[str]) -> dict[str, Any]:
    """A model's state dict, as whole CPU tensors, from a run folder or a checkpoint.

    Keys that `checkpoint.exclude` left out are absent.
    """
    return read_found(*checkpoints.find_weights(location), {})


def initialize(model: torch.nn.Module, location: str) -> set[str]:
    """`run.init_from`: load weights, and nothing else. Returns the keys that it covered."""
    return load_into(model, *find_pinned(location), asked_by="run.init_from")


@torch.no_grad()
def load_into(
    model: torch.nn.Module,
    folder: Folder,
    files: list[str],
    asked_by: str,
    check_ties: bool = False,
) -> set[str]:
    """Copy the weights of verified files into the model. Returns the keys that they covered."""
    live = model.state_dict(keep_vars=True)
    tensors = {key: value for key, value in live.items() if isinstance(value, torch.Tensor)}
    weights = read_found(folder, files, {MODEL + key: t for key, t in tensors.items()})
    if unknown := [key for key in weights if key not in live]:
        raise ConfigError(
            f"{asked_by}: {folder} has {len(unknown)} weights that the model lacks, such as "
            f"{unknown[0]}. To load a part of them, do so in model() with elastic.load_weights()."
        )
    if check_ties:
        _check_ties(model, weights, folder)
    for key in sorted(weights.keys() & tensors.keys()):
        if not is_sharded(tensors[key]):
            _check_shape(key, weights[key].shape, tensors[key], folder)
        local(tensors[key]).copy_(weights[key])
    if extra := {key: value for key, value in weights.items() if key not in tensors}:
        load_state_dict(model, extra)
    loaded = {id(tensors[key]) for key in weights if key in tensors}
    return set(weights) | {key for key, tensor in tensors.items() if id(tensor) in loaded}
