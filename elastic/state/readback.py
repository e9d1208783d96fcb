"""Small tensors on their way between the device and the host, many in one copy and with no wait."""

from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

import torch

from elastic.comm.shards import as_bytes

T = TypeVar("T")
Packed = tuple[torch.dtype, tuple[int, ...], bytes]
"""A tensor's dtype, shape and values."""


class Readback:
    """Queues one copy to the host, of those of `values` that are plain tensors on `device`."""

    def __init__(self, values: Iterable[object], device: torch.device) -> None:
        self._copies: dict[int, torch.Tensor] = {}
        self._event: torch.cuda.Event | None = None
        self._sources: list[torch.Tensor] = []
        """Kept alive, since their ids are the keys."""
        if device.type != "cpu":
            plain = (v for v in values if type(v) is torch.Tensor and v.layout == torch.strided)
            self._sources = [each for each in plain if each.device == device]
        if not self._sources:
            return
        self._sources.sort(key=lambda each: -each.itemsize)  # so that each starts aligned
        flat = torch.cat([as_bytes(each) for each in self._sources]).to("cpu", non_blocking=True)
        if device.type == "cuda":
            self._event = torch.cuda.current_stream(device).record_event()
        parts = flat.split([each.nbytes for each in self._sources])
        for source, part in zip(self._sources, parts, strict=True):
            self._copies[id(source)] = from_bytes(part, source.dtype, source.shape)

    def wait(self) -> None:
        """Call it before `of`. It returns at once if the device has been waited for since."""
        if self._event and not self._event.query():
            self._event.synchronize()

    def of(self, value: T) -> T:
        """The copy of `value`, or if none was made, `value` itself."""
        return cast(T, self._copies.get(id(value), value))


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A copy of a CPU tensor, queued behind the device's work."""
    if device.type == "cuda":
        tensor = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return tensor.to(device, non_blocking=True, copy=True)


def unpack(packed: Sequence[Packed], device: torch.device) -> list[torch.Tensor]:
    """These tensors on `device`, as views of one block of memory."""
    order = sorted(range(len(packed)), key=lambda at: -packed[at][0].itemsize)
    data = bytearray().join(packed[at][2] for at in order) + b"\0"  # torch refuses an empty buffer
    flat = upload(torch.frombuffer(data, dtype=torch.uint8), device)
    parts = dict(zip(order, flat[:-1].split([len(packed[at][2]) for at in order]), strict=True))
    return [from_bytes(parts[at], dtype, shape) for at, (dtype, shape, _) in enumerate(packed)]


def from_bytes(data: torch.Tensor, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """The inverse of `as_bytes`, as a view."""
    return data.view(dtype).view(shape) if data.numel() else data.new_empty(shape, dtype=dtype)
