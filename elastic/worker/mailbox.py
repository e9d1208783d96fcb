"""Where a worker's training thread meets the threads that serve the coordinator's calls."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from elastic.membership.ledger import Outbox
from elastic.protocol.membership import Assignment, WorkerStatus
from elastic.protocol.phases import PhaseTracker
from elastic.protocol.records import StepMark, StepRecord
from elastic.protocol.worker import Heartbeat, Note, Receipt, Requests
from elastic.ray_backend import pickling

BATCH_S = 0.05
"""Records gather this long, so that fast steps do not each cost a call."""


@dataclass(frozen=True, eq=False)
class _Abort:
    is_due: Callable[[], bool]
    call: Callable[[], None]


class Mailbox:
    """The newest messages from the coordinator, and what the next heartbeat will say.

    Any thread may read the public fields. The messages and the status are immutable, and are
    replaced whole. `diagnostics` gives further fields of the status, at each heartbeat.
    """

    def __init__(
        self, status: WorkerStatus, beat_s: float, diagnostics: Callable[[], dict[str, Any]]
    ) -> None:
        self.phases = PhaseTracker()
        self.status = status
        self.assignment = Assignment()
        self.requests = Requests()
        self.outbox = Outbox()
        self.step = 0
        """The last finished step."""
        self.first_step = sys.maxsize
        """The earliest step whose state the worker has had."""
        self.first_generation = sys.maxsize
        self.published = StepMark()
        self.pause_s = 0.0
        """Time since the last step that went into evaluation, callbacks and saves."""
        self.sends_records = True
        """All members keep the steps' records, but while all is well only one sends them."""
        self.own_cursor: tuple[int, object] | None = None
        """For the next heartbeat. See `Heartbeat.cursor`."""
        self.members_cursor = b""
        """The newest that the coordinator has passed on."""
        self._sent_cursor: object = None
        self._beat_s = beat_s
        self._diagnostics = diagnostics
        self._changed = threading.Condition()
        self._urgent = True
        self._notes: list[Note] = []
        self._notes_confirmed = 0
        self._aborts: list[_Abort] = []

    # The coordinator's calls, each on a thread of its own

    def tell(self, message: Assignment | Requests) -> None:
        """Keep the message, unless a newer one has overtaken it."""
        with self._changed:
            if isinstance(message, Assignment):
                self.assignment = max(self.assignment, message, key=lambda each: each.number)
            else:
                self.requests = max(self.requests, message, key=lambda each: each.number)
            self._changed.notify_all()
        self._run_due_aborts()

    def poll(self, receipt: Receipt) -> Heartbeat:
        """A long poll: it returns at once with news, soon with records, else after one beat."""
        deadline = time.monotonic() + self._beat_s
        with self._changed:
            self.outbox.confirm(receipt.stored)
            self.published = receipt.published
            if receipt.cursor != self.members_cursor:
                self.members_cursor = receipt.cursor
                self._changed.notify_all()
            if receipt.notes > self._notes_confirmed:  # else it may be a dead coordinator's poll
                del self._notes[: receipt.notes - self._notes_confirmed]
                self._notes_confirmed = receipt.notes
            while not (self._urgent or self._notes) and (left := deadline - time.monotonic()) > 0:
                self._changed.wait(min(left, BATCH_S) if self.sends_records else left)
                if self.sends_records and self.outbox.due(receipt.published):
                    break
            urgent = self._urgent
            self._urgent = False
            phase, phase_s = self.phases.read()
            status = replace(
                self.status,
                assignment=self.assignment.number,
                step=self.step,
                phase=phase,
                phase_s=phase_s,
                reading=self.phases.is_long_work(),
                **self._diagnostics(),
            )
            # A note may report a checkpoint, which must not reach the history before its steps.
            sends_records = self.sends_records or self._notes
            cursor = self.own_cursor
            is_new = cursor is not self._sent_cursor
            self._sent_cursor = cursor
            return Heartbeat(
                status=status,
                urgent=urgent,
                requests=self.requests.number,
                lineage=self.outbox.lineage,
                records=self.outbox.due(receipt.published) if sends_records else [],
                notes=list(self._notes),
                cursor=pickling.dumps(cursor) if is_new else b"",
            )

    # The worker's own threads

    def update(self, **fields: Any) -> None:
        """Change fields of the status, if any are given, and send a heartbeat at once."""
        with self._changed:
            self.status = replace(self.status, **fields)
            self._urgent = True
            self._changed.notify_all()

    def note(self, note: Note) -> None:
        """Send a note to the coordinator, which gets each exactly once and in order."""
        with self._changed:
            self._notes.append(note)
            self._changed.notify_all()

    @contextlib.contextmanager
    def editing_outbox(self) -> Iterator[Outbox]:
        with self._changed:
            yield self.outbox

    def copy_outbox(self) -> Outbox:
        """For another worker, or for a copy of the state."""
        with self._changed:
            return self.outbox.copy()

    def adopt(self, outbox: Outbox, step: int, generation: int) -> None:
        """Record that this worker has got the state, with the records that belong to it."""
        with self._changed:
            self.outbox = outbox
            self.step = step
            self.first_step = min(self.first_step, step)
            self.first_generation = min(self.first_generation, generation)
            self.update(holds=generation, synced=generation, proven=False)

    def record(self, record: StepRecord, proves: bool = True) -> None:
        """A step that a joiner sat out `proves` nothing: it may yet fail in its first pass."""
        with self._changed:
            self.outbox.add(record)
            self.step = record.step
            self.pause_s = 0.0
            if proves and not self.status.proven:
                self.update(proven=True)

    def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        with self._changed:
            self._changed.wait_for(condition, timeout_s)

    @contextlib.contextmanager
    def aborting_when(self, is_due: Callable[[], bool], call: Callable[[], None]) -> Iterator[None]:
        """Within this block, run `call` once, as soon as a message makes `is_due` true."""
        abort = _Abort(is_due, call)
        with self._changed:
            self._aborts.append(abort)
        self._run_due_aborts()
        try:
            yield
        finally:
            with self._changed, contextlib.suppress(ValueError):
                self._aborts.remove(abort)

    def _run_due_aborts(self) -> None:
        with self._changed:
            due = [abort for abort in self._aborts if abort.is_due()]
            self._aborts = [abort for abort in self._aborts if abort not in due]
        # Each gets its own thread: aborting one NCCL group can wait for a kernel of another.
        for abort in due:
            threading.Thread(target=abort.call, name="elastic-abort", daemon=True).start()
