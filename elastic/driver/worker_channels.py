"""The driver's connections to the workers: one open poll each, and the standing requests."""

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
    """How many notes the worker has sent."""
    told_at: float = -math.inf
    """When the worker was last sent the requests."""
    heard: bool = False
    unanswered: bool = False
    """The last poll failed, so none is open."""


class WorkerChannels:
    def __init__(self, backend: Backend, ledger: Ledger, beat_s: float) -> None:
        self.requests = Requests()
        self._backend = backend
        self._ledger = ledger
        self._beat_s = beat_s
        self._channels: dict[int, _Channel] = {}

    def __contains__(self, worker: int) -> bool:
        return worker in self._channels

    def open(self, spawn: Spawn) -> None:
        self._backend.spawn(spawn.workers, spawn.avoid_nodes)
        for worker in spawn.workers:
            self._channels[worker] = _Channel()
            self._poll(worker)

    def close(self, worker: int) -> None:
        """Kill the worker. If it lives on beyond a partition, nobody listens to it any more."""
        del self._channels[worker]
        self._backend.kill(worker)

    def assign(self, worker: int, assignment: Assignment) -> None:
        if worker in self._channels:
            self._backend.tell(worker, assignment)

    def request(self, now: float, **changes: Any) -> None:
        """Change fields of `requests`, and tell the workers if that makes a difference."""
        if (changed := replace(self.requests, **changes)) != self.requests:
            self.requests = replace(changed, number=changed.number + 1)
            for worker, channel in self._channels.items():
                if channel.heard:
                    self._send_requests(worker, now)

    def acknowledge(self, heartbeat: Heartbeat, now: float) -> None:
        """Open the sender's next poll, and repeat the requests if it has missed the newest."""
        worker = heartbeat.status.worker
        channel = self._channels[worker]
        channel.notes += len(heartbeat.notes)
        channel.heard = True
        if heartbeat.requests < self.requests.number and now - channel.told_at > self._beat_s:
            self._send_requests(worker, now)
        self._poll(worker)

    def missed(self, worker: int) -> None:
        if worker in self._channels:
            self._channels[worker].unanswered = True

    def poll_unanswered(self) -> None:
        for worker, channel in self._channels.items():
            if channel.unanswered:
                self._poll(worker)

    def _send_requests(self, worker: int, now: float) -> None:
        self._channels[worker].told_at = now
        self._backend.tell(worker, self.requests)

    def _poll(self, worker: int) -> None:
        channel = self._channels[worker]
        channel.unanswered = False
        self._backend.poll(worker, Receipt(self._ledger.mark, channel.notes))
