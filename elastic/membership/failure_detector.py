"""Who has to go: the culprit, never those that wait for it."""

from dataclasses import dataclass

from elastic.membership.roster import Roster, RosterEntry
from elastic.protocol.membership import Directive, Plan, Rules, WorkerStatus
from elastic.protocol.phases import OWN_WORK, STARTING, WAITING_FOR_PEERS


@dataclass(frozen=True)
class Eviction:
    worker: RosterEntry
    reason: str
    cut_off: bool = False
    """Its node cannot reach another, so a replacement there would fare no better."""


class FailureDetector:
    """Looks at the roster as it is at one moment."""

    def __init__(self, rules: Rules, roster: Roster, plan: Plan | None, now: float) -> None:
        self._rules, self._roster, self._now = rules, roster, now
        self._copies = [{m.id for m in replica.members} for replica in roster.holders(plan)]

    def culprits(self) -> list[Eviction]:
        found: dict[int, Eviction] = {}
        for worker in self._roster.values():
            blame = self._fatal(worker) or self._silent(worker) or self._hung(worker)
            blame = blame or self._cut(worker, found)
            if blame and blame.worker.id not in found:
                found[blame.worker.id] = blame
                self._copies = [copy for copy in self._copies if blame.worker.id not in copy]
        return list(found.values())

    def _fatal(self, worker: RosterEntry) -> Eviction | None:
        return (
            Eviction(worker, worker.status.fatal) if worker.status and worker.status.fatal else None
        )

    def _silent(self, worker: RosterEntry) -> Eviction | None:
        rules, silence = self._rules, self._now - worker.heard
        if worker.status is None:
            return None
        # With its node's Ray gone too, Ray needs long to call it dead. Two witnesses are enough.
        if worker.unanswered and self._holds_up_an_abort(worker) and self._has_understudy(worker):
            return Eviction(worker, "both its peers and the driver lost their connection to it")
        if silence <= rules.silence_timeout_s:
            return None
        # Imports and model() can hold the interpreter's lock for long.
        phase, replica = worker.status.phase, worker.assignment.replica
        building = replica is not None and worker.status.built != replica.id
        starting = phase in ("boot", "restore") or building
        if starting and silence <= rules.startup_timeout_s:
            return None
        if silence <= rules.hang_timeout_s and self._is_needed(worker):
            return None
        return Eviction(worker, f"it did not answer for {silence:.1f} s")

    def _holds_up_an_abort(self, worker: RosterEntry) -> bool:
        assignment, left = worker.assignment, worker.status.left if worker.status else 0
        return (
            assignment.plan is not None
            and assignment.directive == Directive.ABORT
            and left < assignment.plan.generation
        )

    def _has_understudy(self, worker: RosterEntry) -> bool:
        """Another copy of the state has answered since the group broke."""
        return any(
            all(
                not (w := self._roster[n]).unanswered and not self._holds_up_an_abort(w)
                for n in copy
            )
            for copy in self._copies
            if worker.id not in copy
        )

    def _is_needed(self, worker: RosterEntry) -> bool:
        """It has the state, and no other copy answers."""
        recently = self._now - self._rules.silence_timeout_s / 2
        return any(worker.id in copy for copy in self._copies) and not any(
            all(self._roster[member].heard >= recently for member in copy) for copy in self._copies
        )

    def _hung(self, worker: RosterEntry) -> Eviction | None:
        status = worker.status
        if status is None or status.phase not in STARTING | OWN_WORK:
            return None
        rules = self._rules
        limit = rules.startup_timeout_s if status.phase in STARTING else rules.hang_timeout_s
        if status.phase_s <= limit or self._may_await_a_sibling(worker, status):
            return None
        return Eviction(
            worker, f"it hung in '{status.phase}' for {status.phase_s:.0f} s, at:\n{status.stack}"
        )

    def _may_await_a_sibling(self, worker: RosterEntry, status: WorkerStatus) -> bool:
        """On a mesh, waiting in a collective looks like work."""
        replica, since = worker.assignment.replica, worker.stranded_since
        if worker.stranded:  # the sibling is gone, and the abort gets time to end the wait
            return since is None or worker.heard - since <= self._rules.silence_timeout_s
        if replica and not self._roster.is_whole(replica):
            return True
        for sibling in self._roster.workers_of(replica) if replica else ():
            other = sibling.status
            if other is None or self._now - sibling.heard > 2 * self._rules.beat_s:
                return True
            # Who lags has entered fewer collectives.
            if other.phase in STARTING | OWN_WORK and other.collectives < status.collectives:
                return True
        return False

    def _cut(self, worker: RosterEntry, gone: dict[int, Eviction]) -> Eviction | None:
        if worker.status is None or worker.unreachable_since is None or worker.id in gone:
            return None
        # Both must have answered well after the claim. Else one is dead, and silence will tell.
        after = worker.unreachable_since + self._rules.beat_s
        for number in worker.status.unreachable:
            peer = self._roster.get(number)
            if peer and number not in gone and min(worker.heard, peer.heard) > after:
                keeper, loser = sorted((worker, peer), key=self._dispensability)
                return Eviction(loser, f"it and worker {keeper.id} cannot reach each other", True)
        return None

    def _dispensability(self, worker: RosterEntry) -> tuple[bool, int]:
        return not any(worker.id in copy for copy in self._copies), worker.id


def is_deadlocked(rules: Rules, workers: list[RosterEntry]) -> bool:
    """Everybody waits for somebody else, so nobody is to blame: only a new group can help."""
    limit = max(rules.hang_timeout_s, 2 * rules.silence_timeout_s)
    return all(
        w.status and w.status.phase in WAITING_FOR_PEERS and w.status.phase_s > limit
        for w in workers
    )
