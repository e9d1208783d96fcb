"""The coordinator's decisions: inputs in, commands out.

After each batch of inputs it compares what is with what should be. A plan ends in two moves:
its members are told to pause or abort, and only when every survivor has left it does the next
plan go out. Their state stands still in between, so no two generations ever train at once.
"""

from dataclasses import replace

from elastic.events import Kind
from elastic.membership.blame import Judge, is_deadlocked
from elastic.membership.messages import (
    Command,
    Died,
    Drain,
    End,
    Input,
    Kill,
    Memory,
    Notice,
    Order,
    Plan,
    Recall,
    Refuse,
    Replica,
    Rules,
    Saved,
    Scale,
    Spawn,
    Stage,
    Status,
    Stop,
    Tell,
)
from elastic.membership.roster import Roster, Worker, choose, in_rank_order

GATHER_S = 2.0
"""The first plan waits this long for workers that are already starting."""
PATIENCE_S = 5.0
"""A wait for workers is explained after this long."""


class Machine:
    def __init__(self, rules: Rules, recall: Recall, now: float) -> None:
        self.rules = rules
        self.memory: Memory = replace(recall.memory)
        self.roster = Roster({n: Worker(n, now, order) for n, order in recall.orders.items()})
        for number, status in recall.statuses.items():
            self.roster[number].hear(status, now)
        self._now = now
        self._out: list[Command] = []
        self._cause = "a worker was lost"
        self._failed_at = -float("inf")
        self._excused = False
        self._waiting_since: float | None = None
        self._explained = False
        self._enough_since: float | None = None
        self._quarantine: dict[str, tuple[float, float]] = {}

    def decide(self, now: float, inputs: list[Input]) -> list[Command]:
        """Call it at least once a beat, with no inputs if there are none."""
        self._now, self._out = now, []
        for item in inputs:
            self._take(item)
        for blame in Judge(self.rules, self.roster, self.memory.plan, now).culprits():
            if blame.cut_off:
                _, last_s = self._quarantine.get(
                    blame.worker.node, (0, self.rules.silence_timeout_s)
                )
                self._quarantine[blame.worker.node] = (now + 2 * last_s, 2 * last_s)
            self._lose(blame.worker, "eviction", f"was evicted: {blame.reason}")
        self._form_replicas()
        self._raise_user_errors()
        self._steer()
        self._staff()
        for worker in self.roster.values():
            behind = worker.status and worker.status.order < worker.order.number
            if behind and worker.heard - worker.told > self.rules.beat_s:
                self._send(worker)
        return self._out

    # Inputs

    def _take(self, item: Input) -> None:
        memory = self.memory
        match item:
            case Status() if item.worker in self.roster:
                self.roster[item.worker].hear(item, self._now)
                if item.step > memory.highest_step:
                    memory.highest_step, memory.failures = item.step, 0
                if item.node in memory.drained_nodes:
                    memory.leaving |= {item.worker}
            case Died() if item.worker in self.roster:
                self._lose(self.roster[item.worker], "death", f"died: {item.reason}")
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
                memory.saved = item.generation
            case Stop():
                memory.stopping = True

    def _lose(self, worker: Worker, kind: Kind, what: str) -> None:
        self._cause = f"Worker {worker.id} {what}"
        self._excused = worker.id in self.memory.leaving
        self._out.append(Notice(kind, self._cause, worker.id, worker.node or None))
        self._kill(worker)
        # While nothing trains, each wave of workers that dies starting is a failure too.
        idle = not (worker.order.plan or self.roster.survivors(self.memory.plan))
        if idle and worker.born >= self._failed_at:
            self._count_failure()

    def _kill(self, worker: Worker) -> None:
        del self.roster[worker.id]
        self.memory.leaving -= {worker.id}
        self._out.append(Kill(worker.id))

    def _count_failure(self) -> None:
        excused, self._excused = self._excused, False
        if excused:
            return
        self.memory.failures += 1
        self._failed_at = self._now
        if self.memory.failures > self.rules.max_failures:
            message = (
                f"Giving up after {self.memory.failures} failures without getting past step "
                f"{self.memory.highest_step} (faults.max_failures is {self.rules.max_failures}). "
                "If workers are killed for lack of memory, lower train.micro_batch_size. "
                f"The last failure: {self._cause}"
            )
            self._out.append(End("ClusterError", message))

    # Replicas

    def _form_replicas(self) -> None:
        roster, memory = self.roster, self.memory
        for replica in roster.replicas().values():
            whole = roster.is_whole(replica)
            if whole and any(status.orphaned == replica.id for status in roster.statuses(replica)):
                self._cause, whole = "the workers of a replica lost touch with each other", False
                if not roster.survivors(memory.plan):
                    self._count_failure()
            if not whole:
                for worker in roster.crew(replica):
                    self._order(worker, None)
        for crew in roster.loose(self.rules.replica_size, memory.leaving):
            replica = Replica(memory.next_replica, tuple(worker.member() for worker in crew))
            memory.next_replica += 1
            for worker in crew:
                self._order(worker, replica)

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
                self._out.append(End(*status.error))

    # Plans

    def _steer(self) -> None:
        memory, plan = self.memory, self.memory.plan
        survivors = self.roster.survivors(plan)
        crew = [worker for replica in survivors for worker in self.roster.crew(replica)]
        wanted, train = self._wanted(survivors)
        if plan is None:
            self._begin(wanted, train)
            return
        left = [w.status for w in crew if w.status and w.status.left >= plan.generation]
        broken = next((status.broken for status in left if status.broken), "")
        lost = len(survivors) < len(plan.replicas)
        if memory.stage < Stage.ABORT and (lost or broken or is_deadlocked(self.rules, crew)):
            if not lost:
                self._cause = f"The workers' group broke: {broken or 'all waited for each other'}"
            self._count_failure()
            self._set_stage(Stage.ABORT, crew)
        changed = ({r.id for r in wanted}, train) != ({r.id for r in plan.replicas}, plan.train)
        if memory.stage == Stage.RUN and changed:
            self._set_stage(Stage.PAUSE, crew)
        if memory.stage > Stage.RUN and len(left) == len(crew):
            self._begin(wanted, train)
        elif not plan.train:
            self._wait(len(wanted), at_once=True)

    def _wanted(self, survivors: list[Replica]) -> tuple[list[Replica], bool]:
        """Who should be in the next plan, and whether they are enough to train."""
        memory, size = self.memory, self.rules.replica_size
        holders = self.roster.holders(memory.plan)
        members = {replica.id for replica in survivors}
        if memory.stopping:
            return holders or survivors, True
        staying = [
            replica
            for replica in self.roster.replicas().values()
            if not any(member.id in memory.leaving for member in replica.members)
            and (replica.id in members or self._may_join(replica))
        ]
        holding = {replica.id for replica in holders}
        wanted = choose(staying, memory.target // size, holding, members)
        train = len(wanted) * size >= self.rules.min_workers
        if not holders:
            return wanted if train else [], train
        if not any(replica.id in holding for replica in wanted):
            # The last copy is leaving. It stays until it has handed over, or saved.
            assert memory.plan is not None
            if wanted or memory.saved != memory.plan.generation:
                wanted.append(holders[0])
        return wanted, train

    def _may_join(self, replica: Replica) -> bool:
        recently = self._now - 3 * self.rules.beat_s
        return self.roster.is_built(replica) and all(
            w.heard >= recently and self._quarantine.get(w.node, (0, 0))[0] <= self._now
            for w in self.roster.crew(replica)
        )

    def _begin(self, wanted: list[Replica], train: bool) -> None:
        memory, last = self.memory, self.memory.plan
        holders = {r.id for r in self.roster.holders(last)} & {r.id for r in wanted}
        before = {m.id for m in last.members} if last else set()
        if wanted and not memory.began and self._more_are_coming(wanted):
            return
        memory.plan, memory.stage = None, Stage.RUN
        if wanted:
            memory.generation, memory.began = memory.generation + 1, True
            line = last.line if last and holders else memory.generation
            replicas = in_rank_order(wanted)
            memory.plan = Plan(memory.generation, replicas, frozenset(holders), line, train)
            for replica in replicas:
                for worker in self.roster.crew(replica):
                    self._order(worker, replica, memory.plan)
        self._announce(before)
        if memory.plan and train:
            self._waiting_since, self._explained = None, False
        elif memory.stopping:
            self._out.append(End())
        elif not memory.plan:
            self._wait(sum(map(self._may_join, self.roster.replicas().values())), at_once=False)

    def _more_are_coming(self, wanted: list[Replica]) -> bool:
        if self._enough_since is None:
            self._enough_since = self._now
        running = sum(worker.status is not None for worker in self.roster.values())
        expected = min(running, self.memory.target) // self.rules.replica_size
        return len(wanted) < expected and self._now - self._enough_since < GATHER_S

    def _announce(self, before: set[int]) -> None:
        plan = self.memory.plan
        after = {member.id for member in plan.members} if plan else set()
        for number in sorted(before ^ after):
            if worker := self.roster.get(number):
                kind: Kind = "join" if number in after else "leave"
                verb = "joined" if number in after else "left"
                self._out.append(Notice(kind, f"Worker {number} {verb}", number, worker.node))
        if plan:
            count = len(after)
            message = f"Generation {plan.generation} has {count} worker{'s' * (count != 1)}"
            self._out.append(Notice("regroup", message, workers=count))

    def _wait(self, replicas: int, at_once: bool) -> None:
        if self._waiting_since is None:
            self._waiting_since = self._now
        waited, rules = self._now - self._waiting_since, self.rules
        pending = sum(worker.status is None for worker in self.roster.values())
        ready = min(replicas * rules.replica_size, len(self.roster) - len(self.memory.leaving))
        state = (
            f"{ready} of the {rules.min_workers} workers of scaling.min_workers are ready, "
            f"and {pending} have no place on the cluster yet"
        )
        if waited > rules.startup_timeout_s:
            message = f"After {waited:.0f} s (faults.startup_timeout_s), {state}."
            self._out.append(End("ClusterError", message, starved=True))
        elif not self._explained and (at_once or (pending and waited > PATIENCE_S)):
            self._explained = True
            self._out.append(Notice("waiting", f"Waiting: {state}."))

    # Workers

    def _staff(self) -> None:
        memory, roster = self.memory, self.roster
        members = {m.id for replica in roster.survivors(memory.plan) for m in replica.members}
        free = [
            w for w in roster.values() if w.id not in members and not (w.status and w.status.saving)
        ]
        for worker in free:
            if worker.id in memory.leaving:
                self._kill(worker)
        if memory.stopping:
            return
        missing = memory.target + self.rules.spares - (len(roster) - len(memory.leaving))
        if missing > 0:
            new = tuple(range(memory.next_worker, memory.next_worker + missing))
            memory.next_worker += missing
            roster.update({number: Worker(number, self._now) for number in new})
            self._out.append(Spawn(new, memory.drained_nodes))
        elif missing < 0 and memory.stage == Stage.RUN:
            for worker in sorted((w for w in free if w.id in roster), key=_usefulness)[:-missing]:
                self._kill(worker)

    def _set_stage(self, stage: Stage, crew: list[Worker]) -> None:
        self.memory.stage = stage
        for worker in crew:
            self._order(worker, worker.order.replica, self.memory.plan, stage)

    def _order(
        self,
        worker: Worker,
        replica: Replica | None,
        plan: Plan | None = None,
        stage: Stage = Stage.RUN,
    ) -> None:
        worker.order = Order(worker.order.number + 1, replica, plan, stage)
        self._send(worker)

    def _send(self, worker: Worker) -> None:
        worker.told = self._now
        self._out.append(Tell(worker.id, worker.order))


def _usefulness(worker: Worker) -> tuple[bool, bool, int, int]:
    """Pending workers go first, then those in no replica, then whole replicas, youngest first."""
    replica = worker.order.replica
    return worker.status is not None, replica is not None, -replica.id if replica else 0, -worker.id
