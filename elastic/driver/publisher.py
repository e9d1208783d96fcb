"""Steps and events on their way to the run's folder and to the callbacks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from elastic.driver.throughput import ThroughputMeter
from elastic.events import Event, Kind
from elastic.membership.ledger import Ledger
from elastic.protocol.records import StepMark, StepRecord
from elastic.rundir.writer import RunWriter
from elastic.util.credentials import without_credentials


@dataclass(frozen=True)
class Published:
    mark: StepMark
    row: dict[str, Any]


class Publisher:
    def __init__(self, writer: RunWriter, show: Callable[[Published | Event], None]) -> None:
        self.ledger, self.meter = Ledger(), ThroughputMeter()
        self._writer, self._show = writer, show
        self._warned: set[str] = set()

    @property
    def step(self) -> int:
        return self.ledger.mark.step

    def emit(self, kind: Kind, message: str, **details: Any) -> None:
        event = replace(
            Event(kind, self.step, time.time(), without_credentials(message)), **details
        )
        self._writer.add_event(event)
        self._show(event)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.emit("warning", message)

    def publish(self, lineage: int, records: list[StepRecord]) -> list[StepRecord]:
        """Returns those that were new."""
        if records := self.ledger.accept(lineage, records):
            self._writer.add_rows([record.row for record in records])
        for record in records:
            if (stall_s := self.meter.add(record)) is not None:
                end = record.row["time"] - record.seconds
                message = f"Training stood still for {stall_s:.2f} s"
                self.emit("stall", message, step=record.step - 1, time=end, seconds=stall_s)
            self._show(Published(StepMark(lineage, record.step), record.row))
        return records

    def restart(self, lineage: int, step: int, planned: bool) -> None:
        """Training goes on from the checkpoint of `step`, or at 0 perhaps from the seed."""
        first, repeats = self.ledger.mark.lineage == 0, self.step - step
        self.ledger.restart(lineage, step)
        self._writer.rewind(step)
        self.meter.undo(repeats)
        if first:
            return
        if planned and not repeats:
            self.emit("resume", f"Going on from the checkpoint of step {step}")
        else:
            source = f"the checkpoint of step {step}" if step else "the start"
            message = f"No whole replica is left. Going on from {source}: {repeats} steps repeat"
            self.emit("rollback", message)
