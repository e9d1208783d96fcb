"""Module buffers (BatchNorm's statistics) change only with a committed step."""

import torch
from torch import nn

from elastic.comm.shards import host_bytes, local, shard_like
from elastic.state.strides import clone, strided_copy

Changes = dict[int, tuple[torch.dtype, tuple[int, ...], tuple[int, ...], bytes]]
"""By the buffer's number, its new dtype, shape, strides and values. They travel in the vote."""


class Buffers:
    """The committed values of the state dict's buffers. Others are caches, left to their module."""

    def __init__(self, model: nn.Module) -> None:
        self._homes = [
            (module, name)
            for module in model.modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._committed: list[torch.Tensor] = []
        self.commit()

    def _live(self) -> list[torch.Tensor]:
        return [local(getattr(module, name)) for module, name in self._homes]

    def copy(self) -> list[torch.Tensor]:
        return [clone(buffer) for buffer in self._live()]

    def commit(self) -> None:
        self._committed = self.copy()

    @torch.no_grad()
    def restore(self) -> None:
        """Put the committed values back, undoing what a forward pass did."""
        targets = []
        sources = []
        for (module, name), kept in zip(self._homes, self._committed, strict=True):
            buffer = getattr(module, name)
            # A buffer that was written from a graph would drag that graph into the next pass.
            if buffer.grad_fn is not None and buffer._base is None:
                buffer.detach_()  # in place, since two modules may share it. A view is replaced
            if _form(live := local(buffer)) == _form(kept) and buffer.grad_fn is None:
                targets.append(live)
                sources.append(kept)
            else:
                setattr(module, name, shard_like(clone(kept), buffer))
        if targets:
            torch._foreach_copy_(targets, sources)

    def changes(self, values: list[torch.Tensor]) -> Changes:
        return {
            index: (*_form(new), bytes(host_bytes(new)))
            for index, (new, kept) in enumerate(zip(values, self._committed, strict=True))
            if _form(new) != _form(kept) or not torch.equal(new, kept)
        }

    def apply(self, changes: Changes) -> None:
        for index, (dtype, shape, strides, data) in changes.items():
            new = (
                torch.frombuffer(bytearray(data), dtype=dtype)
                if data
                else torch.empty(0, dtype=dtype)
            )
            new = new.view(shape).to(self._committed[index].device, non_blocking=True)
            self._committed[index] = new if new.stride() == strides else strided_copy(new, strides)
        if changes:
            self.restore()


def _form(tensor: torch.Tensor) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
    return tensor.dtype, tuple(tensor.shape), tensor.stride()
