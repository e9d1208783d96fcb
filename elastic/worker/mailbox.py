"""Where a worker's training thread and its callers' threads meet."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from elastic.membership.ledger import Outbox
from elastic.protocol.membership import Assignment, WorkerStatus
from elastic.protocol.phases import PhaseTracker
from elastic.protocol.records import StepRecord
from elastic.protocol.worker import Heartbeat, Note, Receipt, Requests

BATCH_S = 0.05
"""Records gather this long, so that fast steps do not each cost a call."""


class Mailbox:
    def __init__(self, status: WorkerStatus, beat_s: float) -> None:
        self.phases = PhaseTracker()
        self.status = status
        self.assignment = Assignment()
        self.requests = Requests()
        self.outbox = Outbox()
        self.step = 0
        self.pause_s = 0.0
        """Time since the last step that went into evaluation, callbacks and saves."""
        self.sends_records = True
        """While all is well, one member's copy is enough."""
        self.observe: Callable[[], dict[str, Any]] = dict
        """Further fields of the status, read at each report."""
        self._beat_s = beat_s
        self._changed = threading.Condition()
        self._urgent = True
        self._notes: list[Note] = []
        self._notes_confirmed = 0
        self._tripwires: list[tuple[Callable[[Assignment], bool], Callable[[], None]]] = []

    # From the driver

    def tell(self, message: Assignment | Requests) -> None:
        with self._changed:
            if isinstance(message, Assignment):
                self.assignment = max(
                    self.assignment, message, key=lambda assignment: assignment.number
                )
            else:
                self.requests = max(self.requests, message, key=lambda requests: requests.number)
            self._changed.notify_all()
        self._trip()

    def poll(self, receipt: Receipt) -> Heartbeat:
        """Returns at once with news, soon with records, and after a beat in any case."""
        deadline = time.monotonic() + self._beat_s
        with self._changed:
            self.outbox.confirm(receipt.published)
            del self._notes[: receipt.notes - self._notes_confirmed]
            self._notes_confirmed = receipt.notes
            while not (self._urgent or self._notes) and (left := deadline - time.monotonic()) > 0:
                self._changed.wait(min(left, BATCH_S) if self.sends_records else left)
                if self.sends_records and self.outbox.due():
                    break
            urgent, self._urgent = self._urgent, False
            phase, phase_s = self.phases.read()
            status = replace(
                self.status,
                assignment=self.assignment.number,
                step=self.step,
                phase=phase,
                phase_s=phase_s,
                **self.observe(),
            )
            records = self.outbox.due() if self.sends_records or self._notes else []
            return Heartbeat(
                status,
                urgent,
                self.requests.number,
                self.outbox.lineage,
                records,
                list(self._notes),
            )

    # From the worker's own threads

    def update(self, **fields: Any) -> None:
        with self._changed:
            self.status = replace(self.status, **fields)
            self._urgent = True
            self._changed.notify_all()

    def note(self, note: Note) -> None:
        with self._changed:
            self._notes.append(note)
            self._changed.notify_all()

    @contextlib.contextmanager
    def editing_outbox(self) -> Iterator[Outbox]:
        with self._changed:
            yield self.outbox

    def adopt(self, outbox: Outbox, step: int, generation: int) -> None:
        """This worker now has the state, and the records that go with it."""
        with self._changed:
            self.outbox, self.step = outbox, step
            self.update(holds=generation)

    def record(self, record: StepRecord) -> None:
        with self._changed:
            self.outbox.settle(record.step - 1)
            self.outbox.records.append(record)
            self.step, self.pause_s = record.step, 0.0

    def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(condition, timeout_s)

    @contextlib.contextmanager
    def tripwire(
        self, when: Callable[[Assignment], bool], abort: Callable[[], None]
    ) -> Iterator[None]:
        """Within this block, the first order that meets `when` calls `abort`."""
        wire = (when, abort)
        with self._changed:
            self._tripwires.append(wire)
        self._trip()
        try:
            yield
        finally:
            with self._changed, contextlib.suppress(ValueError):
                self._tripwires.remove(wire)

    def _trip(self) -> None:
        with self._changed:
            tripped = [wire for wire in self._tripwires if wire[0](self.assignment)]
            self._tripwires = [wire for wire in self._tripwires if wire not in tripped]
        # Each on its own thread: aborting one NCCL group can wait for a kernel of another.
        for _, abort in tripped:
            threading.Thread(target=abort, name="elastic-abort", daemon=True).start()
