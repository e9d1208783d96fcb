"""Module buffers (BatchNorm's statistics) change only with a committed step."""

import torch
from torch import nn

from elastic.comm.shards import as_bytes, local, shard_like

Changes = dict[int, tuple[torch.dtype, tuple[int, ...], bytes]]
"""New values by the buffer's number, small enough to travel in the vote."""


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
        return [buffer.clone() for buffer in self._live()]

    def commit(self) -> None:
        self._committed = self.copy()

    def restore(self) -> None:
        """Put the committed values back, undoing what a forward pass did."""
        targets = []
        sources = []
        for (module, name), kept in zip(self._homes, self._committed, strict=True):
            buffer = getattr(module, name)
            if (live := local(buffer)).shape == kept.shape and live.dtype == kept.dtype:
                targets.append(live)
                sources.append(kept)
            else:
                setattr(module, name, shard_like(kept.clone(), buffer))
        if targets:
            torch._foreach_copy_(targets, sources)

    def changes(self, values: list[torch.Tensor]) -> Changes:
        return {
            index: (new.dtype, tuple(new.shape), as_bytes(new.cpu()).numpy().tobytes())
            for index, (new, kept) in enumerate(zip(values, self._committed, strict=True))
            if new.dtype != kept.dtype or not torch.equal(new, kept)
        }

    def apply(self, changes: Changes) -> None:
        for index, (dtype, shape, data) in changes.items():
            new = (
                torch.frombuffer(bytearray(data), dtype=dtype)
                if data
                else torch.empty(0, dtype=dtype)
            )
            self._committed[index] = new.view(shape).to(
                self._committed[index].device, non_blocking=True
            )
        if changes:
            self.restore()
