"""What the coordinator knows of the workers and the replicas that they form."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from elastic.protocol.membership import (
    Assignment,
    Member,
    Plan,
    Replica,
    WorkerStatus,
    is_stranded,
    lifecycle_state,
)
from elastic.protocol.states import LifecycleState


@dataclass
class RosterEntry:
    """One living worker. All times are on the coordinator's clock."""

    id: int
    spawned: float
    assignment: Assignment = field(default_factory=Assignment)
    status: WorkerStatus | None = None
    """None while the worker is pending."""
    heard: float = 0.0
    """When its last status came."""
    told: float = 0.0
    """When it was last sent its assignment."""
    unanswered: bool = False
    """A poll has failed since its last status."""
    overdue: bool = False
    """Its next status should have come by now."""
    error_since: float | None = None
    unreachable_since: float | None = None
    stranded_since: float | None = None

    def hear(self, status: WorkerStatus, now: float) -> None:
        def since(earlier: float | None, holds: object) -> float | None:
            return None if not holds else now if earlier is None else earlier

        self.status = status
        self.heard = now
        self.unanswered = False
        self.overdue = False
        self.error_since = since(self.error_since, status.error)
        self.unreachable_since = since(self.unreachable_since, status.unreachable)
        self.stranded_since = since(self.stranded_since, self.stranded)

    @property
    def stranded(self) -> bool:
        return is_stranded(self.assignment, self.status)

    def state(self, plan: Plan | None) -> LifecycleState:
        return lifecycle_state(self.assignment, self.status, plan)

    @property
    def node(self) -> str:
        return self.status.node if self.status else ""

    def member(self) -> Member:
        assert self.status and self.status.port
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
        workers = [w for w in self.workers_of(replica) if w.assignment.is_in(replica.id)]
        return len(workers) == len(replica.members)

    def is_built(self, replica: Replica) -> bool:
        return all(status.built == replica.id for status in self.statuses(replica))

    def survivors(self, plan: Plan | None) -> list[Replica]:
        """The plan's replicas that have lost no worker."""
        return [replica for replica in (plan.replicas if plan else ()) if self.is_whole(replica)]

    def holders(self, plan: Plan | None) -> list[Replica]:
        """The replicas with the current state."""
        return [
            replica
            for replica in self.survivors(plan)
            if plan and all(plan.is_current(replica, s) for s in self.statuses(replica))
        ]

    def group_unassigned(
        self, size: int, leaving: frozenset[int], at_once: bool = False
    ) -> list[list[RosterEntry]]:
        """The workers for each new replica: on one node, if they fit.

        With `at_once`, a first replica does not wait for workers that would keep it on one node.
        """
        by_node: dict[str, list[RosterEntry]] = {}
        booting = set()
        for worker in self.values():
            state = worker.state(plan=None)
            if state is LifecycleState.BOOTING:
                booting.add(worker.node)
            elif state is LifecycleState.UNASSIGNED and worker.id not in leaving:
                by_node.setdefault(worker.node, []).append(worker)
        replicas = []
        rest = []
        for workers in by_node.values():
            whole = len(workers) // size * size
            replicas += _chunks(workers[:whole], size)
            rest += workers[whole:]
        # A worker that is still booting may yet complete a node.
        replicas += _chunks([worker for worker in rest if worker.node not in booting], size)
        return replicas or (_chunks(rest, size)[:1] if at_once else [])


def in_old_positions(workers: list[RosterEntry], plan: Plan | None) -> list[RosterEntry]:
    """Members of `plan` keep their positions where they can, and so need not fetch a shard."""
    old = {m.id: at for r in (plan.replicas if plan else ()) for at, m in enumerate(r.members)}
    kept = {old[worker.id]: worker for worker in reversed(workers) if worker.id in old}
    others = (worker for worker in workers if kept.get(old.get(worker.id, -1)) is not worker)
    return [kept.get(position) or next(others) for position in range(len(workers))]


def _chunks(workers: list[RosterEntry], size: int) -> list[list[RosterEntry]]:
    return [workers[i : i + size] for i in range(0, len(workers) - size + 1, size)]


def choose(
    candidates: Iterable[Replica], count: int, holders: set[int], members: set[int]
) -> list[Replica]:
    """The `count` replicas to keep: holders, members, then those on fuller nodes.

    So shrinking empties whole nodes.
    """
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
