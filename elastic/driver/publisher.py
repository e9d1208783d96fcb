"""Steps and events on their way to the run's folder, the callbacks and the log."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from elastic.driver.throughput import ThroughputMeter
from elastic.events import Event, Kind
from elastic.membership.ledger import Ledger
from elastic.protocol.records import StepMark, StepRecord
from elastic.report.text import printable
from elastic.rundir.writer import RunWriter
from elastic.util.credentials import without_credentials

logger = logging.getLogger("elastic.driver")
logger.addHandler(logging.NullHandler())  # silent until the user configures logging

_LEVELS = {"warning": logging.WARNING, "failure": logging.ERROR}


@dataclass(frozen=True)
class PublishedStep:
    mark: StepMark
    row: dict[str, Any]


def is_logged() -> bool:
    """Whether the user has given events a handler."""
    loggers = (logger, logging.getLogger("elastic"), logging.root)
    return any(type(h) is not logging.NullHandler for each in loggers for h in each.handlers)


def log_event(event: Event) -> None:
    level = _LEVELS.get(event.kind, logging.INFO)
    logger.log(level, "%s at step %d: %s", event.kind, event.step, printable(event.message))


class Publisher:
    """The history and `to_callbacks` get the same steps and events, in the same order."""

    def __init__(
        self, writer: RunWriter, to_callbacks: Callable[[PublishedStep | Event], None]
    ) -> None:
        self.ledger = Ledger()
        self.meter = ThroughputMeter()
        self._writer = writer
        self._to_callbacks = to_callbacks
        self._warned: set[str] = set()

    @property
    def step(self) -> int:
        """The last published step."""
        return self.ledger.mark.step

    @property
    def lineage(self) -> int:
        """The only lineage whose steps and checkpoints count. 0 before the first plan."""
        return self.ledger.mark.lineage

    def emit(self, kind: Kind, message: str, **details: Any) -> None:
        """Publish an event. `details` are further fields of `Event`."""
        event = Event(kind, self.step, time.time(), without_credentials(message))
        event = replace(event, **details)
        self._writer.add_event(event)
        self._to_callbacks(event)
        log_event(event)

    def warn_once(self, message: str, step: int | None = None) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.emit("warning", message, step=self.step if step is None else step)

    def publish(self, lineage: int, records: list[StepRecord]) -> list[StepRecord]:
        """Publish the records that are new, and return those."""
        if again := self.ledger.accept_evaluation(lineage, records):
            self._writer.replace_evaluation(again.row)  # callbacks see each step only once
        if records := self.ledger.accept(lineage, records):
            self._writer.add_rows([record.row for record in records])
        for record in records:
            if (stall_s := self.meter.add(record)) is not None:
                end = record.row["time"] - record.seconds
                message = f"Training stood still for {stall_s:.2f} s"
                self.emit("stall", message, step=record.step - 1, time=end, seconds=stall_s)
            self._to_callbacks(PublishedStep(StepMark(lineage, record.step), record.row))
        return records

    def restart(self, lineage: int, step: int, planned: bool) -> None:
        """Begin a lineage at the checkpoint of `step`, or for 0 perhaps at the seed.

        `planned` means that the last workers saved before they left.
        """
        is_first = self.lineage == 0
        repeats = self.step - step
        self.ledger.restart(lineage, step)
        self._writer.rewind(step)
        self.meter.undo(repeats)
        if is_first:
            return
        if planned and not repeats:
            self.emit("resume", f"Going on from the checkpoint of step {step}")
        else:
            source = f"the checkpoint of step {step}" if step else "the start"
            message = f"No whole replica is left. Going on from {source}: {repeats} steps repeat"
            self.emit("rollback", message)
