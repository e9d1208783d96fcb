"""The simulator's workers. A state is a chain of the verdicts applied to it, and two attempts at
one step give different chains, so a fork or a step applied twice always shows."""

import itertools
from dataclasses import dataclass, field, replace

from elastic.membership.agreement import Audit, CommitState, catch_up, trusted
from elastic.membership.ledger import Outbox
from elastic.protocol import membership as m
from elastic.protocol import worker as w
from elastic.protocol.records import CheckpointId, StepRecord

STEPS, STEP_S, SAVE_EVERY = 12, 0.6, 4
ERROR = ("TaskError", "it raised")


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


@dataclass(eq=False)
class Process:
    """A worker. It may outlive its eviction, as one beyond a partition does."""

    status: m.WorkerStatus
    flaw: str | None
    """Where a newcomer will fail."""
    assignment: m.Assignment = field(default_factory=m.Assignment)
    requests: w.Requests = field(default_factory=w.Requests)
    alive: bool = True
    killed: bool = False
    frozen_until: float = 0.0
    running: m.Plan | None = None
    chain: tuple = ()
    applied: tuple | None = None
    held: tuple | None = None
    sound: bool = True
    salvaged: bool = False
    served: int = 0
    outbox: Outbox = field(default_factory=Outbox)
    notes: list = field(default_factory=list)
    notes_confirmed: int = 0
    urgent: bool = True

    def set(self, **fields):
        self.status = replace(self.status, **fields)


class Workers:
    def __init__(self, world):
        self.world, self.random, self.after = world, world.random, world.after
        self.processes, self.pending = {}, set()
        self.polls = {}
        """For each worker, the open polls: a receipt for each coordinator."""
        self.files = {}
        """The chain that each part of a checkpoint holds."""

    def spawn(self, number, avoid_nodes):
        require(number not in self.pending, "a worker was started twice")
        self.pending.add(number)
        self.after(self.random.uniform(0, 1), self.start, number, avoid_nodes)

    def start(self, number, avoid_nodes):
        if number not in self.pending:
            return
        self.pending.remove(number)
        node = next(n for i in itertools.count(number // 2) if (n := f"n{i}") not in avoid_nodes)
        status = m.WorkerStatus(number, node, port=1, phase="idle")
        process = self.processes[number] = Process(status, self.world.next_flaw())
        if process.flaw in ("boot", "crash", "storage"):
            process.set(port=None)
        if process.flaw == "boot":
            process.set(error=ERROR)
        elif process.flaw == "storage":
            process.notes.append(w.StorageUnusable("it sees no folder"))
        elif process.flaw == "crash":
            self.after(0.1, self.die, process)
        self.beat(process)

    def existing(self):
        return self.pending | {n for n, p in self.processes.items() if p.alive and not p.killed}

    def kill(self, number):
        self.pending.discard(number)
        if process := self.processes.get(number):
            process.killed = True
            process.alive &= self.random.random() < 0.5

    def die(self, process):
        process.alive = False
        self.answer(process)

    def awake(self, process):
        return process.alive and process.frozen_until <= self.world.now

    # Polls

    def poll(self, coordinator, number, receipt):
        self.polls.setdefault(number, {})[coordinator] = receipt
        if process := self.processes.get(number):
            if self.awake(process):
                process.outbox.confirm(receipt.stored)
                del process.notes[: max(0, receipt.notes - process.notes_confirmed)]
                process.notes_confirmed = max(receipt.notes, process.notes_confirmed)
            if process.urgent or process.notes or not process.alive:
                self.answer(process)

    def beat(self, process):
        if process.alive and not process.killed:
            self.answer(process)
            self.after(self.world.rules.beat_s, self.beat, process)

    def report(self, process):
        process.urgent = True
        self.answer(process)

    def answer(self, process):
        number = process.status.worker
        if (process.alive and not self.awake(process)) or not self.polls.get(number):
            return
        for coordinator, receipt in self.polls.pop(number).items():
            if not process.alive:
                message = m.Died(number, "killed")
            elif self.world.network_fails(0.05):
                message = m.Unanswered(number)
            else:
                message = self.heartbeat(process, receipt)
            self.after(self.world.delay(), coordinator.post, message)
        process.urgent = False

    def heartbeat(self, process, receipt):
        status = process.status
        if (status.assignment, status.step) != (process.assignment.number, len(process.chain)):
            process.set(assignment=process.assignment.number, step=len(process.chain))
        return w.Heartbeat(
            status=process.status,
            urgent=process.urgent,
            requests=process.requests.number,
            lineage=process.outbox.lineage,
            records=process.outbox.due(receipt.published),
            notes=process.notes[max(0, receipt.notes - process.notes_confirmed) :],
        )

    # Messages

    def deliver(self, number, message):
        if (process := self.processes.get(number)) is None or not process.alive:
            return
        if not self.awake(process):
            self.after(process.frozen_until - self.world.now + 0.01, self.deliver, number, message)
        elif isinstance(message, w.Requests):
            process.requests = max(process.requests, message, key=lambda each: each.number)
        elif message.number > process.assignment.number:
            self.obey(process, message)
        elif message.number == process.assignment.number:
            require(message == process.assignment, "two assignments had one number")

    def obey(self, process, assignment):
        process.assignment, plan = assignment, assignment.plan
        replica = assignment.replica and assignment.replica.id
        if assignment.ending:
            self.salvage(process)
        elif replica != process.status.built:
            process.running = None
            process.set(holds=None, built=replica, error=None)
            if process.flaw == "build":
                process.set(built=None, error=ERROR)
        is_new = plan and plan.generation > process.status.left and not process.running
        if is_new and not (assignment.ending or process.status.error):
            process.running = plan
            if replica not in plan.holders:
                process.set(holds=None)
        if process.running and assignment.directive == m.Directive.ABORT:
            self.leave(process, "aborted")
        self.report(process)

    def leave(self, process, broken=""):
        process.set(left=process.running.generation, broken=broken)
        process.running = None
        self.report(process)

    def fail(self, process):
        """Its Task raises. Its peers wait for it."""
        process.running = None
        process.set(error=ERROR)
        self.report(process)

    def salvage(self, process):
        process.running = None
        process.set(intact=process.sound and process.status.holds is not None)
        if process.assignment.save_as and not process.salvaged:
            require(process.status.intact, "a state that was not intact was saved")
            process.salvaged = True
            process.outbox.settle(len(process.chain))
            self.save(process, process.assignment.save_as, 1, True, True)

    def save(self, process, generation, number, ends_generation, ends_run):
        part = w.CheckpointPart(
            name=CheckpointId(generation, number, len(process.chain)),
            lineage=process.outbox.lineage,
            position=process.assignment.replica.position(process.status.worker),
            request=process.served,
            ends_generation=ends_generation,
            ends_run=ends_run,
            salvaged=process.salvaged,
        )
        chain = self.files.setdefault(part.name, process.chain)
        require(chain == process.chain, "one checkpoint got two states")
        process.notes.append(part)
        self.report(process)

    # A generation. Each exchange needs all its members, and may end for only some.

    def by_replica(self, plan):
        return [[self.processes[each.id] for each in replica.members] for replica in plan.replicas]

    def when_all_there(self, plan, retry, *arguments):
        everyone = [process for workers in self.by_replica(plan) for process in workers]
        if any(not p.alive or p.status.left >= plan.generation or p.status.error for p in everyone):
            return None
        if all(self.awake(p) and p.running == plan for p in everyone):
            return everyone
        if not any(p.assignment.ending for p in everyone) and not all(p.killed for p in everyone):
            self.after(0.3, retry, plan, *arguments)
        return None

    def reached(self, plan):
        """The replicas for which an exchange ends. The others leave the generation."""
        replicas = self.by_replica(plan)
        if self.world.network_fails(0.06):
            self.world.seen["torn exchange"] += 1
            missed = self.random.sample(replicas, self.random.randint(1, len(replicas)))
            for process in itertools.chain(*missed):
                self.leave(process, "connection reset")
        return [workers for workers in replicas if workers[0].running]

    def strikes(self, everyone, flaws):
        """Whether a joiner fails here. Without a veteran beside it, it would be no joiner."""
        state = self.world.record.snapshot.state
        veterans = [p for p in everyone if p.assignment.replica.id in state.veterans]
        flawed = [p for p in everyone if p.flaw in flaws and not p.status.proven]
        if not flawed or len(veterans) < self.world.size:
            return False
        self.world.seen["joiner failed"] += 1
        (self.die if flawed[0].flaw.endswith("death") else self.fail)(flawed[0])
        return True

    def form(self, plan):
        if not (everyone := self.when_all_there(plan, self.form)):
            return
        replicas = self.by_replica(plan)
        for process in replicas[0] if not plan.holders else ():
            chain = self.world.folder.checkpoints[plan.checkpoint]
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
                self.world.seen["verdict passed on"] += 1
                for process in workers:
                    self.apply(process, commit_states[witness].applied)
        if len(present) < len(replicas) or self.strikes(everyone, ("transfer", "transfer death")):
            return
        audits = [
            Audit(len(p.chain), str(hash(p.chain)), "") if p.status.holds is not None else None
            for p in firsts
        ]
        require(len(set(filter(None, audits))) == 1, "the holders of the state disagree")
        donor = firsts[trusted(audits)[0]]
        for process in itertools.chain(*(present := self.reached(plan))):
            if process.status.holds is None:
                outbox = replace(donor.outbox, records=list(donor.outbox.records))
                self.adopt(process, plan, donor.chain, outbox)
        if len(present) == len(replicas):
            self.after(0.01, self.boundary, plan, 1)

    def adopt(self, process, plan, chain, outbox):
        process.chain, process.outbox, process.applied, process.held = chain, outbox, None, None
        process.set(holds=plan.generation, proven=False)
        self.report(process)

    def boundary(self, plan, number):
        if not (everyone := self.when_all_there(plan, self.boundary, number)):
            return
        step = len(everyone[0].chain)
        ends_run = step == STEPS or any(process.requests.stop for process in everyone)
        parks = ends_run or not plan.train
        ends = parks or any(process.assignment.directive > m.Directive.RUN for process in everyone)
        asked = max(process.requests.save for process in everyone)
        saves = parks or (step and step % SAVE_EVERY == 0) or asked > everyone[0].served
        everyone[0].served = max(asked, everyone[0].served)
        if ends or saves:
            present = list(itertools.chain(*self.reached(plan)))
            for process in present:
                process.outbox.settle(step)
            for saver in self.by_replica(plan)[0] if saves and everyone[0].running else ():
                self.save(saver, plan.generation, number, parks, ends_run)
            for process in present if ends else ():
                self.leave(process)
        if not ends:
            self.after(STEP_S, self.step, plan, number + 1)

    def step(self, plan, number):
        everyone = self.when_all_there(plan, self.step, number)
        if not everyone or self.strikes(everyone, ("step", "step death")):
            return
        attempt = (plan.generation, len(everyone[0].chain) + 1)
        for process in everyone:
            process.held = attempt
        for process in itertools.chain(*self.reached(plan)):
            self.apply(process, attempt)
        self.answer(everyone[0])
        self.after(0, self.boundary, plan, number)

    def apply(self, process, attempt):
        require(attempt[1] == len(process.chain) + 1, "a step was applied twice, or left out")
        process.chain += (attempt,)
        process.applied, process.held = attempt, None
        process.outbox.settle(attempt[1] - 1)
        row = {"step": attempt[1], "chain": process.chain, "time": self.world.now, "loss": 0.0}
        process.outbox.records.append(StepRecord(attempt[1], attempt[0], row))
        if not process.status.proven:
            process.set(proven=True)
            self.report(process)
