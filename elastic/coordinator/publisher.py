"""Steps and events on their way to the run's folder, and to the feed that the driver reads."""

import time
from dataclasses import replace
from functools import partial
from typing import Any

from elastic.coordinator.feed import Feed
from elastic.coordinator.launch import RunJournal
from elastic.coordinator.throughput import ThroughputMeter
from elastic.events import Event, Kind
from elastic.membership.ledger import Ledger
from elastic.protocol.inbox import Stored
from elastic.protocol.records import StepMark, StepRecord, is_evaluated
from elastic.rundir.writer import RunWriter
from elastic.util.credentials import without_credentials

_MOST_UNSTORED = 50_000
"""While the history cannot be written, workers keep no more records than this."""
_MOST_WARNINGS = 1000
_NO_REPLICA = "No whole replica is left"


class Publisher:
    """The history and the feed get the same steps and events, in the same order.

    A new coordinator goes back to the last stored step, and the workers send the rest again.
    """

    def __init__(self, journal: RunJournal, writer: RunWriter) -> None:
        record = self._record = journal.record
        self.ledger = Ledger()
        self.ledger.restart(record.stored.lineage, record.stored.step)
        self.meter = ThroughputMeter(record.now, record.useful_s, record.stall_s)
        self.feed = Feed(record, writer)
        self._journal = journal
        self._writer = writer
        if self.lineage:
            writer.go_on_from(record.stored, rewind=not record.is_rewound)
        if record.rows:
            self.ledger.restart(self.lineage, record.rows[-1]["step"])
            self.feed.add_rows(record.rows)
            writer.add_rows(record.rows)
        unstored = record.events[max(0, record.stored_events - record.first_event) :]
        writer.add_events(unstored, self.feed.event_count, may_repeat=True)

    @property
    def step(self) -> int:
        """The last step that any coordinator has published."""
        return self._record.published

    @property
    def lineage(self) -> int:
        """The only lineage whose steps and checkpoints count. 0 before the first plan."""
        return self.ledger.mark.lineage

    def emit(self, kind: Kind, message: str, **details: Any) -> None:
        """Publish an event. `details` are further fields of `Event`."""
        event = Event(kind, self.step, time.time(), without_credentials(message))
        event = replace(event, **details)
        self.feed.add_event(event)
        self._journal.touch()
        self._journal.then(partial(self._writer.add_events, [event], self.feed.event_count))

    def warn_once(self, message: str, step: int | None = None) -> None:
        warned = self._record.warned
        if message not in warned and len(warned) < _MOST_WARNINGS:
            warned.add(message)
            self.emit("warning", message, step=self.step if step is None else step)

    def publish(self, lineage: int, records: list[StepRecord]) -> list[StepRecord]:
        """Publish the records that are new, and return those."""
        if again := self.ledger.accept_evaluation(lineage, records):
            # Callbacks see each step only once.
            self._journal.then(partial(self._writer.replace_evaluation, again.row))
        if records := self.ledger.accept(lineage, records):
            rows = [record.row for record in records]
            self._journal.then(partial(self._writer.add_rows, rows))
            self.feed.add_rows(rows)
        for record in records:
            if is_evaluated(record.row):
                self._record.evaluated = StepMark(lineage, record.step)
            self._measure(record)
        if self.ledger.mark.step - self._record.stored.step > 2 * _MOST_UNSTORED:
            self._advance(StepMark(lineage, self.ledger.mark.step - _MOST_UNSTORED))
        return records

    def _measure(self, record: StepRecord) -> None:
        if record.step <= self.step:
            self.meter.recall(record)
            return
        self._record.published = record.step
        if (stall_s := self.meter.add(record)) is not None:
            end = record.row["time"] - record.seconds
            message = f"Training stood still for {stall_s:.2f} s"
            self.emit("stall", message, step=record.step - 1, time=end, seconds=stall_s)
        self._record.stall_s = self.meter.stall_s
        self._record.useful_s = self.meter.useful_s

    def keep_rows(self) -> None:
        """Put the rows that the folder lacks into the journal."""
        self._record.rows = self.feed.unstored()

    def _advance(self, stored: StepMark) -> None:
        record = self._record
        record.stored = max(record.stored, stored)
        record.rows = [row for row in record.rows if row["step"] > record.stored.step]
        self._journal.touch()

    def note_stored(self, stored: Stored) -> None:
        record = self._record
        if stored.rows and stored.rows.lineage == self.lineage:
            self._advance(min(stored.rows, self.ledger.mark))
            record.is_rewound = True
        record.stored_events = max(record.stored_events, stored.events or 0)
        self.feed.forget()
        self._journal.touch()

    def restart(self, lineage: int, step: int) -> None:
        """Begin a lineage at the checkpoint of `step`, or for 0 perhaps at the seed."""
        record = self._record
        is_first = self.lineage == 0
        repeats = self._rewind(lineage, step, step)
        record.stored = self.ledger.mark
        record.rows = []
        if not is_first:
            source = f"the checkpoint of step {step}" if step else "the start"
            self._announce_restart(source, repeats)

    def restart_from_memory(self, lineage: int, step: int) -> None:
        """Begin a lineage at the copies of `step`. They bring the rows that the folder lacks."""
        record = self._record
        repeats = self._rewind(lineage, step, min(step, self.ledger.mark.step))
        record.stored = StepMark(lineage, min(record.stored.step, self.ledger.mark.step))
        self.keep_rows()
        self._announce_restart(f"the copies of step {step} in memory", repeats)

    def _announce_restart(self, source: str, repeats: int) -> None:
        record = self._record
        if record.final and not repeats:  # the last workers saved before they left
            self.emit("resume", f"Going on from {source}")
        else:
            cause = "The state may hold wrong numbers" if record.is_distrusted else _NO_REPLICA
            count = "1 step repeats" if repeats == 1 else f"{repeats} steps repeat"
            self.emit("rollback", f"{cause}. Going on from {source}: {count}")
        record.is_distrusted = False
        record.last_rewind = self.feed.event_count

    def _rewind(self, lineage: int, step: int, last_row: int) -> int:
        """The state goes back to `step`, and the history to `last_row`. Returns the steps lost."""
        record = self._record
        repeats = max(0, self.step - step)
        self.ledger.restart(lineage, last_row)
        record.published = last_row
        record.evaluated = record.released = self.ledger.mark
        record.is_rewound = False
        self._journal.then(partial(self._writer.go_on_from, self.ledger.mark, rewind=True))
        self.feed.rewind(last_row)
        self.meter.undo(repeats)
        return repeats
