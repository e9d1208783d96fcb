"""The simulator's workers, each by itself: its start, its polls, and its replicas."""

import itertools
from collections import Counter

from elastic.protocol import membership as m
from elastic.protocol import worker as w
from elastic.protocol.pings import Ping
from elastic.protocol.records import CheckpointId
from tests.membership.simulated_process import ERROR, Process, require


class Workers:
    def __init__(self, world):
        self.world, self.random, self.after = world, world.random, world.after
        self.processes, self.pending = {}, set()
        self.polls = {}
        """For each worker, the open polls: a receipt for each coordinator."""
        self.files = {}
        """The chain that each part of a checkpoint holds."""
        self.nodes, self.dead_nodes = world.setting.nodes, set()

    def spawn(self, number, avoid_nodes):
        require(number not in self.pending, "a worker was started twice")
        self.pending.add(number)
        self.after(self.random.uniform(0, 1), self.start, number, avoid_nodes)

    def free_node(self, avoid_nodes):
        taken = Counter(process.status.node for process in self.living())
        nodes = (f"n{i}" for i in (range(self.nodes) if self.nodes else itertools.count()))
        unusable = avoid_nodes | self.dead_nodes | self.world.silence.nodes()
        usable = (node for node in nodes if node not in unusable)
        return next((node for node in usable if taken[node] < self.world.setting.per_node), None)

    def start(self, number, avoid_nodes):
        if number not in self.pending:
            return
        if (node := self.free_node(avoid_nodes)) is None:
            self.after(2, self.start, number, avoid_nodes)
            return
        self.pending.remove(number)
        status = m.WorkerStatus(number, node, address=node, port=number + 1, phase="idle")
        process = self.processes[number] = Process(status, self.world.faults.next_flaw())
        if process.flaw in ("boot", "crash", "storage"):
            process.set(port=None)
        if process.flaw == "boot":
            process.set(error=ERROR)
        elif process.flaw == "storage":
            process.notes.append(w.StorageUnusable("it sees no folder"))
        elif process.flaw == "crash":
            self.after(0.1, self.die, process)
        self.beat(process)

    def living(self):
        return [p for p in self.processes.values() if p.alive and not p.killed]

    def existing(self):
        return self.pending | {process.id for process in self.living()}

    def kill(self, number):
        self.pending.discard(number)
        if process := self.processes.get(number):
            process.killed = True
            process.alive &= self.random.random() < 0.5

    def die(self, process):
        process.alive = False
        self.answer(process)

    def lose_node(self, node):
        """Another takes its place, later."""
        self.dead_nodes.add(node)
        for process in self.processes.values():
            if process.alive and process.status.node == node:
                self.die(process)
        self.after(self.random.uniform(0, 10), self.add_node)

    def add_node(self):
        self.nodes += bool(self.nodes)

    def awake(self, process):
        return process.alive and process.frozen_until <= self.world.now

    def later(self, seconds, action, process, *arguments):
        """Work of the process's own, which waits while it is frozen."""

        def run():
            if self.awake(process):
                action(process, *arguments)
            elif process.alive:
                self.world.at(process.frozen_until, run)

        self.after(seconds, run)

    def by_replica(self, plan):
        return [[self.processes[each.id] for each in replica.members] for replica in plan.replicas]

    # Polls

    def poll(self, coordinator, number, receipt):
        self.polls.setdefault(number, {})[coordinator] = receipt
        if process := self.processes.get(number):
            if self.awake(process):
                process.outbox.confirm(receipt.stored)
                process.published = receipt.published.step
                del process.notes[: max(0, receipt.notes - process.notes_confirmed)]
                process.notes_confirmed = max(receipt.notes, process.notes_confirmed)
            if process.urgent or process.notes or not process.alive:
                self.answer(process)

    def beat(self, process):
        if process.alive and not process.killed:
            if process.store and self.awake(process):
                self.world.copies.drop_left_behind(process)
            self.answer(process)
            self.after(self.world.rules.beat_s, self.beat, process)

    def report(self, process):
        process.urgent = True
        self.answer(process)

    def update(self, process, **fields):
        process.set(**fields)
        self.report(process)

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
                process.said[coordinator] = message.status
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
        elif isinstance(message, Ping):
            self.world.silence.witness(process, message)
        elif isinstance(message, w.Requests):
            process.requests = max(process.requests, message, key=lambda each: each.number)
        elif message.number > process.assignment.number:
            self.obey(process, message)
        elif message.number == process.assignment.number:
            require(message == process.assignment, "two assignments had one number")

    def obey(self, process, assignment):
        process.assignment = assignment
        self.world.copies.lend(process)
        self.follow(process)

    def follow(self, process):
        assignment, plan = process.assignment, process.assignment.plan
        if process.replica and not assignment.is_in(process.replica.id):
            if not process.is_parting:
                process.running, process.is_parting = None, True
                self.later(self.world.delay() + self.random.uniform(0, 0.3), self.part, process)
        elif assignment.ending:
            self.salvage(process)
        elif assignment.replica and not process.replica:
            process.replica = assignment.replica
            fails = process.flaw == "build"
            process.set(**{"error": ERROR} if fails else {"built": process.replica.id})
        is_new = plan and plan.generation > process.status.left and not process.running
        if is_new and not (assignment.ending or process.is_stuck):
            process.running = plan
            if process.replica.id not in plan.holders:
                process.set(holds=None)
        if process.running and assignment.directive == m.Directive.ABORT:
            self.leave(process, "aborted")
        self.report(process)

    def part(self, process):
        """Its replica has ended."""
        self.world.copies.keep_shard(process)
        process.replica, process.is_parting, process.sound = None, False, True
        process.applied = process.held = None
        process.set(built=None, holds=None, error=None)
        self.follow(process)

    def leave(self, process, broken=""):
        generation, process.running = process.running.generation, None
        self.update(process, left=generation, broken=broken)

    def orphan(self, process):
        """It loses touch with a sibling."""
        process.running = None
        self.update(process, orphaned=process.replica.id, orphaned_by="connection reset")

    def fail(self, process):
        """Its Task raises. Its peers wait for it."""
        process.running = None
        self.update(process, error=ERROR)

    # Checkpoints

    def salvage(self, process):
        process.running = None
        intact = process.sound and process.status.holds is not None
        if not intact:
            self.finish_writing(process, process.writing)
        process.set(intact=intact)
        if process.assignment.save_as and not process.salvaged:
            require(intact, "a state that was not intact was saved")
            process.salvaged = True
            process.outbox.settle(len(process.chain))
            self.save(process, process.assignment.save_as, 1, 0, True, True)

    def save(self, process, generation, number, request, ends_generation, ends_run):
        self.finish_writing(process, process.writing)
        part = process.writing = w.CheckpointPart(
            name=CheckpointId(generation, number, len(process.chain)),
            lineage=process.outbox.lineage,
            position=process.position,
            request=request,
            ends_generation=ends_generation,
            ends_run=ends_run,
            salvaged=process.salvaged,
        )
        chain = self.files.setdefault(part.name, process.chain)
        require(chain == process.chain, "one checkpoint got two states")
        if ends_run:
            self.finish_writing(process, part)
        else:
            self.update(process, saving=part.name)
            self.later(self.random.choice([0, 0.2, 1.5]), self.finish_writing, process, part)

    def finish_writing(self, process, part):
        if part and process.writing is part:
            process.writing = None
            process.notes.append(part)
            self.update(process, saving=None)
