"""The coordinator's decisions: inputs in, commands out.

After each batch of inputs it compares what is with what should be, so it needs no timers and no
record of how things came to be as they are.
"""

from elastic.events import Kind
from elastic.membership.context import DecisionContext
from elastic.membership.failure_detector import FailureDetector
from elastic.membership.planner import Planner
from elastic.membership.roster import RosterEntry
from elastic.protocol.membership import (
    Command,
    CoordinatorSnapshot,
    Died,
    Directive,
    Drain,
    End,
    Input,
    Notice,
    Refuse,
    Replica,
    Resave,
    Rules,
    Saved,
    Scale,
    Spawn,
    Stop,
    Unanswered,
    WorkerStatus,
)


class Coordinator:
    def __init__(self, rules: Rules, snapshot: CoordinatorSnapshot, now: float) -> None:
        self._context = context = DecisionContext(rules, snapshot, now)
        self.rules, self.state, self.roster = rules, context.state, context.roster
        self._planner = Planner(context)

    def decide(self, now: float, inputs: list[Input]) -> list[Command]:
        """Call it at least once a beat, with no inputs if there are none."""
        self._context.now, self._context.out = now, []
        for item in inputs:
            self._take(item)
        for blame in FailureDetector(self.rules, self.roster, self.state.plan, now).culprits():
            if blame.cut_off:
                _, last_s = self._context.quarantine.get(
                    blame.worker.node, (0, self.rules.silence_timeout_s)
                )
                self._context.quarantine[blame.worker.node] = (now + 2 * last_s, 2 * last_s)
            self._lose(blame.worker, "eviction", f"was evicted: {blame.reason}")
        self._form_replicas()
        self._raise_user_errors()
        self._planner.steer()
        self._staff()
        for worker in self.roster.values():
            behind = worker.status and worker.status.assignment < worker.assignment.number
            if behind and worker.heard - worker.told > self.rules.beat_s:
                self._context.send(worker)
        return self._context.out

    # Inputs

    def _take(self, item: Input) -> None:
        state = self.state
        match item:
            case WorkerStatus() if item.worker in self.roster:
                self.roster[item.worker].hear(item, self._context.now)
                if item.step > state.highest_step:
                    state.highest_step, state.failures = item.step, 0
                if item.node in state.drained_nodes:
                    state.leaving |= {item.worker}
            case Died() if item.worker in self.roster:
                self._lose(self.roster[item.worker], "death", f"died: {item.reason}")
            case Unanswered() if item.worker in self.roster:
                self.roster[item.worker].unanswered = True
            case Refuse() if item.worker in self.roster:
                self._lose(self.roster[item.worker], "eviction", f"was refused: {item.reason}")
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
                state.saved = max(state.saved, item.generation)
            case Resave():
                state.resave = max(state.resave, item.generation)
            case Stop():
                state.stopping = True

    def _lose(self, worker: RosterEntry, kind: Kind, what: str) -> None:
        self._context.cause = f"Worker {worker.id} {what}"
        self._context.excused = worker.id in self.state.leaving
        self._context.out.append(Notice(kind, self._context.cause, worker.id, worker.node or None))
        self._context.kill(worker)
        # While nothing trains, each wave of workers that dies starting is a failure too.
        idle = not (worker.assignment.plan or self.roster.survivors(self.state.plan))
        if idle and worker.born >= self._context.failed_at:
            self._context.count_failure()

    # Replicas

    def _form_replicas(self) -> None:
        roster, state = self.roster, self.state
        for replica in roster.replicas().values():
            whole = roster.is_whole(replica)
            statuses = roster.statuses(replica) if whole else ()
            if causes := [s.orphaned_by for s in statuses if s.orphaned == replica.id]:
                said = " / ".join(dict.fromkeys(causes))
                self._context.cause = f"The workers of a replica lost touch with each other: {said}"
                whole = False
                if not roster.survivors(state.plan):
                    self._context.count_failure()
            if not whole:
                for worker in roster.workers_of(replica):
                    self._context.assignment(worker, None)
        for workers in roster.loose(self.rules.replica_size, state.leaving):
            replica = Replica(state.next_replica, tuple(worker.member() for worker in workers))
            state.next_replica += 1
            for worker in workers:
                self._context.assignment(worker, replica)

    def _raise_user_errors(self) -> None:
        for worker in self.roster.values():
            status, replica = worker.status, worker.assignment.replica
            if status is None or status.error is None or worker.error_since is None:
                continue
            if replica and len(replica.members) > 1:
                # A sibling's death can surface as any exception: see first that all still answer.
                after = worker.error_since + self.rules.beat_s / 2
                if any(
                    w.heard <= after for w in self.roster.workers_of(replica) if w is not worker
                ):
                    continue
            # An error under a replica that has since ended is void, and will be withdrawn.
            if (
                self.rules.replica_size == 1
                or status.assignment == worker.assignment.number
                or not status.port
            ):
                self._context.out.append(End(*status.error))

    # Workers

    def _staff(self) -> None:
        state, roster = self.state, self.roster
        members = {m.id for replica in roster.survivors(state.plan) for m in replica.members}
        free = [
            w for w in roster.values() if w.id not in members and not (w.status and w.status.saving)
        ]
        for worker in free:
            if worker.id in state.leaving:
                self._context.kill(worker)
        if state.stopping:
            return
        missing = state.target + self.rules.spares - (len(roster) - len(state.leaving))
        if missing > 0:
            new = tuple(range(state.next_worker, state.next_worker + missing))
            state.next_worker += missing
            roster.update({number: RosterEntry(number, self._context.now) for number in new})
            self._context.out.append(Spawn(new, state.drained_nodes))
        elif missing < 0 and state.directive == Directive.RUN:
            for worker in sorted((w for w in free if w.id in roster), key=_usefulness)[:-missing]:
                self._context.kill(worker)


def _usefulness(worker: RosterEntry) -> tuple[bool, bool, int, int]:
    """Pending workers go first, then those in no replica, then whole replicas, youngest first."""
    replica = worker.assignment.replica
    return worker.status is not None, replica is not None, -replica.id if replica else 0, -worker.id
