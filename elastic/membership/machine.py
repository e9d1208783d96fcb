"""The coordinator's decisions: inputs in, commands out.

After each batch of inputs it compares what is with what should be, so it needs no timers and no
record of how things came to be as they are.
"""

from elastic.events import Kind
from elastic.membership.blame import Judge
from elastic.membership.books import Books
from elastic.membership.messages import (
    Command,
    Died,
    Drain,
    End,
    Input,
    Notice,
    Recall,
    Refuse,
    Replica,
    Resave,
    Rules,
    Saved,
    Scale,
    Spawn,
    Stage,
    Status,
    Stop,
    Unanswered,
)
from elastic.membership.plans import Planner
from elastic.membership.roster import Worker


class Machine:
    def __init__(self, rules: Rules, recall: Recall, now: float) -> None:
        self._books = books = Books(rules, recall, now)
        self.rules, self.memory, self.roster = rules, books.memory, books.roster
        self._planner = Planner(books)

    def decide(self, now: float, inputs: list[Input]) -> list[Command]:
        """Call it at least once a beat, with no inputs if there are none."""
        self._books.now, self._books.out = now, []
        for item in inputs:
            self._take(item)
        for blame in Judge(self.rules, self.roster, self.memory.plan, now).culprits():
            if blame.cut_off:
                _, last_s = self._books.quarantine.get(
                    blame.worker.node, (0, self.rules.silence_timeout_s)
                )
                self._books.quarantine[blame.worker.node] = (now + 2 * last_s, 2 * last_s)
            self._lose(blame.worker, "eviction", f"was evicted: {blame.reason}")
        self._form_replicas()
        self._raise_user_errors()
        self._planner.steer()
        self._staff()
        for worker in self.roster.values():
            behind = worker.status and worker.status.order < worker.order.number
            if behind and worker.heard - worker.told > self.rules.beat_s:
                self._books.send(worker)
        return self._books.out

    # Inputs

    def _take(self, item: Input) -> None:
        memory = self.memory
        match item:
            case Status() if item.worker in self.roster:
                self.roster[item.worker].hear(item, self._books.now)
                if item.step > memory.highest_step:
                    memory.highest_step, memory.failures = item.step, 0
                if item.node in memory.drained_nodes:
                    memory.leaving |= {item.worker}
            case Died() if item.worker in self.roster:
                self._lose(self.roster[item.worker], "death", f"died: {item.reason}")
            case Unanswered() if item.worker in self.roster:
                self.roster[item.worker].unanswered = True
            case Refuse() if item.worker in self.roster:
                self._lose(self.roster[item.worker], "eviction", f"was refused: {item.reason}")
            case Drain():
                memory.drained_nodes |= item.nodes
                memory.leaving |= {
                    w.id
                    for w in self.roster.values()
                    if w.id in item.workers or w.node in item.nodes
                }
            case Scale():
                memory.target = item.workers
            case Saved():
                memory.saved = max(memory.saved, item.generation)
            case Resave():
                memory.resave = max(memory.resave, item.generation)
            case Stop():
                memory.stopping = True

    def _lose(self, worker: Worker, kind: Kind, what: str) -> None:
        self._books.cause = f"Worker {worker.id} {what}"
        self._books.excused = worker.id in self.memory.leaving
        self._books.out.append(Notice(kind, self._books.cause, worker.id, worker.node or None))
        self._books.kill(worker)
        # While nothing trains, each wave of workers that dies starting is a failure too.
        idle = not (worker.order.plan or self.roster.survivors(self.memory.plan))
        if idle and worker.born >= self._books.failed_at:
            self._books.count_failure()

    # Replicas

    def _form_replicas(self) -> None:
        roster, memory = self.roster, self.memory
        for replica in roster.replicas().values():
            whole = roster.is_whole(replica)
            statuses = roster.statuses(replica) if whole else ()
            if causes := [s.orphaned_by for s in statuses if s.orphaned == replica.id]:
                said = " / ".join(dict.fromkeys(causes))
                self._books.cause = f"The workers of a replica lost touch with each other: {said}"
                whole = False
                if not roster.survivors(memory.plan):
                    self._books.count_failure()
            if not whole:
                for worker in roster.crew(replica):
                    self._books.order(worker, None)
        for crew in roster.loose(self.rules.replica_size, memory.leaving):
            replica = Replica(memory.next_replica, tuple(worker.member() for worker in crew))
            memory.next_replica += 1
            for worker in crew:
                self._books.order(worker, replica)

    def _raise_user_errors(self) -> None:
        for worker in self.roster.values():
            status, replica = worker.status, worker.order.replica
            if status is None or status.error is None or worker.error_since is None:
                continue
            if replica and len(replica.members) > 1:
                # A sibling's death can surface as any exception: see first that all still answer.
                after = worker.error_since + self.rules.beat_s / 2
                if any(w.heard <= after for w in self.roster.crew(replica) if w is not worker):
                    continue
            # An error under a replica that has since ended is void, and will be withdrawn.
            if (
                self.rules.replica_size == 1
                or status.order == worker.order.number
                or not status.port
            ):
                self._books.out.append(End(*status.error))

    # Workers

    def _staff(self) -> None:
        memory, roster = self.memory, self.roster
        members = {m.id for replica in roster.survivors(memory.plan) for m in replica.members}
        free = [
            w for w in roster.values() if w.id not in members and not (w.status and w.status.saving)
        ]
        for worker in free:
            if worker.id in memory.leaving:
                self._books.kill(worker)
        if memory.stopping:
            return
        missing = memory.target + self.rules.spares - (len(roster) - len(memory.leaving))
        if missing > 0:
            new = tuple(range(memory.next_worker, memory.next_worker + missing))
            memory.next_worker += missing
            roster.update({number: Worker(number, self._books.now) for number in new})
            self._books.out.append(Spawn(new, memory.drained_nodes))
        elif missing < 0 and memory.stage == Stage.RUN:
            for worker in sorted((w for w in free if w.id in roster), key=_usefulness)[:-missing]:
                self._books.kill(worker)


def _usefulness(worker: Worker) -> tuple[bool, bool, int, int]:
    """Pending workers go first, then those in no replica, then whole replicas, youngest first."""
    replica = worker.order.replica
    return worker.status is not None, replica is not None, -replica.id if replica else 0, -worker.id
