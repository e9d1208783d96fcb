"""Which workers to evict: those that are silent, hung or cut off, never those that wait."""

from dataclasses import dataclass
from functools import cached_property

from elastic.membership.roster import Roster, RosterEntry
from elastic.protocol.membership import CoordinatorState, Rules, WorkerStatus
from elastic.protocol.states import OWN_WORK, STARTING, WAITING_FOR_PEERS, Directive, LifecycleState


@dataclass(frozen=True)
class Eviction:
    worker: RosterEntry
    reason: str
    cut_off: bool = False
    """The worker's node cannot reach another, so a replacement there would fare no better."""


class FailureDetector:
    """Looks at the roster as it is at one moment. `silent_nodes` is `SilentNodes.found()`."""

    def __init__(
        self,
        rules: Rules,
        roster: Roster,
        state: CoordinatorState,
        now: float,
        silent_nodes: dict[str, float],
    ) -> None:
        self._silent_nodes = silent_nodes
        self._rules = rules
        self._roster = roster
        self._plan = state.plan
        self._last_plan = state.last_plan
        self._now = now
        self._copies = [{m.id for m in replica.members} for replica in roster.holders(state.plan)]
        """The workers of each replica that has the state."""
        self._evicted: set[int] = set()

    def evictions(self) -> list[Eviction]:
        found: dict[int, Eviction] = {}
        for worker in self._roster.values():
            eviction = (
                self._fatal(worker)
                or self._on_a_silent_node(worker)
                or self._silent(worker)
                or self._hung(worker)
                or self._cut_off(worker, found)
            )
            if eviction and eviction.worker.id not in found:
                found[eviction.worker.id] = eviction
                self._evicted.add(eviction.worker.id)
                self._copies = [copy for copy in self._copies if eviction.worker.id not in copy]
        return list(found.values())

    def _fatal(self, worker: RosterEntry) -> Eviction | None:
        return (
            Eviction(worker, worker.status.fatal) if worker.status and worker.status.fatal else None
        )

    def _on_a_silent_node(self, worker: RosterEntry) -> Eviction | None:
        """The node may yet come back, so this haste must cost no step. Else `_silent` decides."""
        pinged_at = self._silent_nodes.get(worker.node)
        if pinged_at is None:
            return None
        has_a_part = any(number == worker.id for number, _ in self._shards)
        if has_a_part and not self._state_was_heard_after(pinged_at):
            return None
        reason = f"its node went silent {self._now - worker.heard:.1f} s ago, as two sides confirm"
        return Eviction(worker, reason)

    def _state_was_heard_after(self, time: float) -> bool:
        """Whether sound workers that have answered since then have the whole current state."""
        positions = {
            position
            for number, position in self._shards_in_use
            if (worker := self._roster[number]).heard > time
            and number not in self._evicted
            and (status := worker.status)
            and not (status.fatal or status.error or status.intact is False)
        }
        return len(positions) == self._rules.replica_size

    def _silent(self, worker: RosterEntry) -> Eviction | None:
        rules = self._rules
        silence = self._now - worker.heard
        if worker.status is None:
            return None
        # Ray takes long to declare a lost node dead. If both the coordinator and the peers have
        # lost their connection to a worker, that is evidence enough.
        if (
            worker.unanswered
            and self._holds_up_an_abort(worker)
            and self._another_copy_answers(worker)
        ):
            return Eviction(worker, "both its peers and the coordinator lost touch with it")
        if silence <= rules.silence_timeout_s:
            return None
        # Imports and model() can hold the interpreter's lock for long.
        building = worker.state(self._plan) is LifecycleState.BUILDING
        starting = worker.status.phase in ("boot", "restore") or building
        if starting and silence <= rules.startup_timeout_s:
            return None
        if silence <= rules.hang_timeout_s and self._is_last_copy(worker):
            return None
        return Eviction(worker, f"it did not answer for {silence:.1f} s")

    def _holds_up_an_abort(self, worker: RosterEntry) -> bool:
        assignment = worker.assignment
        left = worker.status.left if worker.status else 0
        return (
            assignment.plan is not None
            and assignment.directive == Directive.ABORT
            and left < assignment.plan.generation
        )

    def _another_copy_answers(self, worker: RosterEntry) -> bool:
        """Whether another copy of the state has answered since the group broke."""
        return any(
            all(
                not (w := self._roster[n]).unanswered and not self._holds_up_an_abort(w)
                for n in copy
            )
            for copy in self._copies
            if worker.id not in copy
        )

    def _is_last_copy(self, worker: RosterEntry) -> bool:
        """Whether the worker has a part of the state, and those that answer have not all parts."""
        recently = self._now - self._rules.silence_timeout_s / 2
        shards = self._shards
        everywhere = set(range(self._rules.replica_size))
        kept = {position for number, position in shards if number not in self._evicted}
        heard = {position for number, position in shards if self._roster[number].heard >= recently}
        has_one = any(number == worker.id for number, _ in shards)
        return has_one and kept == everywhere != heard

    @cached_property
    def _shards(self) -> set[tuple[int, int]]:
        """(worker, position) of each part of the state, whether in use or as a copy."""
        plan = self._last_plan  # its members may have yet to make their parting copies
        if not plan:
            return set()
        statuses = [worker.status for worker in self._roster.values() if worker.status]
        copies = [(status.worker, copy) for status in statuses for copy in status.copies]
        valid = {copy.state for _, copy in copies if copy.lineage == plan.lineage}
        valid |= {plan.recovery.state} if plan.recovery else set()
        shards = {(worker, copy.position) for worker, copy in copies if copy.state in valid}
        return shards | self._shards_in_use

    @cached_property
    def _shards_in_use(self) -> set[tuple[int, int]]:
        """Those of `_shards` that members of the last plan train with."""
        plan = self._last_plan
        if not plan:
            return set()
        shards = set()
        for replica in plan.replicas:
            built = [each for each in self._roster.statuses(replica) if each.built == replica.id]
            # Siblings get the state together, and a silent one's status may be from before.
            if any(plan.is_current(replica, each) for each in built):
                shards |= {(each.worker, replica.position(each.worker)) for each in built}
        return shards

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
        """Whether a sibling may be to blame: on a mesh, waiting in a collective looks like work."""
        replica = worker.assignment.replica
        since = worker.stranded_since
        if worker.stranded:  # the sibling is gone, and the abort gets time to end the wait
            return since is None or worker.heard - since <= self._rules.silence_timeout_s
        if replica and not self._roster.is_whole(replica):
            return True
        for sibling in self._roster.workers_of(replica) if replica else ():
            other = sibling.status
            if other is None or self._now - sibling.heard > 2 * self._rules.beat_s:
                return True
            # The worker that lags has entered fewer collectives.
            if other.phase in STARTING | OWN_WORK and other.collectives < status.collectives:
                return True
        return False

    def _cut_off(self, worker: RosterEntry, gone: dict[int, Eviction]) -> Eviction | None:
        if worker.status is None or worker.unreachable_since is None or worker.id in gone:
            return None
        # Both must have answered well after the claim. Else one is dead, and silence will tell.
        after = worker.unreachable_since + self._rules.beat_s
        for number in worker.status.unreachable:
            peer = self._roster.get(number)
            if peer and number not in gone and min(worker.heard, peer.heard) > after:
                keeper, loser = sorted((worker, peer), key=self._dispensability)
                return Eviction(
                    loser, f"it and worker {keeper.id} cannot reach each other", cut_off=True
                )
        return None

    def _dispensability(self, worker: RosterEntry) -> tuple[bool, int]:
        """A sort key that keeps holders of the state, and then older workers."""
        return not any(worker.id in copy for copy in self._copies), worker.id


def is_deadlocked(rules: Rules, workers: list[RosterEntry]) -> bool:
    """Whether all wait for a peer. Then none is to blame, and only new groups can help."""
    limit = max(rules.hang_timeout_s, 2 * rules.silence_timeout_s)
    return all(
        w.status and w.status.phase in WAITING_FOR_PEERS and w.status.phase_s > limit
        for w in workers
    )
