"""What the coordinator knows of the workers and the replicas that they form."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic.protocol.membership import Assignment, Member, Plan, Replica, WorkerStatus


@dataclass
class RosterEntry:
    id: int
    born: float
    assignment: Assignment = field(default_factory=Assignment)
    status: WorkerStatus | None = None
    """None while Ray has not started it."""
    heard: float = 0.0
    told: float = 0.0
    unanswered: bool = False
    error_since: float | None = None
    unreachable_since: float | None = None
    stranded_since: float | None = None

    def hear(self, status: WorkerStatus, now: float) -> None:
        def since(earlier: float | None, holds: object) -> float | None:
            return None if not holds else now if earlier is None else earlier

        self.status, self.heard, self.unanswered = status, now, False
        self.error_since = since(self.error_since, status.error)
        self.unreachable_since = since(self.unreachable_since, status.unreachable)
        self.stranded_since = since(self.stranded_since, self.stranded)

    @property
    def stranded(self) -> bool:
        """Its replica has ended, and it has yet to let go of it."""
        built, replica = self.status.built if self.status else None, self.assignment.replica
        return built is not None and (replica is None or replica.id != built)

    @property
    def node(self) -> str:
        return self.status.node if self.status else ""

    def member(self) -> Member:
        assert self.status is not None
        return Member(self.id, self.status.node, self.status.address, self.status.port)


class Roster(dict[int, RosterEntry]):
    """The living workers by id."""

    def replicas(self) -> dict[int, Replica]:
        return {r.id: r for worker in self.values() if (r := worker.assignment.replica)}

    def workers_of(self, replica: Replica) -> list[RosterEntry]:
        return [self[member.id] for member in replica.members if member.id in self]

    def statuses(self, replica: Replica) -> list[WorkerStatus]:
        return [worker.status for worker in self.workers_of(replica) if worker.status]

    def is_whole(self, replica: Replica) -> bool:
        workers = [
            w
            for w in self.workers_of(replica)
            if w.assignment.replica and w.assignment.replica.id == replica.id
        ]
        return len(workers) == len(replica.members)

    def is_built(self, replica: Replica) -> bool:
        return all(status.built == replica.id for status in self.statuses(replica))

    def survivors(self, plan: Plan | None) -> list[Replica]:
        return [replica for replica in (plan.replicas if plan else ()) if self.is_whole(replica)]

    def holders(self, plan: Plan | None) -> list[Replica]:
        """The replicas with the current state."""
        return [
            replica
            for replica in self.survivors(plan)
            if plan and all(plan.is_current(replica, s) for s in self.statuses(replica))
        ]

    def loose(self, size: int, leaving: frozenset[int]) -> list[list[RosterEntry]]:
        """Crews for new replicas, from booted workers that are in none: on one node if they fit."""
        by_node: dict[str, list[RosterEntry]] = {}
        for worker in self.values():
            status = worker.status
            if (
                status
                and status.port
                and not worker.assignment.replica
                and worker.id not in leaving
            ):
                by_node.setdefault(worker.node, []).append(worker)
        crews, rest = [], []
        for workers in by_node.values():
            whole = len(workers) // size * size
            crews += _chunks(workers[:whole], size)
            rest += workers[whole:]
        # A worker that is still booting may yet complete a node.
        booting = {w.node for w in self.values() if w.status and not w.status.port}
        return crews + _chunks([worker for worker in rest if worker.node not in booting], size)


def _chunks(workers: list[RosterEntry], size: int) -> list[list[RosterEntry]]:
    return [workers[i : i + size] for i in range(0, len(workers) - size + 1, size)]


def choose(
    candidates: Iterable[Replica], count: int, holders: set[int], members: set[int]
) -> list[Replica]:
    """The `count` to keep. Fuller nodes go first, so that shrinking empties whole nodes."""
    candidates = list(candidates)
    crowd = Counter(replica.members[0].node for replica in candidates)
    oldest: dict[str, int] = {}
    for replica in sorted(candidates, key=lambda r: r.members[0].id):
        oldest.setdefault(replica.members[0].node, replica.members[0].id)

    def rank(replica: Replica) -> tuple[int, ...]:
        first = replica.members[0]
        settled = (replica.id not in holders, replica.id not in members)
        return (*settled, -crowd[first.node], oldest[first.node], first.id)

    return sorted(candidates, key=rank)[:count]


def in_rank_order(replicas: list[Replica]) -> tuple[Replica, ...]:
    """Oldest first, with each node's replicas side by side: their subtrees are then adjacent."""
    by_node: dict[str, list[Replica]] = {}
    for replica in sorted(replicas, key=lambda r: r.members[0].id):
        by_node.setdefault(replica.members[0].node, []).append(replica)
    return tuple(replica for neighbours in by_node.values() for replica in neighbours)
