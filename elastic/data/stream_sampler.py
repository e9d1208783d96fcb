"""The steps of data that can only be read in order."""

from typing import Protocol

from elastic.data.host import Host
from elastic.data.reader import GlobalBatch
from elastic.data.sampler import Picks, StepEnd, StepSampler
from elastic.data.streams import Cursor
from elastic.errors import ConfigError

_KEPT_STEPS = 2
"""Rehearsals take their samples from these first steps, so that they never move the stream."""


class Reader(Protocol):
    """A `StepReader`, in this process or in a child."""

    def is_ready(self) -> bool: ...

    def seek(self, step: int, cursor: Cursor) -> None: ...

    def read(self) -> GlobalBatch | None: ...


class StreamSampler(StepSampler):
    """Holds the batches that have been read and not yet trained on.

    The cursor that counts is the training state's, which `follow` passes on. The reader is ahead
    of it, and is moved only if it does not lead to the next step.
    """

    def __init__(
        self, reader: Reader, epochs: int | None, steps_per_epoch: int | None, host: Host
    ) -> None:
        self.reader = reader
        self.steps_per_epoch = steps_per_epoch
        self._epochs = epochs
        self._host = host
        self._first: dict[int, GlobalBatch] = {}
        self._held: dict[int, GlobalBatch] = {}
        self._step = 0
        self._cursor: Cursor | None = None
        self._last_read = 0
        self._goal: tuple[int, Cursor] | None = None
        """Where the reader has yet to be moved to."""

    def follow(self, step: int, cursor: Cursor | None) -> None:
        while self._last_read < step and self.is_ready(self._last_read + 1):
            pass
        self._step = step
        self._cursor = cursor
        if cursor is None:
            self._rewind()
        elif step in self._held and self._held[step].end.digests == cursor["digests"]:
            self._held = {later: batch for later, batch in self._held.items() if later >= step}
        else:
            self._aim(step, cursor, {})
        if cursor and self._epochs and cursor["epoch"] >= self._epochs:
            raise ConfigError(
                f"The run is in epoch {cursor['epoch']} (from 0), past the {self._epochs} of "
                "train.epochs. Ask for more, or choose another run.name."
            )

    def _rewind(self) -> None:
        while len(self._first) < _KEPT_STEPS and self._last_read == len(self._first):
            if not self._read():
                break
            self._first = dict(self._held)
        if 1 not in self._held:
            cursor = self._first[len(self._first)].end.cursor
            assert cursor is not None
            self._aim(len(self._first), cursor, dict(self._first))

    def _aim(self, step: int, cursor: Cursor, held: dict[int, GlobalBatch]) -> None:
        self._held = held
        self._last_read = step
        self._goal = (step, cursor)

    def catch_up(self) -> None:
        if self._goal:
            self.reader.seek(*self._goal)
            self._goal = None

    def prepare(self, step: int) -> None:
        while step not in self._held:
            if not self._read():
                raise ConfigError(f"The run's data ends with step {self._last_read}.")

    def _read(self) -> bool:
        self.catch_up()
        try:
            batch = self.reader.read()
        except BaseException:
            last = self._held.get(self._last_read)
            if cursor := last.end.cursor if last else self._cursor:
                self._goal = (self._last_read, cursor)
            raise
        if batch:
            self._last_read += 1
            self._held[self._last_read] = batch
            self._check_length(self._last_read, batch)
        return batch is not None

    def _check_length(self, step: int, batch: GlobalBatch) -> None:
        assert batch.end.cursor is not None
        claimed = self.steps_per_epoch
        ends = batch.end.cursor["ends_epoch"]
        if claimed and batch.epoch == 0 and ends != (step == claimed):
            self._host.warn(
                f"By its __len__, dataset() has {claimed} steps an epoch, and it gives another "
                "number. The epochs end where the data does, but self.progress.total_steps is "
                "wrong, and so is any schedule that follows it"
            )

    def is_ready(self, step: int) -> bool:
        if step == self._last_read + 1 and not self._goal and self.reader.is_ready():
            self._read()
        return step in self._held

    def stand_in(self, step: int) -> int:
        return (step - 1) % len(self._first) + 1

    def ends_after(self, step: int, epochs: int) -> bool:
        cursor = self._cursor_after(step)
        return bool(cursor and cursor["ends_epoch"] and cursor["epoch"] + 1 >= epochs)

    def ends_epoch(self, step: int) -> bool:
        cursor = self._cursor_after(step)
        return bool(cursor and cursor["ends_epoch"])

    def _cursor_after(self, step: int) -> Cursor | None:
        held = self._held.get(step)
        return self._cursor if step == self._step else held.end.cursor if held else None

    def epoch(self, step: int) -> int:
        if batch := self._held.get(step) or self._first.get(step):
            return batch.epoch
        if not (step and self._cursor):
            return 0
        return self._cursor["epoch"] + (step > self._step and self._cursor["ends_epoch"])

    def micro_batches(self, step: int) -> int:
        return len(self._batch(step).micro_batches)

    def batch_size(self, step: int) -> int:
        return sum(map(len, self._batch(step).micro_batches))

    def picks(self, step: int, micro_batch: int) -> Picks:
        batch = self._batch(step)
        draws = batch.micro_batches[micro_batch]
        return Picks(batch.epoch, [draw.number for draw in draws], draws=draws)

    def end(self, step: int) -> StepEnd:
        return self._batch(step).end

    def _batch(self, step: int) -> GlobalBatch:
        return self._held.get(step) or self._first[step]
