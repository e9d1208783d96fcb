"""Module buffers (BatchNorm's statistics) change only with a committed step.

Each has a committed copy, which is put back after every pass. What micro-batch 0 left in a small
buffer travels in the vote. Of a large one, only the changed blocks travel, as a `Patch`. A very
large one that steps leave alone is watched instead, and costs nothing until something writes to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from elastic.comm.shards import host_bytes, local, shard_like
from elastic.state.patches import Form, Patch, Rewrite, differing_blocks, form_of, takes_blocks
from elastic.state.readback import Readback, unpack
from elastic.state.strides import clone, strided_copy
from elastic.state.write_watch import WriteWatch

LARGE = 64 << 10
"""Bytes."""
WATCHED = 8 << 20
"""Bytes. A watch restricts what a Task may do, so it is kept for buffers whose copies hurt."""
QUIET_STEPS = 2
"""Such a buffer is watched once so many steps in a row have not changed it."""

Changes = dict[int, tuple[Form, bytes]]
"""By a small buffer's number, its new form and values."""


@dataclass(frozen=True)
class Draft:
    """The buffers as a pass left them."""

    small: dict[int, tuple[torch.Tensor, torch.Tensor]]
    """By number: a copy, and the committed value."""
    large: list[Rewrite]
    """Those that it may have written."""

    def to_read(self) -> Iterator[torch.Tensor | None]:
        """What the `Readback` for `changes` and `patches` must have."""
        for new, kept in self.small.values():
            yield new
            if form_of(new) == form_of(kept):
                yield kept
        yield from (each.differs for each in self.large)

    def changes(self, readback: Readback) -> Changes:
        return {
            index: (form_of(new), bytes(host_bytes(readback.of(new))))
            for index, (new, kept) in self.small.items()
            if form_of(new) != form_of(kept) or not torch.equal(readback.of(new), readback.of(kept))
        }

    def patches(self, readback: Readback) -> dict[Patch, torch.Tensor]:
        return dict(found for each in self.large if (found := each.patch(readback)))


class Buffers:
    """The committed values of the state dict's buffers. Others are caches, left to their module."""

    def __init__(self, model: nn.Module) -> None:
        found = [
            (f"{prefix}.{name}".lstrip("."), (module, name))
            for prefix, module in model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if name not in module._non_persistent_buffers_set
        ]
        self._keys = [key for key, _ in found]
        self._homes = [home for _, home in found]
        self._committed = _copies(self.live())
        self._quiet = [0] * len(found)
        """For each large buffer, how many steps in a row have not changed it."""
        self._watches: dict[int, WriteWatch] = {}

    def live(self) -> list[torch.Tensor]:
        return [local(getattr(module, name)) for module, name in self._homes]

    def _live(self, index: int) -> torch.Tensor:
        return local(getattr(*self._homes[index]))

    def _touched(self) -> dict[int, torch.Tensor]:
        """By number, the live buffers that may differ from their committed values."""
        touched = dict(enumerate(self.live()))
        for index, watch in self._watches.items():
            if watch.is_untouched(touched[index]):
                del touched[index]
        return touched

    def _watch(self, indices: Iterable[int]) -> None:
        """Only once all buffers equal their committed values: several may share memory."""
        for index in indices:
            if self._quiet[index] >= QUIET_STEPS and self._committed[index].nbytes >= WATCHED:
                self._watches[index] = WriteWatch(self._live(index))

    def _note_change(self, index: int) -> None:
        self._quiet[index] = 0
        self._watches.pop(index, None)

    def copy(self) -> Draft:
        """What a pass has left in the buffers. It never waits for the device."""
        touched = self._touched()
        small = {index: live for index, live in touched.items() if live.nbytes < LARGE}
        copies = zip(small, _copies(list(small.values())), strict=True)
        return Draft(
            {index: (copy, self._committed[index]) for index, copy in copies},
            [Rewrite(i, live, self._committed[i]) for i, live in touched.items() if i not in small],
        )

    def commit(self) -> None:
        """Take the live values for the committed ones."""
        touched = self._touched()
        pairs = []
        for index, live in touched.items():
            kept = self._committed[index]
            if form_of(live) != form_of(kept):
                self._note_change(index)
            elif live.is_contiguous() and live.device == kept.device:
                pairs.append((kept, live))
                continue
            self._committed[index] = clone(live)
        _copy_all(pairs)
        self._watch(touched)

    def restore(self) -> None:
        """Put the committed values back, undoing what a forward pass did."""
        if self._homes:
            touched = self._touched()
            self._put_back(touched)
            self._watch(touched)

    def _put_back(self, touched: dict[int, torch.Tensor]) -> None:
        pairs = []
        for index, live in touched.items():
            module, name = self._homes[index]
            buffer = getattr(module, name)
            kept = self._committed[index]
            # A buffer that was written from a graph would drag that graph into the next pass.
            if buffer.grad_fn is not None and buffer._base is None:
                buffer.detach_()  # in place, since two modules may share it. A view is replaced
            if form_of(live) == form_of(kept) and buffer.grad_fn is None:
                pairs.append((live, kept))
            else:
                setattr(module, name, shard_like(clone(kept), buffer))
        _copy_all(pairs)

    def apply(self, changes: Changes, patches: Iterable[tuple[Patch, torch.Tensor]] = ()) -> None:
        """Commit a step's changes, to buffers that have been put back. It keeps a patch's bytes."""
        if not self._homes:
            return
        for index, kept in enumerate(self._committed):
            if kept.nbytes >= LARGE:
                self._quiet[index] += 1
        if changes:
            packed = [(dtype, shape, data) for (dtype, shape, _), data in changes.values()]
            values = unpack(packed, self._committed[min(changes)].device)
            for (index, (form, _)), new in zip(changes.items(), values, strict=True):
                self._replace(index, new, form)
        is_live = {patch.buffer: self._patch(patch, data) for patch, data in patches}
        # This also undoes an optimizer's writes, so it must not depend on a worker's own counts.
        if changes or is_live:
            self._put_back({i: live for i, live in self._touched().items() if not is_live.get(i)})

    def _replace(self, index: int, new: torch.Tensor, form: Form) -> None:
        self._note_change(index)
        new = new.to(self._committed[index].device)
        self._committed[index] = new if new.stride() == form[2] else strided_copy(new, form[2])

    def _patch(self, patch: Patch, data: torch.Tensor) -> bool:
        """Change the committed value. True if the live one has been changed too."""
        index = patch.buffer
        if patch.blocks is None:
            self._replace(index, patch.whole(data), patch.form)
            return False
        self._note_change(index)
        patch.write(data, self._committed[index])
        live = self._live(index)
        if fits := form_of(live) == patch.form and takes_blocks(live):
            patch.write(data, live)
        return fits

    def written_unseen(self) -> str | None:
        """The key of a buffer that has changed behind its watch. It reads all watched buffers."""
        for index, watch in self._watches.items():
            live = self._live(index)
            if watch.is_untouched(live) and differing_blocks(live, self._committed[index]).any():
                return self._keys[index]
        return None


def _copies(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each with the strides that it has, and in few launches."""
    copies = []
    pairs = []
    for tensor in tensors:
        copy = torch.empty_like(tensor)
        if copy.stride() == tensor.stride():
            pairs.append((copy, tensor))
        else:
            copy = clone(tensor)
        copies.append(copy)
    _copy_all(pairs)
    return copies


def _copy_all(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Targets and sources. A list of several dtypes would take a launch for each tensor."""
    by_dtype = defaultdict(list)
    for pair in pairs:
        by_dtype[pair[0].dtype].append(pair)
    for alike in by_dtype.values():
        targets, sources = zip(*alike, strict=True)
        torch._foreach_copy_(targets, sources)
