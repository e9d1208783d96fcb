"""A checkpoint's weights in a form that other programs load, for `Result` and `elastic export`."""

import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import nn

from elastic.errors import CheckpointError, ConfigError
from elastic.ray_backend.pickling import dumps_by_value
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder, is_uri
from elastic.state.exclusion import magnitude, mismatch
from elastic.state.loading import initialize, read_weights
from elastic.state.tensor_files import write_file
from elastic.task import Task, method_of
from elastic.util.copying import copy_as_pickled
from elastic.util.credentials import without_credentials
from elastic.util.file_modes import give_default_mode
from elastic.util.hash_seed import own_hash_seed
from elastic.util.other_process import call_under_hash_seed
from elastic.util.seeds import seed_all, unchanged_generators
from elastic.worker.materialize import Blueprint

TENSORS = "model.safetensors"


def manifest_of(checkpoint: Folder) -> dict[str, Any]:
    """That of a verified checkpoint. It is empty for the folder of a bare safetensors file."""
    has_one = checkpoint.exists(checkpoints.MANIFEST)
    return json.loads(checkpoint.read(checkpoints.MANIFEST)) if has_one else {}


def destination(folder: str | os.PathLike[str]) -> Path:
    out = Path(folder).expanduser().resolve()
    with _disk_errors(out):
        if is_uri(os.fspath(folder)) or (out.exists() and (not out.is_dir() or any(out.iterdir()))):
            shown = without_credentials(os.fspath(folder))
            raise ConfigError(f"Cannot export to {shown}. Give a new or empty local folder.")
    return out


@contextlib.contextmanager
def drafting(out: Path) -> Iterator[str]:
    """A folder whose content moves to `out` after the block. A failure leaves `out` empty."""
    with _disk_errors(out):
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out, prefix=".draft-") as draft:
            yield draft
            for file in Path(draft).rglob("*"):
                if file.is_file() and not file.is_symlink():
                    give_default_mode(file)
            for entry in list(Path(draft).iterdir()):
                entry.rename(out / entry.name)


@contextlib.contextmanager
def _disk_errors(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise CheckpointError(f"Cannot export to {out}: {error}") from None


def through_task(
    task: Task, seed: int, init_from: str | None, checkpoint: Folder, out: Path, merge: bool
) -> None:
    """Let a copy of `task` build its model again, and write it with the checkpoint's weights."""
    with drafting(out) as draft:  # also here, since an interrupt kills any other process
        write = partial(_build_and_write, task, seed, init_from, checkpoint, Path(draft), merge)
        _as_on_a_worker(write, checkpoint)


def rebuilt_weights(
    task: Task, seed: int, init_from: str | None, checkpoint: Folder
) -> dict[str, Any]:
    """The initial weights, checked against those that the checkpoint has left out."""
    weights = _as_on_a_worker(partial(_initial_weights, task, seed, init_from), checkpoint)
    check_left_out(weights, checkpoint, "elastic.load_weights() returns the other weights.")
    return dict(weights)


def _as_on_a_worker(call: Callable[[], Any], checkpoint: Folder) -> Any:
    """Pickled, and under the run's hash seed. Else labels from a set would have another order."""
    hash_seed = manifest_of(checkpoint).get("hash_seed")
    if hash_seed is None or hash_seed == own_hash_seed():
        return copy_as_pickled(call)()
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():
        from elastic.ray_backend.beside import call_as_ray_task

        return call_as_ray_task(hash_seed, call)  # the Task may hold objects of that Ray
    return call_under_hash_seed(hash_seed, dumps_by_value(call))


def _build_and_write(
    task: Task, seed: int, init_from: str | None, checkpoint: Folder, out: Path, merge: bool
) -> None:
    model = initial_model(task, seed, init_from)
    load_trained(model, read_weights(checkpoint), checkpoint)
    write_model(task, model, out, merge)


def _initial_weights(task: Task, seed: int, init_from: str | None) -> Any:
    return initial_model(task, seed, init_from).state_dict()


def initial_model(task: Task, seed: int, init_from: str | None, with_data: bool = True) -> Any:
    """The Task's model as a worker makes it, whole and on the CPU. It sets `task` up."""
    cpu = torch.device("cpu")
    with unchanged_generators():
        if with_data:
            seed_all(seed, "setup")
            task.setup(cpu)
            for method in ("dataset", "eval_dataset"):
                seed_all(seed, method)
                method_of(task, method)()
        seed_all(seed, "model")
        model = method_of(task, "model")()
        if blueprint := Blueprint.of(model):
            blueprint.materialize(model, cpu, seed)
    if init_from:
        initialize(model, init_from)
    return model.cpu()


def check_left_out(built: Mapping[str, Any], checkpoint: Folder, way_out: str) -> None:
    """Raise unless `built` has the weights that the checkpoint lacks."""
    absent = checkpoints.left_out(checkpoint)
    magnitudes = {key: magnitude(built[key]) if key in built else -1.0 for key in absent}
    if problem := mismatch(magnitudes, absent, str(checkpoint)):
        raise CheckpointError(f"{problem} {way_out}")


def load_trained(model: nn.Module, weights: Mapping[str, Any], checkpoint: Folder) -> None:
    """Give an `initial_model` the checkpoint's `weights`, or raise if it is another model."""
    way_out = "Export with the Task and the first weights that the run had."
    state = model.state_dict(keep_vars=True)
    absent: Mapping[str, float] = {}
    if manifest_of(checkpoint):
        check_left_out(state, checkpoint, way_out)
        absent = checkpoints.left_out(checkpoint)
    # Tensors are compared by identity, since one key of a tied weight covers its others.
    covered = {id(state[key]) for key in (*weights, *absent) if key in state}
    misfits = [f"they lack {key}" for key, value in state.items() if id(value) not in covered]
    misfits += [f"it lacks {key}" for key in weights if key not in state]
    for key, buffer in list(model.named_buffers()):
        if key in weights and weights[key].shape != buffer.shape:  # as it may, after training
            home, _, name = key.rpartition(".")
            setattr(model.get_submodule(home), name, torch.empty_like(weights[key]))
    state.clear()  # what stays is the modules' versions, which some need in order to load
    state.update(weights)
    try:
        model.load_state_dict(state, strict=False)
    except RuntimeError as error:
        misfits += str(error).splitlines()[1:]
    if misfits:
        raise CheckpointError(
            f"The weights of {checkpoint} do not fit the Task's model ({misfits[0].strip()}). "
            f"{way_out}"
        )


def write_model(task: Task, model: Any, out: Path, merge: bool) -> None:
    """Let the Task write its trained `model`. With `merge`, the adapter is folded in first."""
    if merge:
        if not hasattr(model, "merge_and_unload"):
            raise no_adapter()
        _untie_adapted_weights(model)
        model = model.merge_and_unload()
    model.eval()
    with drafting(out) as draft:
        method_of(task, "export_model")(model, draft)


def _untie_adapted_weights(model: nn.Module) -> None:
    """PEFT merges in place, which would also change the embeddings that a head is tied to."""
    users = Counter(id(weight) for each in model.modules() for weight in each.parameters(False))
    for module in model.modules():
        layer: Any = getattr(module, "base_layer", None)
        if users[id(getattr(layer, "weight", None))] > 1:
            layer.weight = nn.Parameter(layer.weight.detach().clone(), layer.weight.requires_grad)


def no_adapter() -> ConfigError:
    return ConfigError(
        "There is nothing to merge: the run's model has no adapter, as one from PEFT has. "
        "Export it without merging."
    )


def write_tensors(weights: Mapping[str, Any], out: Path) -> None:
    """One safetensors file, with every key."""
    tensors = {}
    seen = set()
    for key, value in weights.items():
        if isinstance(value, torch.Tensor):
            # safetensors cannot tie weights, and load_state_dict wants every key.
            tensors[key] = value.clone() if id(value) in seen else value
            seen.add(id(value))
        else:
            print(f"elastic: left out {key}, which is not a tensor", file=sys.stderr)
    with drafting(out) as draft:
        write_file(tensors, os.path.join(draft, TENSORS), {})
