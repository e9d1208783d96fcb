"""From one plan to the next.

A plan ends in two moves: its members are told to pause or abort, and only when every survivor has
left it does the next plan go out. Their state stands still in between, so no two generations
ever train at once.
"""

from elastic.events import Kind
from elastic.membership.blame import is_deadlocked
from elastic.membership.books import Books
from elastic.membership.messages import (
    End,
    Notice,
    Plan,
    Replica,
    Stage,
)
from elastic.membership.roster import Worker, choose, in_rank_order

GATHER_S = 2.0
"""The first plan waits this long for workers that are already starting."""
PATIENCE_S = 5.0
"""A wait for workers is explained after this long."""


class Planner:
    def __init__(self, books: Books) -> None:
        self._books, self.rules = books, books.rules
        self.memory, self.roster = books.memory, books.roster
        self._waiting_since: float | None = None
        self._explained = False
        self._enough_since: float | None = None

    def steer(self) -> None:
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
                self._books.cause = f"The group broke: {broken or 'all waited for each other'}"
            self._books.count_failure()
            self._set_stage(Stage.ABORT, crew)
        changed = ({r.id for r in wanted}, train) != ({r.id for r in plan.replicas}, plan.train)
        # Members that do not train save once a plan, so another try takes another plan.
        if memory.stage == Stage.RUN and (changed or memory.resave == plan.generation):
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
        recently = self._books.now - 3 * self.rules.beat_s
        return self.roster.is_built(replica) and all(
            w.heard >= recently and self._books.quarantine.get(w.node, (0, 0))[0] <= self._books.now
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
                    self._books.order(worker, replica, memory.plan)
        self._announce(before)
        if memory.plan and train:
            self._waiting_since, self._explained = None, False
        elif memory.stopping:
            self._books.out.append(End())
        elif not memory.plan:
            self._wait(sum(map(self._may_join, self.roster.replicas().values())), at_once=False)

    def _more_are_coming(self, wanted: list[Replica]) -> bool:
        if self._enough_since is None:
            self._enough_since = self._books.now
        running = sum(worker.status is not None for worker in self.roster.values())
        expected = min(running, self.memory.target) // self.rules.replica_size
        return len(wanted) < expected and self._books.now - self._enough_since < GATHER_S

    def _announce(self, before: set[int]) -> None:
        plan = self.memory.plan
        after = {member.id for member in plan.members} if plan else set()
        for number in sorted(before ^ after):
            if worker := self.roster.get(number):
                kind: Kind = "join" if number in after else "leave"
                verb = "joined" if number in after else "left"
                self._books.out.append(Notice(kind, f"Worker {number} {verb}", number, worker.node))
        if plan:
            count = len(after)
            message = f"Generation {plan.generation} has {count} worker{'s' * (count != 1)}"
            self._books.out.append(Notice("regroup", message, workers=count))

    def _wait(self, replicas: int, at_once: bool) -> None:
        if self._waiting_since is None:
            self._waiting_since = self._books.now
        waited, rules = self._books.now - self._waiting_since, self.rules
        pending = sum(worker.status is None for worker in self.roster.values())
        ready = min(replicas * rules.replica_size, len(self.roster) - len(self.memory.leaving))
        state = (
            f"{ready} of the {rules.min_workers} workers of scaling.min_workers are ready, "
            f"and {pending} are yet to be started by Ray"
        )
        if drained := sorted(node[:12] for node in self.memory.drained_nodes):
            names = ", ".join(drained[:5]) + ", ..." * (len(drained) > 5)
            state += f". Drained nodes take no workers: {names}"
        if waited > rules.startup_timeout_s:
            message = f"After {waited:.0f} s (faults.startup_timeout_s), {state}."
            self._books.out.append(End("ClusterError", message, starved=True))
        elif not self._explained and (at_once or (pending and waited > PATIENCE_S)):
            self._explained = True
            self._books.out.append(Notice("waiting", f"Waiting: {state}."))

    def _set_stage(self, stage: Stage, crew: list[Worker]) -> None:
        self.memory.stage = stage
        for worker in crew:
            self._books.order(worker, worker.order.replica, self.memory.plan, stage)
