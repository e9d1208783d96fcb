"""A seeded world around the real Coordinator, its snapshot, Ledger, Outbox and agreement rules.

Only the workers' arithmetic is modelled. A state is a chain of the verdicts applied to it, and
two attempts at one step give different chains, so a fork or a step applied twice always shows.

    python -m tests.membership.simulator --histories 100000
    python -m tests.membership.simulator --histories 3 --workers 1024
"""

import argparse
import copy
import heapq
import itertools
import random
from collections import Counter
from dataclasses import dataclass, field, replace

from elastic.membership.agreement import Audit, CommitState, catch_up, trusted
from elastic.membership.coordinator import Coordinator
from elastic.membership.ledger import Ledger, Outbox
from elastic.protocol import membership as m
from elastic.protocol.records import StepRecord

STEPS, STEP_S, SAVE_EVERY = 12, 0.6, 4
FAULTS_END_S, DEADLINE_S = 12.0, 400.0


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


@dataclass(eq=False)
class Process:
    """A worker. It may outlive its eviction, as one beyond a partition does."""

    status: m.WorkerStatus
    assignment: m.Assignment = field(default_factory=m.Assignment)
    alive: bool = True
    frozen_until: float = 0.0
    running: m.Plan | None = None
    chain: tuple = ()
    applied: tuple | None = None
    held: tuple | None = None
    outbox: Outbox = field(default_factory=Outbox)
    arrives: float = 0.0
    """When its last heartbeat arrives: one worker's heartbeats keep their order."""

    def set(self, **fields):
        self.status = replace(self.status, **fields)


class World:
    def __init__(self, seed, workers=None):
        self.random = rng = random.Random(seed)
        self.size = rng.choice([1, 1, 2])
        self.most = workers or self.size * rng.randint(1, 4)
        least = self.size * rng.choice([1, 1, min(2, self.most // self.size)])
        self.rules = m.Rules(self.size, least, rng.choice([0, 0, 1]), 5, 12, 300, 1000)
        self.now, self.queue, self.numbers = 0.0, [], itertools.count()
        self.processes, self.inputs = {}, []
        self.snapshot = m.CoordinatorSnapshot(m.CoordinatorState(self.most))
        self.coordinator = Coordinator(self.rules, copy.deepcopy(self.snapshot), 0)
        self.ledger, self.history, self.checkpoint, self.restored = Ledger(), [], (), {}
        self.plans, self.done, self.deciding, self.seen = {}, False, False, Counter()

    def after(self, seconds, action, *arguments):
        heapq.heappush(self.queue, (self.now + seconds, next(self.numbers), action, arguments))

    def unlucky(self, chance):
        return self.now < FAULTS_END_S and self.random.random() < chance

    def delay(self):
        return self.random.uniform(0, 3 if self.unlucky(20 / (200 + self.most)) else 0.02)

    def run(self):
        self.after(0, self.tick)
        for _ in range(self.random.randint(1, 8)):
            self.after(self.random.uniform(0, FAULTS_END_S), self.fault)
        while not self.done:
            self.now, _, action, arguments = heapq.heappop(self.queue)
            require(self.now < DEADLINE_S, "the run did not end after the faults had")
            action(*arguments)
        require(len(self.history) == STEPS, "the history is short")
        require(tuple(self.history) == self.checkpoint, "the history is not the final state's")
        return self.seen

    def fault(self):
        rng = self.random
        living = [
            p for n, p in self.processes.items() if p.alive and n in self.snapshot.assignments
        ]
        kind = rng.choice(["kill", "kill", "freeze", "freeze", "scale", "drain", "break"])
        victims = rng.sample(living, min(len(living), rng.choice([1, 1, 1, 2, self.most // 2 + 1])))
        if kind == "scale":
            self.submit(m.Scale(rng.randrange(self.rules.min_workers, self.most + 1, self.size)))
        for victim in victims:
            if kind == "kill":
                victim.alive = False
                self.after(self.delay(), self.submit, m.Died(victim.status.worker, "killed"))
            elif kind == "freeze":
                victim.frozen_until = self.now + rng.choice([1, 6, 14, 18])
            elif kind == "drain":
                self.submit(m.Drain(nodes=frozenset([victim.status.node])))
            elif kind == "break" and victim.running:
                self.leave(victim, "connection reset")

    # The driver

    def tick(self):
        self.submit(None)
        self.after(self.rules.beat_s, self.tick)

    def submit(self, item):
        self.inputs += [item] if item else []
        if not self.deciding:
            self.deciding = True
            self.after(0.01, self.decide)

    def decide(self):
        self.deciding = False
        commands = self.coordinator.decide(self.now, self.inputs)
        if self.unlucky(0.03):  # the coordinator dies with its answer
            self.seen["coordinator"] += 1
            snapshot = replace(self.snapshot, state=replace(self.snapshot.state))
            self.coordinator, self.deciding = Coordinator(self.rules, snapshot, self.now), True
            self.after(self.random.uniform(0, 2), self.decide)
            return
        self.snapshot.note(self.inputs, commands, replace(self.coordinator.state))
        self.inputs = []
        for command in commands:
            self.carry_out(command)

    def carry_out(self, command):
        match command:
            case m.Spawn():
                for number in command.workers:
                    self.after(self.random.uniform(0, 1), self.start, number)
            case m.Kill() if command.worker in self.processes:
                self.processes[command.worker].alive &= self.random.random() < 0.5
            case m.Tell():
                if (plan := command.assignment.plan) and plan is not self.plans.get(
                    plan.generation
                ):
                    self.new_plan(plan)
                if not self.unlucky(0.05):
                    self.after(self.delay(), self.deliver, command.worker, command.assignment)
            case m.Notice():
                self.seen[command.kind] += 1
            case m.End():
                raise Violation(f"the run failed: {command.message}")

    def new_plan(self, plan):
        require(plan.generation > max(self.plans, default=0), "a generation was reused")
        self.plans[plan.generation] = plan
        if not plan.holders:
            for replica in self.whole_replicas():
                lost = len(self.history) > len(self.checkpoint) and all(
                    p.status.holds is not None
                    and p.chain[: len(self.history)] == tuple(self.history)
                    for p in replica
                )
                require(not lost, "published steps were lost while a whole replica had them")
            self.seen["rollback"] += self.ledger.mark.lineage > 0
            self.restored[plan.lineage] = self.checkpoint
            self.ledger.restart(plan.lineage, len(self.checkpoint))
            del self.history[len(self.checkpoint) :]
        self.after(self.random.uniform(0, 0.1), self.form, plan)

    def whole_replicas(self):
        """Those of the last plan before this one, as far as the coordinator has let them live."""
        assignments = self.snapshot.assignments
        earlier = self.plans.get(max(self.plans) - 1)
        for replica in earlier.replicas if earlier else ():
            if all(
                w.id in assignments and assignments[w.id].replica == replica
                for w in replica.members
            ):
                yield [self.processes[w.id] for w in replica.members]

    def receive(self, status, lineage, records):
        if status.worker not in self.snapshot.assignments and self.random.random() < 0.5:
            return  # the real driver drops them all; the ledger must hold without that
        for record in self.ledger.accept(lineage, records):
            self.history.append(record.row["chain"][-1])
            require(
                tuple(self.history) == record.row["chain"], "two lineages of steps were published"
            )
        self.submit(status)

    def commit(self, process, plan, chain, ends, status):
        self.receive(*status)
        if (
            plan.lineage == self.ledger.mark.lineage
            and process.status.worker in self.snapshot.assignments
        ):
            require(tuple(self.history[: len(chain)]) == chain, "a checkpoint is off the history")
            if ends and len(chain) < STEPS and self.unlucky(0.2):  # storage fails
                self.submit(m.Resave(plan.generation))
                return
            self.checkpoint = max(self.checkpoint, chain, key=len)
            self.done = len(chain) == STEPS
            if ends:
                self.submit(m.Saved(plan.generation))

    # The workers

    def start(self, number):
        if number in self.snapshot.assignments:
            drained = self.snapshot.state.drained_nodes
            node = next(n for i in itertools.count(number // 2) if (n := f"n{i}") not in drained)
            self.processes[number] = Process(m.WorkerStatus(number, node, port=1, phase="idle"))
            self.beat(self.processes[number])

    def awake(self, process):
        return process.alive and process.frozen_until <= self.now

    def beat(self, process):
        if process.alive and (process.status.worker in self.snapshot.assignments or self.now < 40):
            self.send_heartbeat(process)
            self.after(self.rules.beat_s, self.beat, process)

    def envelope(self, process):
        process.outbox.confirm(self.ledger.mark)
        process.arrives = max(process.arrives, self.now + self.delay())
        status = replace(
            process.status, assignment=process.assignment.number, step=len(process.chain)
        )
        return process.arrives - self.now, (status, process.outbox.lineage, process.outbox.due())

    def send_heartbeat(self, process):
        if self.awake(process) and not self.unlucky(0.05):
            seconds, contents = self.envelope(process)
            self.after(seconds, self.receive, *contents)

    def deliver(self, number, assignment):
        process = self.processes[number]
        if process.alive and not self.awake(process):
            self.after(process.frozen_until - self.now + 0.01, self.deliver, number, assignment)
        elif process.alive and assignment.number > process.assignment.number:
            self.obey(process, assignment)

    def obey(self, process, assignment):
        process.assignment, replica, plan = (
            assignment,
            assignment.replica and assignment.replica.id,
            assignment.plan,
        )
        if replica != process.status.built:
            process.running = None
            process.set(holds=None, built=replica)
        if plan and plan.generation > process.status.left and not process.running:
            process.running = plan
            if replica not in plan.holders:
                process.set(holds=None)
        if process.running and assignment.directive == m.Directive.ABORT:
            self.leave(process, "aborted")
        self.send_heartbeat(process)

    def leave(self, process, broken=""):
        process.set(left=process.running.generation, broken=broken)
        process.running = None
        self.send_heartbeat(process)

    # A generation. Each exchange needs all its members, and may end for only some.

    def processes_by_replica(self, plan):
        return [[self.processes[w.id] for w in replica.members] for replica in plan.replicas]

    def when_all_there(self, plan, retry):
        everyone = [process for workers in self.processes_by_replica(plan) for process in workers]
        if any(not p.alive or p.status.left >= plan.generation for p in everyone):
            return None
        if all(self.awake(p) and p.running is plan for p in everyone):
            return everyone
        if self.now < 40 or self.snapshot.state.plan is plan:
            self.after(0.3, retry, plan)
        return None

    def reached(self, plan):
        """The replicas for which an exchange ends. The others leave the generation."""
        replicas = self.processes_by_replica(plan)
        if self.unlucky(0.06):
            self.seen["torn exchange"] += 1
            missed = self.random.sample(replicas, self.random.randint(1, len(replicas)))
            for process in itertools.chain(*missed):
                self.leave(process, "connection reset")
        return [workers for workers in replicas if workers[0].running]

    def form(self, plan):
        if not self.when_all_there(plan, self.form):
            return
        replicas = self.processes_by_replica(plan)
        for process in replicas[0] if not plan.holders else ():
            chain = self.restored[plan.lineage]
            self.adopt(process, plan, chain, Outbox(plan.lineage, len(chain)))
        firsts = [workers[0] for workers in replicas]
        commit_states = [
            CommitState(len(p.chain), p.applied, p.held)
            if p.status.holds is not None
            else CommitState(None, None, None)
            for p in firsts
        ]
        for workers in (present := self.reached(plan)):
            if (witness := catch_up(commit_states, firsts.index(workers[0]))) is not None:
                self.seen["verdict passed on"] += 1
                for process in workers:
                    self.apply(process, commit_states[witness].applied)
        if len(present) < len(replicas):
            return
        audits = [
            Audit(len(p.chain), str(hash(p.chain)), "") if p.status.holds is not None else None
            for p in firsts
        ]
        require(len(set(filter(None, audits))) == 1, "the holders of the state disagree")
        donor = firsts[trusted(audits)[0]]
        for process in itertools.chain(*(present := self.reached(plan))):
            if process.status.holds is None:
                self.adopt(
                    process,
                    plan,
                    donor.chain,
                    replace(donor.outbox, records=list(donor.outbox.records)),
                )
        if len(present) == len(replicas):
            self.after(0.01, self.boundary, plan)

    def adopt(self, process, plan, chain, outbox):
        process.chain, process.outbox, process.applied, process.held = chain, outbox, None, None
        process.set(holds=plan.generation)
        self.send_heartbeat(process)

    def boundary(self, plan):
        if not (everyone := self.when_all_there(plan, self.boundary)):
            return
        step = len(everyone[0].chain)
        parks = step == STEPS or not plan.train
        ends = parks or any(process.assignment.directive > m.Directive.RUN for process in everyone)
        saves = parks or step % SAVE_EVERY == 0
        if ends or saves:
            present = list(itertools.chain(*self.reached(plan)))
            for process in present:
                process.outbox.settle(step)
            if saves and (saver := everyone[0]).running:
                seconds, contents = self.envelope(saver)
                self.after(seconds, self.commit, saver, plan, saver.chain, parks, contents)
            for process in present if ends else ():
                self.leave(process)
        if not ends:
            self.after(STEP_S, self.step, plan)

    def step(self, plan):
        if not (everyone := self.when_all_there(plan, self.step)):
            return
        attempt = (plan.generation, len(everyone[0].chain) + 1)
        for process in everyone:
            process.held = attempt
        for process in itertools.chain(*self.reached(plan)):
            self.apply(process, attempt)
        self.send_heartbeat(everyone[0])
        self.after(0, self.boundary, plan)

    def apply(self, process, attempt):
        require(attempt[1] == len(process.chain) + 1, "a step was applied twice, or left out")
        process.chain += (attempt,)
        process.applied, process.held = attempt, None
        process.outbox.settle(attempt[1] - 1)
        process.outbox.records.append(StepRecord(attempt[1], attempt[0], {"chain": process.chain}))


def simulate(seeds, workers=None):
    """How often each kind of event came up."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed, workers).run()
        except AssertionError as error:
            raise Violation(f"seed {seed}: {error}") from error
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--histories", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.histories)
    print(f"{len(seeds)} clean histories:", dict(simulate(seeds, options.workers)))
