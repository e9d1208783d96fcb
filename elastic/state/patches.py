"""What a step has changed in a large buffer: the blocks that differ, or else all of it."""

import math
from typing import NamedTuple

import torch

from elastic.comm.shards import as_bytes
from elastic.state.readback import Readback, from_bytes, upload
from elastic.state.strides import clone

BLOCK = 4096
"""Bytes."""
_NUMBER = torch.int64.itemsize
Form = tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]
"""A tensor's dtype, shape and strides."""


class Patch(NamedTuple):
    """Describes the bytes that make a buffer's new value. It travels in the vote, without them."""

    buffer: int
    """The buffer's number."""
    form: Form
    blocks: int | None
    """The bytes are so many blocks, their numbers, and what lies past the buffer's last whole
    block. With None, they are the whole buffer."""

    @property
    def nbytes(self) -> int:
        dtype, shape, _ = self.form
        whole = math.prod(shape) * dtype.itemsize
        return whole if self.blocks is None else self.blocks * (BLOCK + _NUMBER) + whole % BLOCK

    def whole(self, data: torch.Tensor) -> torch.Tensor:
        return from_bytes(data, *self.form[:2])

    def write(self, data: torch.Tensor, target: torch.Tensor) -> None:
        """Put the blocks into `target`, for which `takes_blocks` must hold."""
        assert self.blocks is not None
        ends = [self.blocks * BLOCK, self.blocks * (BLOCK + _NUMBER)]
        blocks, numbers, rest = data.to(target.device).tensor_split(ends)
        body, tail = _cut(target)
        if self.blocks:
            body.index_copy_(0, numbers.view(torch.int64), blocks.view(-1, BLOCK))
        tail.copy_(rest)


class Rewrite:
    """A large buffer that a pass may have written, beside its committed value `kept`.

    It outlasts the `live` tensor's values, and waits for no device.
    """

    def __init__(self, buffer: int, live: torch.Tensor, kept: torch.Tensor) -> None:
        self._buffer = buffer
        self._kept = kept
        is_alike = form_of(live) == form_of(kept) and live.device == kept.device
        self.differs = differing_blocks(live, kept) if is_alike else None
        """Which blocks do, on the device. None if the two cannot be compared."""
        # On the CPU the comparison is there at once, so only what differs is copied.
        self._values = None if live.is_cpu else clone(live)
        self._found = self._patch(live, self.differs) if live.is_cpu else None

    def patch(self, readback: Readback) -> tuple[Patch, torch.Tensor] | None:
        """With its bytes, or None if nothing has changed. `readback` must have `differs`."""
        if self._values is not None:
            self._found = self._patch(self._values, readback.of(self.differs))
            self._values = None
        return self._found

    def _patch(
        self, new: torch.Tensor, differs: torch.Tensor | None
    ) -> tuple[Patch, torch.Tensor] | None:
        # As for a small buffer, zeros that have only changed their sign are no change.
        if differs is not None:
            if not differs.any():
                return None
            numbers = differs[:-1].nonzero().flatten()
            if takes_blocks(new) and 2 * len(numbers) < len(differs):
                return self._of_blocks(new, upload(numbers, new.device))
            if torch.equal(new, self._kept):
                return None
        own = new.clone(memory_format=torch.contiguous_format) if new.is_cpu else new
        return Patch(self._buffer, form_of(new), None), as_bytes(own)

    def _of_blocks(
        self, new: torch.Tensor, numbers: torch.Tensor
    ) -> tuple[Patch, torch.Tensor] | None:
        body, tail = _cut(new)
        old_body, old_tail = _cut(self._kept)
        blocks = body[numbers]
        pairs = ((blocks, old_body[numbers]), (tail, old_tail))
        if all(_equal_as(new.dtype, *pair) for pair in pairs):
            return None
        data = torch.cat([blocks.flatten(), as_bytes(numbers), tail])
        return Patch(self._buffer, form_of(new), len(numbers)), data


def form_of(tensor: torch.Tensor) -> Form:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()


def takes_blocks(tensor: torch.Tensor) -> bool:
    """Whether its bytes in row-major order are its memory."""
    return tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def differing_blocks(new: torch.Tensor, old: torch.Tensor) -> torch.Tensor:
    """Whether any bit differs: in each whole block, and last in the bytes past those."""
    body, tail = _cut(new)
    old_body, old_tail = _cut(old)
    if not (body.storage_offset() % _NUMBER or old_body.storage_offset() % _NUMBER):
        body = body.view(torch.int64)  # an eighth of the comparisons
        old_body = old_body.view(torch.int64)
    return torch.cat([(body != old_body).any(dim=1), (tail != old_tail).any(dim=0, keepdim=True)])


def _cut(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Its whole blocks as rows of bytes, and the bytes past them."""
    data = as_bytes(tensor)
    count = len(data) // BLOCK
    return data[: count * BLOCK].view(count, BLOCK), data[count * BLOCK :]


def _equal_as(dtype: torch.dtype, new: torch.Tensor, old: torch.Tensor) -> bool:
    return not new.numel() or torch.equal(new.view(dtype), old.view(dtype))
