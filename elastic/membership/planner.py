"""From one plan to the next.

A plan ends in two moves: its members are told to pause or abort, and only when every survivor has
left it does the next plan go out. Their state stands still in between, so no two generations
ever train at once.
"""

from elastic.events import Kind
from elastic.membership.context import DecisionContext
from elastic.membership.disputes import Disputes
from elastic.membership.failure_detector import is_deadlocked
from elastic.membership.newcomers import Newcomers
from elastic.membership.recovery import Shards
from elastic.membership.roster import RosterEntry, choose, in_rank_order
from elastic.membership.shortage import Shortage
from elastic.protocol.copies import Recovery
from elastic.protocol.membership import End, FindCheckpoint, Notice, Plan, Replica, SaveNow
from elastic.protocol.states import Directive

GATHER_S = 2.0
"""The first plan waits this long for workers that are already starting."""


class Planner:
    def __init__(
        self, context: DecisionContext, newcomers: Newcomers, shards: Shards, disputes: Disputes
    ) -> None:
        self._context = context
        self._shards = shards
        self._disputes = disputes
        self._newcomers = newcomers
        self.rules = context.rules
        self.state = context.state
        self.roster = context.roster
        self._has_asked = False
        """For a checkpoint. A new coordinator asks again."""
        self._shortage = Shortage(context)
        self._enough_since: float | None = None

    def steer(self) -> None:
        """End the current plan if it no longer fits, and begin the next once all have left it."""
        state = self.state
        plan = self.state.plan
        survivors = self.roster.survivors(plan)
        workers = [worker for replica in survivors for worker in self.roster.workers_of(replica)]
        wanted, train = self._wanted(survivors)
        if plan is None:
            self._settle(plan)
            self._begin(wanted, train, last=None)
            return
        left = [w.status for w in workers if w.status and w.status.left >= plan.generation]
        broken = next((status.broken for status in left if status.broken), "")
        lost = len(survivors) < len(plan.replicas) or self._shards.has_lost_a_lender(plan)
        failed = lost or broken or is_deadlocked(self.rules, workers)
        if failed and state.directive < Directive.ABORT:
            if not lost:
                state.cause = f"The group broke: {broken or 'all waited for each other'}"
            self._set_directive(Directive.ABORT, workers)
        changed = ({r.id for r in wanted}, train) != ({r.id for r in plan.replicas}, plan.train)
        said = [status.testimony for status in left if status.testimony]
        changed |= bool(plan.hearing) or any(each.generation == plan.generation for each in said)
        # Members that do not train save once a plan, so another try takes another plan.
        if state.directive == Directive.RUN and (changed or state.resave == plan.generation):
            self._set_directive(Directive.PAUSE, workers)
        if state.directive > Directive.RUN and len(left) == len(workers):
            if state.directive == Directive.ABORT and state.judged < plan.generation:
                self._judge_abort(plan, survivors)
            self._settle(plan)
            if not state.failure:
                self._begin(*self._wanted(self.roster.survivors(state.plan)), last=plan)
        elif not plan.train:
            self._shortage.wait(len(wanted), at_once=True)

    def _settle(self, plan: Plan | None) -> None:
        """Between plans: judge a dispute, and at once remove the checkpoints in doubt."""
        state = self.state
        if not state.failure:
            self._disputes.settle(plan, is_complete=state.directive == Directive.PAUSE)
        self.discard_checkpoints()

    def discard_checkpoints(self) -> None:
        """Have those in doubt removed, even if the run is ending: a resume would trust them."""
        if self.state.distrusts_after is not None and self.state.restore is None:
            self._find_checkpoint()

    def _judge_abort(self, plan: Plan, survivors: list[Replica]) -> None:
        """Count a failure, unless drained workers or joiners are to blame."""
        state = self.state
        state.judged = plan.generation
        veterans = self._context.surviving_veterans()
        joiners = [r for r in plan.replicas if veterans and r.id not in state.veterans]
        if lost := [replica for replica in plan.replicas if replica not in survivors]:
            if any(r.id not in state.excused and r not in joiners for r in lost):
                self._context.count_failure()
        elif not joiners:
            self._context.count_failure()
            if plan.recovery and not self.roster.holders(plan):
                state.failed_recoveries += not self._shards.has_lost_a_lender(plan)
        else:
            cause = state.cause
            for replica in (each for each in joiners if each.id in state.retried):
                for worker in self.roster.workers_of(replica):
                    self._newcomers.refuse(worker, cause)
            state.retried = frozenset(replica.id for replica in joiners)

    def _wanted(self, survivors: list[Replica]) -> tuple[list[Replica], bool]:
        """Who should be in the next plan, and whether they are enough to train."""
        state = self.state
        size = self.rules.replica_size
        holders = self.roster.holders(state.plan)
        members = {replica.id for replica in survivors}
        if state.stopping and (survivors or not self._shards.have_unsaved_steps()):
            return holders or survivors, True
        ready = [
            replica
            for replica in self.roster.replicas().values()
            if self.roster.is_whole(replica) and (replica.id in members or self._may_join(replica))
        ]
        staying = [r for r in ready if not any(m.id in state.leaving for m in r.members)]
        holding = {replica.id for replica in holders}
        wanted = choose(staying, self._context.target // size, holding, members)
        train = state.stopping or len(wanted) * size >= self._context.min_workers
        if not holders:
            is_restoring = bool(survivors and state.plan and state.plan.recovery)
            if not staying:
                # Drained lenders keep such a replica from ending. It saves, and then hands over.
                going = state.leaving - self._shards.lenders()
                lasting = [r for r in ready if not any(m.id in going for m in r.members)]
                if wanted := (survivors if is_restoring else lasting)[:1]:
                    return wanted, train
            saves = is_restoring or self._shards.have_unsaved_steps()
            return wanted if train or saves else [], train
        if not any(replica.id in holding for replica in wanted):
            # The last copy is leaving. It stays until it has handed over, or saved.
            assert state.plan is not None
            is_safe = self.rules.only_evaluates or state.saved == state.plan.generation
            if wanted or not is_safe or self._shards.await_replacements():
                wanted.append(holders[0])
        return wanted, train

    def _may_join(self, replica: Replica) -> bool:
        return self.roster.is_built(replica) and all(
            self._context.answers(w) and not self._context.is_quarantined(w.node)
            for w in self.roster.workers_of(replica)
        )

    def _begin(self, wanted: list[Replica], train: bool, last: Plan | None) -> None:
        """Send out the plan that follows `last`, or none if nobody is wanted."""
        state = self.state
        holders = {r.id for r in self.roster.holders(state.plan)} & {r.id for r in wanted}
        before = {m.id for m in last.members} if last else set()
        if wanted and not state.began and self._more_are_coming(wanted):
            return
        replicas = in_rank_order(wanted)
        recovery = None
        if wanted and not holders and state.restore is None:
            if self._shards.are_coming():
                return
            if not (recovery := self._shards.best(first=replicas[0])):
                self._find_checkpoint()
                return
            if not self._shards.is_ready(recovery):
                return
        state.plan = None
        state.directive = Directive.RUN
        state.veterans &= holders
        state.excused = frozenset()
        if wanted:
            self._send_plan(replicas, frozenset(holders), train, recovery)
        self._announce(before)
        if state.plan and train:
            self._shortage.is_explained = False
            if not (state.strikes and state.veterans):  # else the wait ends with a joiner's step
                state.waiting_since = None
            veterans = [replica for replica in wanted if replica.id in state.veterans]
            if veterans and all(state.leaving & {m.id for m in r.members} for r in veterans):
                self._context.commands.append(SaveNow())  # their successors may yet fail
        elif state.stopping and not (
            self._shards.have_a_taker() and self._shards.have_unsaved_steps()
        ):
            self._context.commands.append(End())
        elif not state.plan:
            self._shortage.wait(
                sum(map(self._may_join, self.roster.replicas().values())), at_once=False
            )

    def _send_plan(
        self,
        replicas: tuple[Replica, ...],
        holders: frozenset[int],
        train: bool,
        recovery: Recovery | None,
    ) -> None:
        state = self.state
        state.generation += 1
        state.began = True
        if not recovery:
            state.failed_recoveries = 0
        goes_on = holders or (recovery and recovery.is_lossless)
        # A hearing goes before a stop, a drain or a lack of workers. Only a tie waits for more.
        dispute = state.dispute
        can_break_tie = train and not state.stopping
        hearing = dispute.hearing if dispute and (can_break_tie or not dispute.replicas) else None
        state.plan = state.last_plan = plan = Plan(
            generation=state.generation,
            replicas=replicas,
            holders=holders,
            lineage=state.last_plan.lineage if state.last_plan and goes_on else state.generation,
            train=train or hearing is not None,
            checkpoint=None if holders or recovery else self._take_checkpoint(),
            recovery=recovery,
            hearing=hearing,
            verifies=state.verifies,
        )
        for replica in replicas:
            for worker in self.roster.workers_of(replica):
                self._context.assign(worker, replica, plan)
        if recovery:
            self._shards.lend(plan)

    def _find_checkpoint(self) -> None:
        state = self.state
        if not (state.finding and self._has_asked):
            state.finding = True
            self._has_asked = True
            self._context.commands.append(
                FindCheckpoint(state.distrusts_after, may_restart=state.first_step == 0)
            )

    def _take_checkpoint(self) -> str | None:
        assert self.state.restore is not None
        checkpoint = self.state.restore.checkpoint
        self.state.restore = None
        self.state.saved_step = checkpoint.step if checkpoint else 0
        self.state.trusted_step = min(self.state.trusted_step, self.state.saved_step)
        self.state.distrusts_after = None
        return str(checkpoint) if checkpoint else None

    def _more_are_coming(self, wanted: list[Replica]) -> bool:
        if self._enough_since is None:
            self._enough_since = self._context.now
        running = sum(worker.status is not None for worker in self.roster.values())
        expected = min(running, self.state.target) // self.rules.replica_size
        return len(wanted) < expected and self._context.now - self._enough_since < GATHER_S

    def _announce(self, before: set[int]) -> None:
        plan = self.state.plan
        after = {member.id for member in plan.members} if plan else set()
        for number in sorted(before ^ after):
            if worker := self.roster.get(number):
                kind: Kind = "join" if number in after else "leave"
                verb = "joined" if number in after else "left"
                self._context.commands.append(
                    Notice(kind, f"Worker {number} {verb}", number, worker.node)
                )
        if plan:
            count = len(after)
            message = f"Generation {plan.generation} has {count} worker{'s' * (count != 1)}"
            self._context.commands.append(Notice("regroup", message, workers=count))

    def _set_directive(self, directive: Directive, workers: list[RosterEntry]) -> None:
        self.state.directive = directive
        for worker in workers:
            self._context.assign(worker, worker.assignment.replica, self.state.plan, directive)
