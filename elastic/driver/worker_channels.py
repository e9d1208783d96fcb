"""The driver's lines to the workers: one open poll each, and the standing requests."""

import math
from dataclasses import dataclass, replace
from typing import Any

from elastic.driver.backend import Backend
from elastic.membership.ledger import Ledger
from elastic.protocol.membership import Assignment, Spawn
from elastic.protocol.worker import Heartbeat, Receipt, Requests


@dataclass
class _Channel:
    notes: int = 0
    told_at: float = -math.inf
    heard: bool = False
    unanswered: bool = False


class WorkerChannels:
    def __init__(self, backend: Backend, ledger: Ledger, beat_s: float) -> None:
        self.requests = Requests()
        self._backend, self._ledger, self._beat_s = backend, ledger, beat_s
        self._channels: dict[int, _Channel] = {}

    def __contains__(self, worker: int) -> bool:
        return worker in self._channels

    def open(self, spawn: Spawn) -> None:
        self._backend.spawn(spawn.workers, spawn.avoid_nodes)
        for worker in spawn.workers:
            self._channels[worker] = _Channel()
            self._poll(worker)

    def close(self, worker: int) -> None:
        """Should it live on beyond a partition, nobody listens."""
        del self._channels[worker]
        self._backend.kill(worker)

    def assignment(self, worker: int, assignment: Assignment) -> None:
        if worker in self._channels:
            self._backend.tell(worker, assignment)

    def request(self, now: float, **changes: Any) -> None:
        if (changed := replace(self.requests, **changes)) != self.requests:
            self.requests = replace(changed, number=changed.number + 1)
            for worker, channel in self._channels.items():
                if channel.heard:
                    self._send_requests(worker, now)

    def acknowledge(self, heartbeat: Heartbeat, now: float) -> None:
        worker, channel = heartbeat.status.worker, self._channels[heartbeat.status.worker]
        channel.notes, channel.heard = channel.notes + len(heartbeat.notes), True
        if heartbeat.requests < self.requests.number and now - channel.told_at > self._beat_s:
            self._send_requests(worker, now)
        self._poll(worker)

    def missed(self, worker: int) -> None:
        if worker in self._channels:
            self._channels[worker].unanswered = True

    def redial(self) -> None:
        for worker, channel in self._channels.items():
            if channel.unanswered:
                self._poll(worker)

    def _send_requests(self, worker: int, now: float) -> None:
        self._channels[worker].told_at = now
        self._backend.tell(worker, self.requests)

    def _poll(self, worker: int) -> None:
        self._channels[worker].unanswered = False
        self._backend.poll(worker, Receipt(self._ledger.mark, self._channels[worker].notes))
