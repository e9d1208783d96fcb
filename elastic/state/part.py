"""What a part of the training state is, and where it puts and finds its tensors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from elastic.comm.mesh import Mesh
from elastic.comm.shards import is_sharded, local, offset, shard_like, split_dims
from elastic.state.strides import contiguous_strides, misalignment, strided_copy

MODEL = "model/"
"""The prefix of the keys of the model's state dict."""


class Part(Protocol):
    """Something that changes as a run trains. `TrainState.parts` lists them all, by name."""

    audited: bool
    """Whether replicas must agree on it. If not, it may hold a worker's own timings or caches."""

    def describe(self, name: str, recorder: "Recorder") -> Any:
        """Its state as JSON. Its tensors go to `recorder`, under keys that start with `name/`."""

    def restore(self, saved: Any, reader: "Reader") -> None:
        """Take on the state that `describe` gave, on any worker and mesh."""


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


class Recorder:
    """Collects a snapshot's tensors as views, and notes what their values do not tell."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._seen: dict[int, tuple[torch.Tensor, Piece]] = {}
        self._leaders: dict[int, tuple[str, torch.Tensor]] = {}
        self.pieces: dict[str, Piece] = {}
        self.follows: dict[str, str] = {}
        """For state that is shaped like its parameter, that parameter's name."""
        self.strides: dict[str, list[Any]] = {}
        """The strides and misalignment of each tensor that does not lie as it would by default."""
        self.on_device: list[str] = []
        """The keys outside the model whose tensors are not on the CPU."""

    def follow(self, tensor: torch.Tensor, name: str, parameter: torch.Tensor) -> None:
        """Call it before `keep`: `tensor` is sharded as this parameter is, on any mesh."""
        self._leaders[id(tensor)] = (name, parameter)

    def keep(self, key: str, tensor: torch.Tensor) -> None:
        if id(tensor) not in self._seen:
            owned = self._mesh.owns(split_dims(tensor))
            steady = isinstance(tensor, torch.nn.Parameter) or key.startswith("optimizer")
            piece = Piece(local(tensor), tuple(tensor.shape), offset(tensor), owned, steady)
            self._seen[id(tensor)] = (tensor, piece)
        self.pieces[key] = self._seen[id(tensor)][1]
        if key.startswith(MODEL):
            return
        default = contiguous_strides(tensor.shape)
        if leader := self._leaders.get(id(tensor)):
            self.follows[key] = leader[0]
            default = leader[1].stride()
        if not is_sharded(tensor):
            if tensor.stride() != default or misalignment(tensor):
                self.strides[key] = [list(tensor.stride()), misalignment(tensor)]
            if not tensor.is_cpu:
                self.on_device.append(key)


class Reader:
    """Hands out a snapshot's tensors, each laid out as it was when the snapshot was made.

    `like` has the live tensors whose sharding the keys take, and `stepped` those that the
    optimizers step, by name.
    """

    def __init__(
        self,
        tree: dict[str, Any],
        parts: Mapping[str, torch.Tensor],
        like: Mapping[str, torch.Tensor],
        stepped: Mapping[str, torch.Tensor],
    ) -> None:
        self.strides: dict[str, list[Any]] = tree.get("strides", {})
        self.absent = torch.empty(0)
        """Stands for a weight that the checkpoint left out."""
        self._follows = tree["follows"]
        self._dense_for_sparse = tree.get("sparse", ())  # format 1
        self._on_device = set(tree.get("on_device", ()))
        self._parts = parts
        self._like = like
        self._stepped = stepped
        self._home = local(next(iter(stepped.values()))).device
        self._made: dict[int, torch.Tensor] = {}

    def fetch(self, key: str) -> torch.Tensor:
        """Keys that shared a tensor get one again."""
        if key not in self._parts:
            return self.absent
        part = self._parts[key]
        if key.startswith(MODEL):  # these are copied into the model's own tensors
            return shard_like(part, self._like[key]) if key in self._like else part
        if id(part) not in self._made:
            self._made[id(part)] = self._laid_out(key, part)
        return self._made[id(part)]

    def _laid_out(self, key: str, part: torch.Tensor) -> torch.Tensor:
        if key in self._dense_for_sparse:
            return part.to_sparse(1).to(self._home)
        like = self._like.get(key)
        device = self._home if key in self._on_device else part.device
        strides, start = contiguous_strides(part.shape), 0
        if key in self._follows:
            # Fused optimizers need their state laid out as the parameter is.
            parameter = local(self._stepped[self._follows[key]])
            strides, device = parameter.stride(), parameter.device
        if key in self.strides and not (like is not None and is_sharded(like)):
            strides, start = self.strides[key]
        if (part.stride(), misalignment(part), part.device) != (tuple(strides), start, device):
            part = strided_copy(part, strides, start, device)
        return shard_like(part, like)
