"""The coordinator's decisions: inputs in, commands out.

After each batch of inputs the coordinator compares what is with what should be, so it needs no
timers and no record of how things came to be as they are. It does no I/O and reads no clock.
"""

from elastic.events import Kind
from elastic.membership.context import DecisionContext
from elastic.membership.disputes import Disputes
from elastic.membership.failure_detector import FailureDetector
from elastic.membership.newcomers import Newcomers
from elastic.membership.planner import Planner
from elastic.membership.recovery import Shards
from elastic.membership.roster import RosterEntry, in_old_positions
from elastic.membership.salvage import Salvage
from elastic.membership.silent_nodes import SilentNodes
from elastic.protocol.membership import (
    Command,
    Committing,
    CoordinatorSnapshot,
    Died,
    Drain,
    End,
    Input,
    Notice,
    Overdue,
    Refuse,
    Replica,
    Resave,
    Restore,
    Rules,
    Saved,
    Scale,
    Spawn,
    Stop,
    Unanswered,
    WorkerStatus,
)
from elastic.protocol.pings import PingResult
from elastic.protocol.states import Directive, LifecycleState


class Coordinator:
    def __init__(self, rules: Rules, snapshot: CoordinatorSnapshot, now: float) -> None:
        self._context = context = DecisionContext(rules, snapshot, now)
        self.rules = rules
        self.state = context.state
        self.roster = context.roster
        self._shards = Shards(context)
        self._newcomers = Newcomers(context, self._shards)
        self._disputes = Disputes(context)
        self._planner = Planner(context, self._newcomers, self._shards, self._disputes)
        self._salvage = Salvage(context)
        self._silent_nodes = SilentNodes(context)

    def decide(self, now: float, inputs: list[Input]) -> list[Command]:
        """Call it at least once a beat, with no inputs if there are none."""
        self._context.now = now
        self._context.commands = []
        for item in inputs:
            self._take(item)
        self._newcomers.note_veterans()
        self._evict()
        if not self.state.failure:
            self._form_replicas()
            self._judge_errors()
        if not self.state.failure:
            self._planner.steer()
        if self.state.failure:
            self._planner.discard_checkpoints()
            self._salvage.steer()
        else:
            self._spawn_and_dismiss()
        self._repeat_lost_assignments()
        return self._context.commands

    def _evict(self) -> None:
        silent = self._silent_nodes.found()
        detector = FailureDetector(self.rules, self.roster, self.state, self._context.now, silent)
        for eviction in detector.evictions():
            node = eviction.worker.node
            if eviction.cut_off:
                self._context.quarantine(node)
            self._lose(eviction.worker, "eviction", f"was evicted: {eviction.reason}")
            if node in silent:
                self._silent_nodes.ban(node)
        self._silent_nodes.ask()

    def _repeat_lost_assignments(self) -> None:
        for worker in self.roster.values():
            behind = worker.status and worker.status.assignment < worker.assignment.number
            if behind and worker.heard - worker.told > self.rules.beat_s:
                self._context.send(worker)

    # Inputs

    def _take(self, item: Input) -> None:
        state = self.state
        match item:
            case WorkerStatus() if item.worker in self.roster:
                self.roster[item.worker].hear(item, self._context.now)
                self._disputes.hear(item)
                if item.step > state.highest_step:
                    state.highest_step = item.step
                    state.failures = 0
                if item.scored[0] > state.most_scored:
                    state.most_scored = item.scored[0]
                    state.failures = 0
                if item.node in state.drained_nodes:
                    state.leaving |= {item.worker}
            case Died() if item.worker in self.roster:
                self._lose(self.roster[item.worker], "death", f"died: {item.reason}")
            case Unanswered() if item.worker in self.roster:
                self.roster[item.worker].unanswered = True
            case Overdue() if item.worker in self.roster:
                self.roster[item.worker].overdue = True
            case PingResult():
                self._silent_nodes.hear(item)
            case Refuse() if item.worker in self.roster:
                end = End(item.error, f"Worker {item.worker} was refused: {item.reason}")
                self._refuse_or_fail(self.roster[item.worker], item.reason, end)
            case Drain():
                state.drained_nodes |= item.nodes
                state.leaving |= {
                    w.id
                    for w in self.roster.values()
                    if w.id in item.workers or w.node in item.nodes
                }
            case Scale():
                state.target = item.workers
            case Saved():
                state.saved = max(state.saved, item.ended)
                state.saved_step = item.step
            case Committing():
                state.committing = item.step
                state.trusted_step = max(state.trusted_step, item.step - self.rules.look_back_steps)
            case Restore() if state.finding:
                state.finding = False
                state.restore = item
            case Resave():
                state.resave = max(state.resave, item.generation)
            case Stop():
                state.stopping = True
            case End():
                self._context.fail(item)

    def _lose(self, worker: RosterEntry, kind: Kind, what: str) -> None:
        state = self.state
        state.cause = f"Worker {worker.id} {what}"
        self._context.commands.append(Notice(kind, state.cause, worker.id, worker.node or None))
        drained = worker.id in state.leaving
        self._context.kill(worker)
        if drained:
            if replica := worker.assignment.replica:
                state.excused |= {replica.id}
            return
        self._newcomers.note_loss(worker)
        # Until the first step, each wave of workers that dies starting is a failure.
        idle = not (state.trained or worker.assignment.plan or self.roster.survivors(state.plan))
        if idle and worker.spawned >= state.failed_at:
            self._context.count_failure()

    def _refuse_or_fail(self, worker: RosterEntry, reason: str, end: End) -> None:
        if self._newcomers.includes(worker):
            self._newcomers.refuse(worker, reason)
        else:
            self._context.fail(end)

    # Replicas

    def _form_replicas(self) -> None:
        """End the replicas that have lost a worker, and make new ones of unassigned workers."""
        roster = self.roster
        state = self.state
        for replica in roster.replicas().values():
            whole = roster.is_whole(replica)
            statuses = roster.statuses(replica) if whole else ()
            if causes := [s.orphaned_by for s in statuses if s.orphaned == replica.id]:
                said = " / ".join(dict.fromkeys(causes))
                state.cause = f"The workers of a replica lost touch with each other: {said}"
                whole = False
                if not (state.trained or roster.survivors(state.plan)):
                    self._context.count_failure()
            if hands_over := whole and self._shards.can_hand_over(replica):
                state.excused |= {replica.id}
            if hands_over or not whole:
                for worker in roster.workers_of(replica):
                    self._context.assign(worker, None)
        is_stalled = not roster.replicas() and self._shards.may_have_the_state()
        leaving = state.leaving - self._shards.stand_ins() if is_stalled else state.leaving
        for workers in roster.group_unassigned(self.rules.replica_size, leaving, is_stalled):
            if not roster.holders(state.plan):
                workers = in_old_positions(workers, state.last_plan)
            replica = Replica(state.next_replica, tuple(worker.member() for worker in workers))
            state.next_replica += 1
            for worker in workers:
                self._context.assign(worker, replica)

    def _judge_errors(self) -> None:
        for worker in list(self.roster.values()):
            status = worker.status
            replica = worker.assignment.replica
            if status is None or status.error is None or worker.error_since is None:
                continue
            if replica and not self.roster.is_whole(replica):
                continue
            if replica and len(replica.members) > 1:
                # A sibling's death can surface as any exception: see first that all still answer.
                after = worker.error_since + self.rules.beat_s / 2
                if any(
                    w.heard <= after for w in self.roster.workers_of(replica) if w is not worker
                ):
                    continue
            if not self._newcomers.includes(worker) and self._newcomers.awaits_save(worker):
                continue
            # An error under a replica that has since ended is void, and will be withdrawn.
            if (
                self.rules.replica_size == 1
                or status.assignment == worker.assignment.number
                or worker.state(self.state.plan) is LifecycleState.BOOTING
            ):
                self._refuse_or_fail(worker, status.error[1], End(*status.error))

    # Workers

    def _spawn_and_dismiss(self) -> None:
        """Bring the number of workers to the target and the spares. Members are never killed."""
        state = self.state
        roster = self.roster
        self._newcomers.lift_bans()
        needed = {m.id for replica in roster.survivors(state.plan) for m in replica.members}
        needed |= self._shards.lenders()
        free = [
            w for w in roster.values() if w.id not in needed and not (w.status and w.status.saving)
        ]
        for worker in free:
            if worker.id in state.leaving:
                self._context.kill(worker)
        if state.stopping:
            return
        wanted = max(state.target + self.rules.spares, self._context.target)
        missing = wanted - (len(roster) - len(state.leaving))
        if missing > 0 and self._context.now >= state.spawn_at:
            new = tuple(range(state.next_worker, state.next_worker + missing))
            state.next_worker += missing
            roster.update({number: RosterEntry(number, self._context.now) for number in new})
            self._context.commands.append(Spawn(new, state.drained_nodes.union(state.bans)))
        elif missing < 0 and state.directive == Directive.RUN:
            for worker in sorted((w for w in free if w.id in roster), key=_usefulness)[:-missing]:
                self._context.kill(worker)


def _usefulness(worker: RosterEntry) -> tuple[bool, bool, int, int]:
    """Pending workers go first, then those in no replica, then whole replicas, youngest first."""
    replica = worker.assignment.replica
    return worker.status is not None, replica is not None, -replica.id if replica else 0, -worker.id
