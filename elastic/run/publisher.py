"""Steps and events on their way to the run's folder and to the callbacks."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from elastic.credentials import without_credentials
from elastic.events import Event, Kind
from elastic.membership.ledger import Ledger, Mark, Record
from elastic.run.archive import Archive
from elastic.run.meter import Meter


@dataclass(frozen=True)
class Published:
    mark: Mark
    row: dict[str, Any]


class Publisher:
    def __init__(self, archive: Archive, show: Callable[[Published | Event], None]) -> None:
        self.ledger, self.meter = Ledger(), Meter()
        self._archive, self._show = archive, show
        self._warned: set[str] = set()

    @property
    def step(self) -> int:
        return self.ledger.mark.step

    def emit(self, kind: Kind, message: str, **details: Any) -> None:
        event = replace(
            Event(kind, self.step, time.time(), without_credentials(message)), **details
        )
        self._archive.add_event(event)
        self._show(event)

    def warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.emit("warning", message)

    def publish(self, line: int, records: list[Record]) -> list[Record]:
        """Returns those that were new."""
        if records := self.ledger.accept(line, records):
            self._archive.add_rows([record.row for record in records])
        for record in records:
            if (stall_s := self.meter.add(record)) is not None:
                end = record.row["time"] - record.seconds
                message = f"Training stood still for {stall_s:.2f} s"
                self.emit("stall", message, step=record.step - 1, time=end, seconds=stall_s)
            self._show(Published(Mark(line, record.step), record.row))
        return records

    def restart(self, line: int, step: int, planned: bool) -> None:
        """Training goes on from the checkpoint of `step`, or at 0 perhaps from the seed."""
        first, repeats = self.ledger.mark.line == 0, self.step - step
        self.ledger.restart(line, step)
        self._archive.rewind(step)
        self.meter.undo(repeats)
        if first:
            return
        if planned and not repeats:
            self.emit("resume", f"Going on from the checkpoint of step {step}")
        else:
            source = f"the checkpoint of step {step}" if step else "the start"
            message = f"No whole replica is left. Going on from {source}: {repeats} steps repeat"
            self.emit("rollback", message)
