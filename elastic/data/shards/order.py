"""Which row comes at each position of an epoch. This decides users' bits, and must not change.

An epoch permutes the blocks, lays their rows end to end, and cuts them into one part for each lane.
A lane fills fixed slots of every global batch, so a node that keeps its slots reads only its lanes.
Within a lane, rows are shuffled in windows of a few blocks. Odd lanes take their windows backwards,
so that two lanes need the block that they share at the same time.
"""

import time
from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from elastic.data.sampler import permute
from elastic.data.shards.blocks import Blocks
from elastic.data.shards.layout import Layout
from elastic.util.seeds import derive

_CHUNK = 8192
_RENEW_S = 1.0


class _Lane(NamedTuple):
    """One epoch of a lane. Its offsets count the rows that it gives."""

    blocks: np.ndarray
    """In the order in which they are laid out."""
    edges: np.ndarray
    """Where each of them starts in the epoch's rows, and where the last ends."""
    windows: list[tuple[int, int, int]]
    """In the order of use: the range of `blocks`, and the first of the epoch's rows."""
    offsets: list[int]
    """Where each window starts, and where the last ends."""


class _Asked(NamedTuple):
    """What was last prefetched for a lane, and the offsets and time for which that holds."""

    epoch: int
    offsets: range
    until: float
    blocks: list[int]


class BlockOrder:
    """A `Permutation`. Block `first + i` has the rows `bounds[i]` to `bounds[i + 1]`."""

    def __init__(
        self,
        blocks: Blocks,
        first: int,
        bounds: np.ndarray,
        layout: Layout,
        seed: int | None,
        batch: int,
    ) -> None:
        self._blocks = blocks
        self._first = first
        self._bounds = bounds
        self._layout = layout
        self._seed = seed
        self._batch = batch
        self._size = int(bounds[-1])
        self._slots = [-(-lane * batch // layout.lanes) for lane in range(layout.lanes + 1)]
        """Each lane's first slot of a global batch."""
        self._epochs: dict[int, list[_Lane]] = {}
        self._chunks: dict[int, tuple[int, range, list[int]]] = {}
        self._asked: dict[int, _Asked] = {}
        shape = f"lanes={layout.lanes} and window={layout.window}"
        self.description = "" if seed is None else f"{len(bounds) - 1} blocks with {shape}"

    def indices(self, epoch: int, positions: range) -> list[int]:
        if self._seed is None:
            return list(positions)
        indices: list[int] = []
        for lane, start, stop in self._runs(positions):
            while start < stop:
                chunk = self._chunks.get(lane)
                if chunk is None or chunk[0] != epoch or start not in chunk[1]:
                    chunk = self._chunks[lane] = self._chunk(self._seed, epoch, lane, start)
                _, offsets, rows = chunk
                indices += rows[start - offsets.start : stop - offsets.start]
                start = offsets.stop
        return indices

    def prefetch(self, epoch: int, positions: range) -> None:
        # Workers split a short last step anew, and must not fetch ahead for each other's lanes.
        if self._layout.lanes > 1 and positions.start >= self._size - self._size % self._batch:
            return
        now = time.monotonic()
        for lane, start, _ in self._runs(positions):
            asked = self._asked.get(lane)
            if not (
                asked and asked.epoch == epoch and start in asked.offsets and now < asked.until
            ):
                self._ask(epoch, lane, start)

    def _runs(self, positions: range) -> Iterator[tuple[int, int, int]]:
        """The positions in parts, each a lane and a range of its offsets."""
        at = positions.start
        lanes = self._layout.lanes
        if lanes == 1 and positions:
            yield 0, at, positions.stop
            return
        while at < positions.stop:
            step, slot = divmod(at, self._batch)
            lane = slot * lanes // self._batch
            first, last = self._slots[lane : lane + 2]
            count = min(last - slot, positions.stop - at)
            offset = step * (last - first) + slot - first
            yield lane, offset, offset + count
            at += count

    def _chunk(
        self, seed: int, epoch: int, number: int, start: int
    ) -> tuple[int, range, list[int]]:
        """The rows at many offsets, since numpy's overhead would outweigh a micro-batch."""
        lane = self._lanes(epoch)[number]
        window = bisect_right(lane.offsets, start) - 1
        low, high = lane.offsets[window : window + 2]
        start -= (start - low) % _CHUNK
        offsets = range(start, min(high, start + _CHUNK))
        key = derive(seed, "shards", epoch, number, window)
        places = permute(np.arange(offsets.start - low, offsets.stop - low), high - low, key)
        places = places.astype(np.int64) + lane.windows[window][2]
        laid = np.searchsorted(lane.edges, places, side="right") - 1
        rows = self._bounds[lane.blocks[laid]] + places - lane.edges[laid]
        return epoch, offsets, rows.tolist()

    def _lanes(self, epoch: int) -> list[_Lane]:
        if (lanes := self._epochs.get(epoch)) is not None:
            return lanes
        blocks = np.arange(len(self._bounds) - 1)
        if self._seed is not None:
            key = derive(self._seed, "shards", epoch)
            blocks = permute(blocks, len(blocks), key).astype(np.int64)
        edges = np.concatenate([[0], np.cumsum(np.diff(self._bounds)[blocks])])
        steps, rest = divmod(self._size, self._batch)
        cuts = [steps * slot + min(slot, rest) for slot in self._slots]
        lanes = [
            _lane(blocks, edges, range(*cuts[lane : lane + 2]), self._layout.window, lane % 2 == 1)
            for lane in range(self._layout.lanes)
        ]
        near = {each: kept for each, kept in list(self._epochs.items()) if abs(each - epoch) == 1}
        self._epochs = near | {epoch: lanes}
        return lanes

    def _ask(self, epoch: int, number: int, offset: int) -> None:
        lane = self._lanes(epoch)[number]
        window = bisect_right(lane.offsets, offset) - 1
        low, high = lane.offsets[window : window + 2]
        now = self._blocks_of(lane, window)
        # The next window waits a little: others on the node may still read the last one.
        turn = low + (high - low) // 4
        later = []
        if offset >= turn and self._layout.looks_ahead:
            if window + 1 < len(lane.windows):
                later = self._blocks_of(lane, window + 1)
            else:
                later = self._blocks_of(self._lanes(epoch + 1)[number], 0)
        before = self._asked.get(number)
        if not before or before.epoch != epoch or offset < before.offsets.start:
            self._blocks.refetches.start_pass()
        offsets = range(turn, high) if offset >= turn else range(low, turn)
        self._asked[number] = _Asked(epoch, offsets, time.monotonic() + _RENEW_S, now + later)
        if before and (left := set(before.blocks).difference(now, later)):
            self._blocks.finish(left.difference(*(a.blocks for a in list(self._asked.values()))))
        self._blocks.need(now, later)

    def _blocks_of(self, lane: _Lane, window: int) -> list[int]:
        start, stop, _ = lane.windows[window]
        return (lane.blocks[start:stop] + self._first).tolist()


def _lane(blocks: np.ndarray, edges: np.ndarray, rows: range, most: int, backwards: bool) -> _Lane:
    if not rows:
        return _Lane(blocks, edges, [], [0])
    first = int(np.searchsorted(edges, rows.start, side="right")) - 1
    count = int(np.searchsorted(edges, rows.stop, side="left")) - first
    windows = -(-count // most)
    # Of even sizes: a last window of one block would hardly be shuffled.
    cuts = first + np.arange(windows + 1) * count // windows
    places = np.clip(edges[cuts], rows.start, rows.stop)
    step = -1 if backwards else 1
    parts = list(zip(cuts[:-1].tolist(), cuts[1:].tolist(), places[:-1].tolist(), strict=True))
    return _Lane(blocks, edges, parts[::step], [0, *np.cumsum(np.diff(places)[::step]).tolist()])
