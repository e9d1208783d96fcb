"""A state from the copies in workers' memory, when no replica that holds it is whole.

A worker whose replica ends keeps its shard as a *parting copy*. One from the last plan vouches for
its state: no later step can be final, since that takes a vote of all members. Any copy of the same
state may then fill another position. Periodic copies are of final steps, and lead to a rollback.
"""

from collections.abc import Collection

from elastic.membership.context import DecisionContext
from elastic.membership.roster import RosterEntry
from elastic.protocol.copies import Loan, Recovery, ShardCopy
from elastic.protocol.membership import Notice, Plan, Replica
from elastic.protocol.records import StateId
from elastic.protocol.states import LifecycleState

HANDOVER_S = 30.0
"""Drained workers that have saved wait this long for Ray to start their replacements."""
_TRIES = 2
"""Copies that this many plans could not fetch, with no worker lost, are given up."""

Source = tuple[RosterEntry, ShardCopy]


class Shards:
    """Answers for the roster as it is now. Without a mesh there are no copies."""

    def __init__(self, context: DecisionContext) -> None:
        self._context = context
        self._state = context.state
        self._roster = context.roster
        self._size = context.rules.replica_size

    # Choosing

    def best(self, first: Replica | None = None, without: Collection[int] = ()) -> Recovery | None:
        """The latest state that has a copy for each position, with `first` as their taker."""
        state = self._state
        last = state.last_plan
        if self._size == 1 or not last or state.finding or state.restore:
            return None
        if state.failed_recoveries >= _TRIES:
            return None
        copies = [
            (worker, copy)
            for worker in self._roster.values()
            if worker.status and worker.id not in without
            for copy in worker.status.copies
        ]
        tips = self._tips(last, [copy for _, copy in copies])
        final = {c.state for _, c in copies if c.replica is None and c.lineage == last.lineage}
        final |= {last.recovery.state} if last.recovery else set()
        for each in sorted(tips | final, key=lambda s: (s.step, s in tips, s), reverse=True):
            is_newest = each in tips or each.step >= state.saved_step
            if is_newest and (sources := self._sources(each, copies, first)):
                return Recovery(each, tuple((w.id, copy) for w, copy in sources), each in tips)
        return None

    def _tips(self, last: Plan, copies: list[ShardCopy]) -> set[StateId]:
        """The states that no published step can lie beyond."""
        vouching = [c for c in copies if c.replica in last.holders or c.holds == last.generation]
        tips = {state for copy in vouching for state in (copy.state, copy.held) if state}
        statuses = [
            status for replica in last.replicas for status in self._roster.statuses(replica)
        ]
        if last.recovery and any(status.synced < last.generation for status in statuses):
            tips.add(last.recovery.state)  # that plan took no step
        return tips

    def _sources(self, state: StateId, copies: list[Source], first: Replica | None) -> list[Source]:
        by_position: dict[int, list[Source]] = {}
        for worker, copy in copies:
            if state in (copy.state, copy.held):
                by_position.setdefault(copy.position, []).append((worker, copy))
        if len(by_position) < self._size:
            return []
        lags = any(all(c.state != state for _, c in each) for each in by_position.values())

        def merit(source: Source) -> tuple[bool, ...]:
            worker, copy = source
            taker = first.members[copy.position] if first else None
            return (
                copy.state == state,
                lags and copy.has_verdict,
                self._context.answers(worker),
                worker.id not in self._state.leaving,
                taker is not None and worker.id == taker.id,
                taker is not None and worker.node == taker.node,
            )

        sources = [max(by_position[position], key=merit) for position in range(self._size)]
        has_verdict = any(copy.state == state and copy.has_verdict for _, copy in sources)
        return sources if has_verdict or not lags else []

    # Waiting

    def are_coming(self) -> bool:
        """Whether a worker has yet to say what it has kept of a replica that has ended."""
        if self._size == 1 or not self._state.last_plan:
            return False
        ended = {r.id for r in self._roster.replicas().values() if not self._roster.is_whole(r)}
        return any(
            w.status and w.status.holds is not None and (w.stranded or w.status.built in ended)
            for w in self._roster.values()
        ) or any(
            status.built == replica.id
            for replica in self._state.last_plan.replicas
            if not self._roster.is_whole(replica)
            for status in self._roster.statuses(replica)
        )

    def is_ready(self, recovery: Recovery) -> bool:
        """A silent lender is soon heard or evicted, and a newer checkpoint soon whole or failed."""
        overtaken = not recovery.is_lossless and self._state.committing > recovery.state.step
        return not overtaken and all(
            self._context.answers(self._roster[n]) for n in recovery.lenders
        )

    def may_have_the_state(self) -> bool:
        return self.are_coming() or self.best() is not None

    def have_unsaved_steps(self) -> bool:
        """Whether they have, or may turn out to have, a later state than any checkpoint."""
        if self.are_coming():
            return True
        recovery = self.best()
        return recovery is not None and recovery.state.step > self._state.saved_step

    def have_a_taker(self) -> bool:
        """Whether enough workers have booted for a replica."""
        return self._booted() >= self._size

    def _booted(self, without: Collection[int] = ()) -> int:
        workers = (w for w in self._roster.values() if w.id not in without)
        return sum(bool(w.status and w.status.port) for w in workers)

    # Drains

    def stand_ins(self) -> frozenset[int]:
        """Lenders that join a replica even if drained, since no other may start until they go."""
        if self._booted(without=self._state.leaving) >= self._size or self.are_coming():
            return frozenset()
        return self.lenders() if self.have_unsaved_steps() else frozenset()

    def can_hand_over(self, replica: Replica) -> bool:
        """Whether the last holder should end now, so that others replace its drained workers."""
        state = self._state
        plan = state.plan
        if self._size == 1 or not plan or plan.train or plan.replicas != (replica,):
            return False
        if self._context.rules.only_evaluates or state.stopping or state.dispute:
            return False
        leaving = sum(member.id in state.leaving for member in replica.members)
        ready = sum(
            w.state(plan) is LifecycleState.UNASSIGNED and w.id not in state.leaving
            for w in self._roster.values()
        )
        has_left = all(status.left >= plan.generation for status in self._roster.statuses(replica))
        return has_left and 0 < leaving < self._size and ready >= leaving

    def await_replacements(self) -> bool:
        """Whether drained workers that have saved should stay, since only they have a shard."""
        state = self._state
        if not self._context.rules.copies_to_memory or self._context.rules.only_evaluates:
            return False
        rest = self.best(without=state.leaving)
        if rest and rest.state.step >= state.saved_step:
            return False
        waited_s = self._context.now - (state.waiting_since or self._context.now)
        return waited_s < HANDOVER_S or all(worker.status for worker in self._roster.values())

    def lenders(self) -> frozenset[int]:
        """The workers that must not be dismissed, since the state may come from their memory."""
        state = self._state
        if self._size == 1 or self._roster.holders(state.plan):
            return frozenset()
        needed = state.plan.recovery.lenders if state.plan and state.plan.recovery else frozenset()
        if self.are_coming():
            return needed | {n for n, w in self._roster.items() if w.status}
        recovery = self.best()
        if not recovery:
            return needed
        is_unsaved = recovery.state.step > state.saved_step
        can_train = self._booted(without=state.leaving) >= self._context.min_workers
        if is_unsaved or can_train or self.await_replacements():
            return needed | recovery.lenders
        return needed | (recovery.lenders - state.leaving)

    # Carrying out

    def lend(self, plan: Plan) -> None:
        """Tell the workers that have the plan's copies to send them."""
        assert plan.recovery
        loans: dict[int, list[Loan]] = {}
        takers = plan.replicas[0].members
        for taker, (lender, copy) in zip(takers, plan.recovery.sources, strict=True):
            if lender != taker.id:
                loan = Loan(plan.generation, copy, taker.address, taker.port)
                loans.setdefault(lender, []).append(loan)
        for lender, own in loans.items():
            self._context.amend(self._roster[lender], loans=tuple(own))
        if plan.recovery.is_lossless:
            names = ", ".join(map(str, sorted(plan.recovery.lenders)))
            message = (
                f"No replica is whole. Step {plan.recovery.state.step} is put together from the "
                f"shards in the memory of workers {names}, and no step repeats"
            )
            self._context.commands.append(Notice("recovery", message))

    def has_lost_a_lender(self, plan: Plan) -> bool:
        """Whether a member may be waiting for a copy that will not come."""
        if not plan.recovery or self._roster.holders(plan):
            return False
        return not plan.recovery.lenders <= self._roster.keys()
