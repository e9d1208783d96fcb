"""The training state as one value, for joiners and checkpoints alike."""

import json
from dataclasses import asdict, dataclass
from typing import Any

import torch
import xxhash

from elastic.comm.shards import as_bytes, local, offset, shard_like, split_dims
from elastic.state import optimizer_state
from elastic.state.codec import decode, encode
from elastic.state.loss_scale import LossScale
from elastic.state.train_state import TrainState

MODEL = "model/"
"""The prefix of the keys of the model's state dict."""


@dataclass(frozen=True)
class Piece:
    """The part of a tensor that one worker holds."""

    tensor: torch.Tensor
    shape: tuple[int, ...]
    """The shape of the whole tensor."""
    offset: tuple[int, ...]
    owned: bool
    """False if a sibling holds the same part and writes it to checkpoints."""
    steady: bool
    """The tensor stays as it is until the next update. A buffer changes in any forward pass."""


@dataclass(frozen=True)
class Snapshot:
    tree: dict[str, Any]
    """JSON: everything but the tensors, which it names by their keys."""
    pieces: dict[str, Piece]
    """Tied weights are one Piece under several keys."""


def capture(state: TrainState) -> Snapshot:
    """A snapshot that holds views of the live state, not copies."""
    pieces: dict[str, Piece] = {}
    seen: dict[int, tuple[torch.Tensor, Piece]] = {}
    follows: dict[str, str] = {}
    sparse: list[str] = []

    def keep(key: str, tensor: torch.Tensor) -> None:
        if tensor.is_sparse:
            sparse.append(key)
        if id(tensor) not in seen:
            owned = state.mesh.owns(split_dims(tensor))
            part = local(tensor)
            part = part.to_dense() if part.is_sparse else part
            steady = isinstance(tensor, torch.nn.Parameter) or key.startswith("optimizers/")
            piece = Piece(part, tuple(tensor.shape), offset(tensor), owned, steady)
            seen[id(tensor)] = (tensor, piece)
        pieces[key] = seen[id(tensor)][1]

    optimizers = state.optimizers
    dicts = {
        "model": state.model.state_dict(keep_vars=True),
        "optimizers": [
            optimizer_state.by_name(optimizer, optimizers.names, f"optimizers/{index}", follows)
            for index, optimizer in enumerate(optimizers.all)
        ],
        "schedulers": [scheduler.state_dict() for scheduler in optimizers.schedulers],
    }
    tree = {name: encode(value, name, keep) for name, value in dicts.items()}
    tree |= {
        "step": state.step,
        "skips": state.skips,
        "loss_scale": asdict(state.loss_scale),
        "frozen": [name for name, p in state.parameters.items() if not p.requires_grad],
        "follows": follows,
        "sparse": sparse,
    }
    return Snapshot(tree, pieces)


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

    `parts` are this worker's pieces, which the state may keep. Absent weights stay as built.
    """
    like = layouts(state, tree)
    stepped = {name: tensor for tensor, name in state.optimizers.names.items()}
    absent = torch.empty(0)

    def fetch(key: str) -> torch.Tensor:
        if key not in parts:
            return absent
        part = parts[key]
        if key in tree["sparse"]:
            return part.to_sparse(1).to(state.mesh.device)
        if key in tree["follows"]:
            # Fused optimizers need their state laid out as the parameter is.
            model = local(stepped[tree["follows"][key]])
            if part.device != model.device or part.stride() != model.stride():
                part = torch.empty_like(model, dtype=part.dtype).copy_(part)
        return shard_like(part, like[key]) if key in like else part

    weights = state.model.state_dict()
    weights.clear()  # what stays is the modules' versions, which some need in order to load
    weights.update((k, v) for k, v in decode(tree["model"], fetch).items() if v is not absent)
    _fit_buffers(state.model, weights)
    state.model.load_state_dict(weights, strict=False)
    for name, parameter in state.parameters.items():
        parameter.requires_grad_(name not in tree["frozen"])
    optimizers = state.optimizers
    for optimizer, saved in zip(optimizers.all, decode(tree["optimizers"], fetch), strict=True):
        optimizer_state.load(optimizer, saved, stepped)
    for scheduler, saved in zip(
        optimizers.schedulers, decode(tree["schedulers"], fetch), strict=True
    ):
        scheduler.load_state_dict(saved)
    if tree["loss_scale"]["enabled"] == state.loss_scale.enabled:
        state.loss_scale = LossScale(**tree["loss_scale"])
    state.step = tree["step"]
    state.skips = tree["skips"]


def _fit_buffers(model: torch.nn.Module, weights: dict[str, Any]) -> None:
    """Give each buffer its saved shape: it may have grown since the model was built."""
    for key, buffer in list(model.named_buffers()):
        if key in weights and weights[key].shape != buffer.shape:
            home, _, name = key.rpartition(".")
            setattr(model.get_submodule(home), name, buffer.new_empty(weights[key].shape))


def digest(snapshot: Snapshot) -> str:
    hashed = xxhash.xxh3_128(json.dumps(snapshot.tree, sort_keys=True).encode())
    for key in sorted(snapshot.pieces):
        hashed.update(digest_of(snapshot.pieces[key].tensor))
    return hashed.hexdigest()


def digest_of(tensor: torch.Tensor) -> bytes:
    data = as_bytes(tensor)
    return xxhash.xxh3_128_digest((data if data.is_cpu else fold(data).cpu()).numpy().data)


def fold(data: torch.Tensor) -> torch.Tensor:
    """Shrink bytes 4096-fold, so that little leaves the device. Any single change still shows."""
    body = len(data) // 32768 * 32768
    rows = data[:body] if data.storage_offset() % 8 == 0 else data[:body].clone()
    return torch.cat([as_bytes(rows.view(torch.int64).view(-1, 4096).sum(dim=1)), data[body:]])
