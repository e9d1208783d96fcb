"""Memory for a worker's sums of gradients: on a GPU two buffers, and the rest on the host.

Only a sum of one or two leaves changes with every micro-batch. A larger one waits for its pair in
host memory, and travels there and back on a stream of its own, beside the next micro-batches.
"""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cached_property

import torch

from elastic.comm.shards import shard_like
from elastic.state.pinned import HostBlock
from elastic.step.reduce.buckets import Bucket, Slot

ON_A_GPU = 2


def is_accelerator(device: torch.device) -> bool:
    """Whether the device's memory is scarce and each operation is a kernel launch."""
    return device.type != "cpu"


class GradientBuffer:
    """Room for one whole gradient."""

    def __init__(self, flats: dict[Bucket, torch.Tensor], is_offloaded: bool) -> None:
        self.flats = flats
        self.is_offloaded = is_offloaded
        self.copied: torch.cuda.Event | None = None
        """The end of the copy stream's last use of it, if no other stream has waited for that."""

    @cached_property
    def views(self) -> dict[Slot, torch.Tensor]:
        return {
            slot: slot.view(flat) for bucket, flat in self.flats.items() for slot in bucket.slots
        }

    @cached_property
    def gradients(self) -> dict[Slot, torch.Tensor]:
        """The views, sharded as their parameters are."""
        return {slot: shard_like(view, slot.parameter) for slot, view in self.views.items()}

    def ready(self) -> "GradientBuffer":
        """Order the current stream's later work behind the copies."""
        if self.copied:
            self.copied.wait()
            self.copied = None
        return self

    def zero(self) -> None:
        for flat in self.ready().flats.values():
            flat.zero_()


class BufferPool:
    """Buffers are allocated when first needed, and then reused. Their padding stays zero."""

    def __init__(self, buckets: Sequence[Bucket], device: torch.device) -> None:
        self.device = device
        self.offloads = is_accelerator(device)
        self.all: list[GradientBuffer] = []
        self._buckets = buckets
        self._free: list[GradientBuffer] = []
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def reserve(self, count: int) -> None:
        """Allocate so many buffers on the device, or as many as it may have."""
        count = min(count, ON_A_GPU) if self.offloads else count
        while sum(not buffer.is_offloaded for buffer in self.all) < count:
            self._free.append(self._allocate(offloaded=False))

    def take(self, offloaded: bool = False) -> GradientBuffer:
        buffer = self.take_if_free(offloaded)
        return self._allocate(offloaded) if buffer is None else buffer

    def take_if_free(self, offloaded: bool = False) -> GradientBuffer | None:
        free = [buffer for buffer in self._free if buffer.is_offloaded == offloaded]
        if not free:
            return None
        # On a GPU, the one that has been free for longest is the least likely to be in a copy.
        buffer = free[0] if self.offloads else min(free, key=self.all.index)
        self._free.remove(buffer)
        return buffer if offloaded else buffer.ready()

    def release(self, buffer: GradientBuffer) -> None:
        self._free.append(buffer)

    def release_all(self, but: Sequence[GradientBuffer] = ()) -> None:
        self._free = [buffer for buffer in self.all if buffer not in but]

    def _allocate(self, offloaded: bool) -> GradientBuffer:
        device = "meta" if offloaded else self.device
        flats = [
            torch.zeros(each.length, dtype=each.dtype, device=device) for each in self._buckets
        ]
        if offloaded:
            block = HostBlock(flats)
            flats = block.tensors
            if self._stream:
                with contextlib.suppress(RuntimeError):  # the copies are then just slower
                    block.pin()
        self.all.append(GradientBuffer(dict(zip(self._buckets, flats, strict=True)), offloaded))
        return self.all[-1]

    @contextlib.contextmanager
    def copying(self, *buffers: GradientBuffer) -> Iterator[None]:
        """Work in this block goes to the copy stream, behind all the work so far.

        Name the `buffers` on the device that it uses.
        """
        if not self._stream:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            yield
        event = self._stream.record_event()
        for buffer in buffers:
            buffer.copied = event

    def finish_copies(self) -> None:
        """Order the current stream's later work behind all copies."""
        for buffer in self.all:
            buffer.ready()

    def on_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device, non_blocking=True)

    def set_aside(self, tensor: torch.Tensor) -> torch.Tensor:
        """`tensor` in memory that is not scarce, until `on_device` brings it back."""
        return tensor.to("cpu", non_blocking=True)
