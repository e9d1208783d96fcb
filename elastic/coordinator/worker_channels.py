"""The connections to the workers: one open poll each, and the standing requests."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from elastic.coordinator.backend import Backend
from elastic.coordinator.launch import RunJournal
from elastic.protocol.membership import Assignment, Died, Overdue, SendPing, Spawn
from elastic.protocol.pings import Ping
from elastic.protocol.records import StepMark
from elastic.protocol.worker import Heartbeat, Receipt, Requests

EPOCH_BITS = 40
"""Counters that are not in the journal start this far up, so that a successor's are higher."""
LOOKS_PER_BEAT = 10
"""How often the supervisor looks for overdue heartbeats. Each gets one such interval of grace."""


@dataclass
class _Channel:
    due_at: float
    """When its next heartbeat is overdue. Infinite once that has been reported."""
    told_at: float = -math.inf
    """When the worker was last sent the requests."""
    heard: bool = False
    unanswered: bool = False
    """The last poll failed, so none is open."""
    trains: bool = False


class WorkerChannels:
    """Every call to the backend waits for the journal."""

    def __init__(
        self,
        backend: Backend,
        journal: RunJournal,
        published: Callable[[], StepMark],
        beat_s: float,
    ) -> None:
        self.requests = Requests(number=(journal.epoch - 1) << EPOCH_BITS)
        self._backend = backend
        self._journal = journal
        self._record = journal.record
        self._published = published
        self._beat_s = beat_s
        self._channels: dict[int, _Channel] = {}
        self._cursor = b""
        self._looked_at = -math.inf

    def __contains__(self, worker: int) -> bool:
        return worker in self._channels

    def take_over(self, existing: set[int]) -> list[Died]:
        """Reach the journal's workers, start those that never were, and return those now gone."""
        snapshot = self._record.snapshot
        absent = snapshot.assignments.keys() - existing
        for worker in existing:
            self._connect(worker)
        if unborn := tuple(sorted(absent - snapshot.statuses.keys())):
            self.open(Spawn(unborn, snapshot.state.drained_nodes.union(snapshot.state.bans)))
        gone = sorted(absent.difference(unborn))
        return [Died(worker, "it ended while the run had no coordinator") for worker in gone]

    def open(self, spawn: Spawn) -> None:
        self._journal.then(partial(self._backend.spawn, spawn.workers, spawn.avoid_nodes))
        for worker in spawn.workers:
            self._connect(worker)

    def close(self, worker: int) -> None:
        """Kill the worker. If it lives on beyond a partition, nobody listens to it any more."""
        self._channels.pop(worker, None)
        self._record.notes.pop(worker, None)
        self._journal.then(partial(self._backend.kill, worker))

    def close_all(self) -> None:
        for worker in list(self._channels):
            self.close(worker)

    def assign(self, worker: int, assignment: Assignment) -> None:
        self._tell(worker, assignment)

    def ping(self, command: SendPing) -> None:
        self._journal.then(partial(self._backend.ping, command.ping))
        for witness in command.witnesses:
            self._tell(witness, command.ping)

    def newly_overdue(self) -> list[Overdue]:
        now = self._record.now
        if now - self._looked_at < self._beat_s / LOOKS_PER_BEAT / 2:
            return []
        self._looked_at = now
        late = [worker for worker, channel in self._channels.items() if channel.due_at < now]
        for worker in late:
            self._channels[worker].due_at = math.inf
        return [Overdue(worker) for worker in late]

    def request(self, **changes: Any) -> None:
        """Change fields of `requests`, and tell the workers if that makes a difference."""
        if any(getattr(self.requests, name) != value for name, value in changes.items()):
            self.requests = replace(self.requests, number=self.requests.number + 1, **changes)
            for worker, channel in self._channels.items():
                if channel.heard:
                    self._send_requests(worker)

    def acknowledge(self, heartbeat: Heartbeat) -> None:
        """Open the sender's next poll, and repeat the requests if it has missed the newest."""
        worker = heartbeat.status.worker
        channel = self._channels[worker]
        if heartbeat.notes:
            self._record.notes[worker] = self._record.notes.get(worker, 0) + len(heartbeat.notes)
            self._journal.touch()
        if not channel.heard:
            self._backend.locate(heartbeat.status)
        channel.heard = True
        channel.due_at = self._next_due()
        channel.trains = heartbeat.status.holds is not None
        self._cursor = heartbeat.cursor or self._cursor
        is_behind = heartbeat.requests < self.requests.number
        if is_behind and self._record.now - channel.told_at > self._beat_s:
            self._send_requests(worker)
        self._poll(worker)

    def missed(self, worker: int) -> None:
        if worker in self._channels:
            self._channels[worker].unanswered = True

    def poll_unanswered(self) -> None:
        for worker, channel in self._channels.items():
            if channel.unanswered:
                self._poll(worker)

    def _connect(self, worker: int) -> None:
        self._channels[worker] = _Channel(self._next_due())
        self._poll(worker)

    def _next_due(self) -> float:
        return self._record.now + self._beat_s * (1 + 1 / LOOKS_PER_BEAT)

    def _send_requests(self, worker: int) -> None:
        self._channels[worker].told_at = self._record.now
        self._tell(worker, self.requests)

    def _tell(self, worker: int, message: Assignment | Requests | Ping) -> None:
        if worker in self._channels:
            self._journal.then(partial(self._backend.tell, worker, message))

    def _poll(self, worker: int) -> None:
        def poll() -> None:
            if worker in self._channels:
                notes = self._record.notes.get(worker, 0)
                cursor = b"" if self._channels[worker].trains else self._cursor
                receipt = Receipt(self._published(), self._record.stored, notes, cursor)
                self._backend.poll(worker, receipt)

        self._channels[worker].unanswered = False
        self._journal.then(poll)
