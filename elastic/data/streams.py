"""Samples in one sequence, which every worker goes through alike.

Streams nest: an iterable or an indexed dataset at the leaves, and mixing and packing above them.
A stream's cursor is plain data, from which the same stream on another worker can go on.
"""

from typing import Any, NamedTuple, Protocol

from elastic.data.sampler import Permutation

Cursor = dict[str, Any]
Origins = tuple[tuple[str, int], ...]
"""The sources of a Mixture that gave to a sample, each with the epoch that it was in."""


class Draw(NamedTuple):
    """A sample that has its place in the order."""

    number: int
    """What `replay` calls its index."""
    item: Any
    """The sample, or the makings of it. `elastic.data.records.resolve` tells them apart."""
    origins: Origins = ()


class Reference(NamedTuple):
    """A sample of an indexed dataset. Only the worker that trains on it fetches it."""

    dataset: int
    """The dataset's place in `Opener.indexed`."""
    epoch: int
    position: int
    row: int


class Indexed(NamedTuple):
    dataset: Any
    permutation: Permutation


class Stream(Protocol):
    epoch: int

    def take(self, count: int) -> list[Draw]:
        """The next samples. There are fewer than `count` only at the epoch's end."""

    def next_epoch(self) -> None:
        """Call it once `take` has reached the end. The new epoch has at least one sample."""

    def cursor(self) -> Cursor:
        """Where it stands. The result does not change afterwards."""

    def seek(self, cursor: Cursor) -> None:
        """Raises DataError if the data there is not what it was when `cursor` was taken."""

    def digests(self) -> dict[str, str]:
        """Of the records read so far, by the name under which messages refer to each source."""


class IndexedStream:
    def __init__(self, number: int, indexed: Indexed) -> None:
        self.epoch = 0
        self._number = number
        self._permutation = indexed.permutation
        self._size = len(indexed.dataset)
        self._position = 0

    def take(self, count: int) -> list[Draw]:
        positions = range(self._position, min(self._position + count, self._size))
        self._position = positions.stop
        rows = self._permutation.indices(self.epoch, positions) if positions else []
        return [
            Draw(row, Reference(self._number, self.epoch, position, row))
            for position, row in zip(positions, rows, strict=True)
        ]

    def next_epoch(self) -> None:
        self.epoch += 1
        self._position = 0

    def cursor(self) -> Cursor:
        return {"epoch": self.epoch, "position": self._position}

    def seek(self, cursor: Cursor) -> None:
        self.epoch = cursor["epoch"]
        self._position = cursor["position"]

    def digests(self) -> dict[str, str]:
        return {}


def take_across_epochs(stream: Stream, count: int) -> list[tuple[Draw, int]]:
    """Exactly `count` samples, each with its epoch."""
    taken = [(draw, stream.epoch) for draw in stream.take(count)]
    while len(taken) < count:
        stream.next_epoch()
        taken += [(draw, stream.epoch) for draw in stream.take(count - len(taken))]
    return taken
