"""An iterable as a stream: read in windows, each of which is shuffled by itself.

The cursor is a window's number, the source's `state_dict()` at its start, a digest of all records
up to its end, and an offset. The digest decides whether a way back to the window has worked.
"""

import contextlib
import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from elastic.data.copies import copied
from elastic.data.digest import digest, is_opaque
from elastic.data.host import Host
from elastic.data.sampler import permute
from elastic.data.streams import Cursor, Draw
from elastic.errors import DataError, TaskError
from elastic.util.seeds import derive

CHUNK = 256
"""Records between two signs of life. Also the window of a stream that is not shuffled."""
_LONG_WAY = 100_000
"""A source without a `state_dict()` gets a warning once so many records of an epoch are read."""
_SLOW_WAY = "a worker that resumes or joins first reads past all records of the epoch so far"
REPEATABLE = (
    "Every worker reads the whole stream, and must get the same records in the same order. Do not "
    "split it by rank, sort lists of files, give each shuffle a seed (or leave shuffling to "
    "train.shuffle), and drop fields such as the time of reading"
)


@dataclass(frozen=True)
class Origin:
    """Where a stream's records come from."""

    name: str
    """For messages, such as `dataset()['web']`."""
    fresh: Callable[[], Any]
    """Gives the source as nobody has read it yet."""
    reading: Callable[[int, int], AbstractContextManager[None]]
    """The seeds and surroundings in which to read, by epoch and window."""
    host: Host
    is_resumed: bool
    """False for an evaluation set, which is always read whole."""


def has_state(source: Any) -> bool:
    return all(callable(getattr(source, name, None)) for name in ("state_dict", "load_state_dict"))


class IterableStream:
    def __init__(self, origin: Origin, window: int, shuffle_seed: int | None) -> None:
        self.epoch = 0
        self._origin = origin
        self._size = window
        self._seed = shuffle_seed
        self._source: Any = None
        self._iterator: Iterator[Any] | None = None
        self._window = -1
        self._state: Any = None
        self._digest_before = ""
        self._digest = ""
        self._records: list[Any] = []
        self._order: list[int] = []
        self._offset = 0
        self._state_fails = False
        """A `state_dict()` has led to other records, so it is not tried again."""
        self._is_loaded = False
        """The pass under way began from a loaded state."""

    def take(self, count: int) -> list[Draw]:
        self._start()
        draws: list[Draw] = []
        while True:
            slots = self._order[self._offset : self._offset + count - len(draws)]
            self._offset += len(slots)
            first = self._window * self._size
            draws += [Draw(first + slot, self._records[slot]) for slot in slots]
            if len(draws) == count or self._is_at_last_window():
                return draws
            self._read_window()

    def next_epoch(self) -> None:
        is_in_doubt = self._is_loaded  # a loaded state may also decide where later passes start
        self._open_next_epoch()
        if is_in_doubt:
            # The unloaded one is only a witness: it lacks what the state carries between passes.
            unloaded = IterableStream(self._origin, self._size, self._seed)
            unloaded._read_epoch(start := {"epoch": self.epoch, "window": 0})
            if unloaded._digest != self._digest:
                self._read_all_epochs(start)

    def _open_next_epoch(self) -> None:
        self._begin(self.epoch + 1)
        self._read_window()
        if not self._records:  # it is used up, as a generator is
            self._begin(self.epoch, self._origin.fresh())
            self._read_window()
        if not self._records:
            raise DataError(
                f"{self._origin.name} gave no records in epoch {self.epoch}, though it did before. "
                "Each pass must start from its beginning: make the iterator in dataset()."
            )

    def cursor(self) -> Cursor:
        self._start()
        return {
            "epoch": self.epoch,
            "window": self._window,
            "state": self._state,
            "digest_before": self._digest_before,
            "digest": self._digest,
            "offset": self._offset,
        }

    def digests(self) -> dict[str, str]:
        return {self._origin.name: self._digest}

    def seek(self, cursor: Cursor) -> None:
        ways = (self._read_on, self._load_state, self._read_epoch, self._read_all_epochs)
        if not any(way(cursor) and self._digest == cursor["digest"] for way in ways):
            raise DataError(
                f"{self._origin.name} gives other records here than the run has read, at or before "
                f"record {(cursor['window'] + 1) * self._size:,} of epoch {cursor['epoch']}. "
                f"Either its data has changed, or it cannot be repeated. {REPEATABLE}."
            )
        self._offset = cursor["offset"]

    # Reading

    def _start(self) -> None:
        """Read the first records twice, so that a source that cannot be repeated shows at once."""
        if self._source is not None:
            return
        name = self._origin.name
        self._begin(0, self._origin.fresh())
        trial = self._trial()
        if has_state(self._source) and self._origin.is_resumed:
            self._try_state()
        self._begin(0, self._origin.fresh())
        self._read_window()
        if trial != digest(self._records[:CHUNK]):
            raise TaskError(
                f"{name} gives other records each time that it is opened and read, so a worker "
                f"that joins, or a resume, could not go on where the run is. {REPEATABLE}. Make "
                "the iterable in dataset(), not in setup()."
            )
        if not self._records:
            raise TaskError(f"{name} returned no samples: the iterable is empty.")
        if is_opaque(self._records[:CHUNK]):
            self._origin.host.warn(
                f"The records of {name} ({type(self._records[0]).__name__}) show nothing that can "
                "be compared, so it would go unnoticed if workers read different ones. Give each "
                "a public field, such as an id"
            )

    def _trial(self) -> str:
        """The first records' digest. Raises if reading the others changes the first."""
        with self._origin.reading(0, 0):
            first = self._next_records(1)
            as_given = digest(first, for_changes=True)
            others = self._next_records(min(CHUNK, self._size) - 1) if first else []
        if digest(first, for_changes=True) != as_given:
            raise TaskError(
                f"{self._origin.name} changes a record after giving it, in a part that the trainer "
                "does not copy: a private attribute, or an object inside another. "
                "Records wait in a window before they are used, so give each its own buffer."
            )
        return digest(first + others)

    def _try_state(self) -> None:
        """Find out now, and not at a late resume, whether `state_dict()` loses records."""
        with self._origin.reading(0, 1):
            state = copy.deepcopy(self._source.state_dict())
            expected = self._next_records(CHUNK)
        self._begin(0, self._origin.fresh())
        self._source.load_state_dict(state)
        with self._origin.reading(0, 1):
            if expected and digest(expected) != digest(self._next_records(CHUNK)):
                self._distrust_state()

    def _begin(self, epoch: int, source: Any = None) -> None:
        """Stand before the epoch's first window, on a new `source` if one is given."""
        self._source = self._source if source is None else source
        self.epoch = epoch
        self._iterator = None
        self._is_loaded = False
        self._window = -1
        self._digest = ""
        if callable(getattr(self._source, "set_epoch", None)):
            with self._origin.reading(epoch, -1):
                self._source.set_epoch(epoch)

    def _read_window(self) -> None:
        self._window += 1
        self._records = []  # the old window goes before the new one comes
        with self._origin.reading(self.epoch, self._window):
            if has_state(self._source):
                self._state = copy.deepcopy(self._source.state_dict())
            self._records = self._next_records(self._size)
        passed = self._window * self._size
        is_long = _LONG_WAY <= passed < _LONG_WAY + self._size
        if is_long and self._state is None and self._origin.is_resumed:
            self._origin.host.warn(
                f"{self._origin.name} has no state_dict(), so {_SLOW_WAY}. To save that time, add "
                "state_dict() and load_state_dict(), or use elastic.data.Shards"
            )
        self._digest_before = self._digest
        self._digest = digest([self._digest, digest(self._records)])
        self._offset = 0
        order = np.arange(len(self._records))
        if self._seed is not None and self._records:
            order = permute(
                order, len(order), derive(self._seed, "order", self.epoch, self._window)
            )
        self._order = order.tolist()

    def _next_records(self, count: int) -> list[Any]:
        if self._iterator is None:
            self._iterator = self._iterate()
        records: list[Any] = []
        for start in range(0, count, CHUNK):
            wanted = min(CHUNK, count - start)
            # Copied at once, since a source may fill the same dict or array again.
            records += map(copied, islice(self._iterator, wanted))
            self._origin.host.tick()
            if len(records) < start + wanted:
                break
        return records

    def _iterate(self) -> Iterator[Any]:
        if isinstance(self._source, Iterable):
            return iter(self._source)
        made = self._source()
        try:
            return iter(made)
        except TypeError:
            raise TaskError(
                f"{self._origin.name} is a function that returned a {type(made).__name__}. It must "
                "yield the samples, or return an iterator over them."
            ) from None

    def _is_at_last_window(self) -> bool:
        return len(self._records) < self._size

    # The ways to a cursor's window, the cheapest first. Each says whether it has got there.

    def _read_on(self, cursor: Cursor) -> bool:
        ahead = cursor["window"] - self._window
        if self._source is None or cursor["epoch"] != self.epoch or ahead < 0:
            return False
        return not (ahead > 1 and self._may_load(cursor)) and self._read_up_to(cursor["window"])

    def _may_load(self, cursor: Cursor) -> bool:
        return cursor["state"] is not None and not self._state_fails

    def _load_state(self, cursor: Cursor) -> bool:
        if not self._may_load(cursor):
            return False
        self._begin(cursor["epoch"], self._origin.fresh())
        if not has_state(self._source):
            return False
        self._source.load_state_dict(copy.deepcopy(cursor["state"]))
        self._is_loaded = True
        self._window = cursor["window"] - 1
        self._digest = cursor["digest_before"]
        self._read_window()
        if self._digest != cursor["digest"] and cursor["window"]:
            self._distrust_state()
        return True

    def _distrust_state(self) -> None:
        self._state_fails = True
        self._origin.host.warn(
            f"{self._origin.name} does not go on exactly from its state_dict(), so {_SLOW_WAY}. In "
            "a Hugging Face dataset, leave out shuffle() and map(batched=True), and give each "
            "source of a Mixture a load_dataset() of its own"
        )

    def _read_epoch(self, cursor: Cursor) -> bool:
        self._begin(0, self._origin.fresh())
        # A source may count its own passes, to shuffle each otherwise, as WebDataset does.
        counts = not (isinstance(self._source, Iterator) or hasattr(self._source, "set_epoch"))
        for epoch in range(cursor["epoch"] if counts else 0):
            self._begin(epoch)
            with self._origin.reading(epoch, 0):
                self._next_records(1)
        self._begin(cursor["epoch"])
        return self._read_up_to(cursor["window"])

    def _read_all_epochs(self, cursor: Cursor) -> bool:
        if cursor["epoch"] == 0:
            return False
        self._origin.host.warn(
            f"{self._origin.name} may keep state from one pass to the next, so all earlier epochs "
            "are read again to get to the run's place. Let each pass start afresh, with its "
            "number from set_epoch(), and a loaded state hold for one pass only"
        )
        self._begin(0, self._origin.fresh())
        self._read_window()
        with contextlib.suppress(DataError):  # `seek` has the better message
            while self.epoch < cursor["epoch"]:
                while not self._is_at_last_window():
                    self._read_window()
                self.next_epoch()
            return self._read_up_to(cursor["window"])
        return False

    def _read_up_to(self, window: int) -> bool:
        while self._window < window and (self._window < 0 or not self._is_at_last_window()):
            self._read_window()
        return self._window == window
