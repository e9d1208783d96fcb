"""The driver's lines to the workers: one open poll each, and the standing requests."""

import math
from dataclasses import dataclass, replace
from typing import Any

from elastic.membership.ledger import Ledger
from elastic.membership.messages import Order, Spawn
from elastic.run.cluster import Cluster
from elastic.worker.messages import Receipt, Report, Requests


@dataclass
class _Line:
    notes: int = 0
    told_at: float = -math.inf
    heard: bool = False
    unanswered: bool = False


class Switchboard:
    def __init__(self, cluster: Cluster, ledger: Ledger, beat_s: float) -> None:
        self.requests = Requests()
        self._cluster, self._ledger, self._beat_s = cluster, ledger, beat_s
        self._lines: dict[int, _Line] = {}

    def __contains__(self, worker: int) -> bool:
        return worker in self._lines

    def open(self, spawn: Spawn) -> None:
        self._cluster.spawn(spawn.workers, spawn.avoid_nodes)
        for worker in spawn.workers:
            self._lines[worker] = _Line()
            self._poll(worker)

    def close(self, worker: int) -> None:
        """Should it live on beyond a partition, nobody listens."""
        del self._lines[worker]
        self._cluster.kill(worker)

    def order(self, worker: int, order: Order) -> None:
        if worker in self._lines:
            self._cluster.tell(worker, order)

    def request(self, now: float, **changes: Any) -> None:
        if (changed := replace(self.requests, **changes)) != self.requests:
            self.requests = replace(changed, number=changed.number + 1)
            for worker, line in self._lines.items():
                if line.heard:
                    self._send_requests(worker, now)

    def acknowledge(self, report: Report, now: float) -> None:
        worker, line = report.status.worker, self._lines[report.status.worker]
        line.notes, line.heard = line.notes + len(report.notes), True
        if report.requests < self.requests.number and now - line.told_at > self._beat_s:
            self._send_requests(worker, now)
        self._poll(worker)

    def missed(self, worker: int) -> None:
        if worker in self._lines:
            self._lines[worker].unanswered = True

    def redial(self) -> None:
        for worker, line in self._lines.items():
            if line.unanswered:
                self._poll(worker)

    def _send_requests(self, worker: int, now: float) -> None:
        self._lines[worker].told_at = now
        self._cluster.tell(worker, self.requests)

    def _poll(self, worker: int) -> None:
        self._lines[worker].unanswered = False
        self._cluster.poll(worker, Receipt(self._ledger.mark, self._lines[worker].notes))
