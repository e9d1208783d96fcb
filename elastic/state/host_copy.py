"""A snapshot in host memory, which outlives its model and can pass from worker to worker."""

import contextlib
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from elastic.comm.group import Group
from elastic.comm.shards import as_bytes
from elastic.ray_backend import pickling
from elastic.state.pinned import HostBlock
from elastic.state.snapshot import MODEL, Snapshot, install
from elastic.state.train_state import TrainState

_CHUNK = 8 << 20
Layout = list[tuple[torch.dtype, tuple[int, ...]]]


@dataclass(eq=False)
class HostCopy:
    tree: dict[str, Any]
    keys: list[list[str]]
    """Those of each tensor. A tied weight has several."""
    tensors: list[torch.Tensor]
    note: Any
    """Whatever else should travel with it."""
    block: HostBlock | None = None
    """The memory of `tensors`, if a later copy may use it again."""

    @staticmethod
    def view(snapshot: Snapshot, note: Any, extra: Mapping[str, torch.Tensor]) -> "HostCopy":
        """Still on the device, and true only until the next update. It adds `extra` tensors."""
        pieces = snapshot.steadied().distinct()
        tensors = [piece.tensor for _, piece in pieces]
        named = [keys for keys, _ in pieces] + [[key] for key in extra]
        return HostCopy(snapshot.tree, named, [*tensors, *extra.values()], note)

    @property
    def layout(self) -> Layout:
        return [(tensor.dtype, tuple(tensor.shape)) for tensor in self.tensors]

    def by_key(self) -> dict[str, torch.Tensor]:
        pairs = zip(self.keys, self.tensors, strict=True)
        return {key: tensor for keys, tensor in pairs for key in keys}

    def on_host(self) -> "HostCopy":
        """For the view of a state that will never change again. On the CPU it copies nothing."""
        return HostCopy(self.tree, self.keys, [each.cpu() for each in self.tensors], self.note)

    def copied(self, spare: "HostCopy | None", stream: torch.cuda.Stream | None) -> "HostCopy":
        """From any thread. It uses the memory of `spare` if that fits."""
        block = _room(self.layout, spare)
        if stream:
            torch.cuda.set_device(stream.device)
            with contextlib.suppress(RuntimeError):  # the copy is then just slower
                block.pin()
        copy_tensors(block.tensors, self.tensors, stream)
        return HostCopy(self.tree, self.keys, block.tensors, self.note, block)

    def install(self, state: TrainState) -> None:
        """Like `install`, but the state neither changes the copy nor keeps its memory alive."""
        weights = {MODEL + name for name in state.parameters}  # these are copied in any case
        parts: dict[str, torch.Tensor] = {}
        for keys, tensor in zip(self.keys, self.tensors, strict=True):
            is_copied = not weights.isdisjoint(keys)
            parts |= dict.fromkeys(keys, tensor if is_copied else tensor.clone())
        install(state, self.tree, parts)


def copy_tensors(
    targets: Sequence[torch.Tensor],
    sources: Sequence[torch.Tensor],
    stream: torch.cuda.Stream | None,
) -> None:
    """On a side thread. A GPU's tensors leave on `stream`, beside the step's kernels."""
    if stream:
        torch.cuda.set_device(stream.device)  # a new thread is on device 0
        torch.cuda.set_stream(stream)
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)
    if stream:
        stream.synchronize()


def exchange(
    group: Group, sends: Mapping[int, HostCopy], receives: Mapping[int, HostCopy | None]
) -> list[HostCopy]:
    """Send copies to these ranks, and get one from each of `receives`, in its spare if it fits."""
    headers = {
        peer: _as_tensor(pickling.dumps((copy.tree, copy.keys, copy.layout, copy.note)))
        for peer, copy in sends.items()
    }
    lengths = {peer: torch.zeros(1, dtype=torch.int64) for peer in receives}
    own_lengths = [(peer, torch.tensor([len(header)])) for peer, header in headers.items()]
    group.exchange(own_lengths, list(lengths.items()))
    heard = {peer: torch.empty(int(n), dtype=torch.uint8) for peer, n in lengths.items()}
    group.exchange(list(headers.items()), list(heard.items()))
    received = {}
    for peer, header in heard.items():
        tree, keys, layout, note = pickle.loads(header.numpy().data)
        block = _room(layout, receives[peer])
        received[peer] = HostCopy(tree, keys, block.tensors, note, block)
    group.exchange(_chunks(sends), _chunks(received))
    return list(received.values())


def _room(layout: Layout, spare: HostCopy | None) -> HostBlock:
    if spare and spare.block and spare.layout == layout:
        return spare.block
    return HostBlock([torch.empty(shape, dtype=dtype, device="meta") for dtype, shape in layout])


def _chunks(copies: Mapping[int, HostCopy]) -> list[tuple[int, torch.Tensor]]:
    return [
        (peer, chunk)
        for peer, copy in copies.items()
        for tensor in copy.tensors
        if tensor.numel()
        for chunk in as_bytes(tensor).split(_CHUNK)
    ]


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
