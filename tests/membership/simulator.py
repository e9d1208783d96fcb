"""A seeded world around the real Supervisor, with its journal, state machine, ledger and feed.

Only the workers' arithmetic, the folder and the network are modelled. In a third of the histories
nothing goes wrong but for newcomers, coordinators and drivers, and then the run must finish.

    python -m tests.membership.simulator --histories 100000
    python -m tests.membership.simulator --histories 3 --workers 1024
"""

import argparse
import heapq
import itertools
import random
from collections import Counter
from types import SimpleNamespace

from elastic.config import Config
from elastic.coordinator.launch import Launch
from elastic.membership.journal import MemoryStore
from elastic.protocol import membership as m
from elastic.protocol.worker import BuildSummary
from tests.membership.simulated_hosts import DEAD, Driver, Folder, Host
from tests.membership.simulated_workers import STEPS, Violation, Workers, require

FAULTS_END_S, DEADLINE_S = 12.0, 400.0
FLAWS = ["boot", "crash", "storage", "build", "transfer", "transfer death", "step", "step death"]
HARMLESS = ["coordinator", "partition", "driver", "bad node", "bad node", "scale"]
HARMFUL = ["kill", "kill", "kill", "freeze", "freeze", "freeze", "drain", "break", "error"]


class World:
    def __init__(self, seed, workers=None):
        self.random = rng = random.Random(seed)
        self.size = rng.choice([1, 1, 2])
        self.most = workers or self.size * rng.randint(1, 4)
        least = self.size * rng.choice([1, 1, min(2, self.most // self.size)])
        self.is_harmless = rng.random() < 1 / 3
        failures = rng.choice([2, 5] if self.is_harmless else [2, 5, 5, 1000])
        self.rules = m.Rules(self.size, least, rng.choice([0, 0, 1]), 5, 12, 300, failures)
        self.now, self.queue, self.numbers = 0.0, [], itertools.count()
        self.seen, self.plans, self.shown = Counter(), {}, 0
        self.store, self.folder, self.workers = MemoryStore(), Folder(), Workers(self)
        self.flaws, self.excuses, self.lost_coordinators = [], set(), 0
        self.end, self.could_save, self.has_failed = None, 0, False
        DEAD.clear()
        self.driver = Driver(self, 0)
        self.launch = self.prepare(least, detached=self.is_harmless or rng.random() < 0.5)

    def prepare(self, least, detached):
        config = Config()
        config.run.detached, config.mesh.shard = detached, self.size
        config.scaling.min_workers, config.scaling.max_workers = least, self.most
        config.checkpoint.every_s = 20.0
        summary = BuildSummary({}, {}, STEPS, "")
        return Launch(
            spec=SimpleNamespace(config=config, rules=self.rules),
            recorded=config,
            compatibility=SimpleNamespace(summary=summary, for_manifest=dict),
            driver=self.driver.identity,
            resumed=None,
            damaged=frozenset(),
            last_generation=0,
            events=[],
        )

    @property
    def record(self):
        return self.host.journal.record

    def at(self, time, action, *arguments):
        heapq.heappush(self.queue, (time, next(self.numbers), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def network_fails(self, chance):
        return self.now < FAULTS_END_S and not self.is_harmless and self.random.random() < chance

    def storage_fails(self, part):
        fails = part.ends_generation and self.network_fails(0.2)
        self.excuses |= {"storage"} if fails and part.ends_run else set()
        return fails

    def delay(self):
        return self.random.random() * (3 if self.network_fails(20 / (200 + self.most)) else 0.02)

    def run(self):
        self.start_coordinator()
        self.driver.call()
        for _ in range(self.random.randint(1, 8)):
            self.after(self.random.uniform(0, FAULTS_END_S), self.fault)
        while not (self.end and (self.driver.end or not self.may_hear_the_end())):
            self.now, _, action, arguments = heapq.heappop(self.queue)
            require(self.now < DEADLINE_S, "the run did not end after the faults had")
            action(*arguments)
        self.judge()
        return self.seen

    def may_hear_the_end(self):
        return self.driver.alive and self.record.driver == self.driver.identity

    # Faults

    def fault(self):
        rng = self.random
        kind = rng.choice(HARMLESS if self.is_harmless else HARMLESS + 2 * HARMFUL)
        living = [p for p in self.workers.processes.values() if p.alive and not p.killed]
        if kind in ("coordinator", "partition") and self.lost_coordinators < 3:
            self.lost_coordinators += 1
            if kind == "coordinator":
                self.host.doomed = True
            elif self.host.alive:  # it lives on beside its successor
                self.start_coordinator()
        elif kind == "driver" and self.driver.alive:
            DEAD.add(self.driver.identity.process.pid)
            self.seen["driver died"] += 1
            if self.launch.spec.config.run.detached:
                self.after(rng.uniform(0, 8), self.start_driver)
            else:
                self.excuses.add("stop")
        elif kind == "bad node" and self.record.snapshot.state.trained:
            # More, with their pauses, could outlast the wait for workers.
            count = min(rng.choice([1, 2, 7]), 8 - self.seen["flawed newcomer"] - len(self.flaws))
            self.flaws += [rng.choice(FLAWS)] * count
            self.resize(self.rules.min_workers)
            self.after(1, self.resize, self.most)
        elif kind == "scale":
            self.resize(rng.randrange(self.rules.min_workers, self.most + 1, self.size))
        count = rng.choice([1, 1, 1, 2, self.most // 2 + 1])
        for victim in rng.sample(living, min(len(living), count)):
            self.strike(kind, victim)

    def strike(self, kind, victim):
        if kind == "kill":
            self.workers.die(victim)
        elif kind == "freeze":
            victim.frozen_until = self.now + self.random.choice([1, 6, 14, 18])
        elif kind == "drain":
            self.driver.steer(m.Drain(nodes=frozenset([victim.status.node])))
        elif kind == "break" and victim.running:
            self.workers.leave(victim, "connection reset")
        elif kind == "error" and victim.running:
            victim.sound = self.random.random() < 0.7
            self.excuses.add("TaskError")
            self.workers.fail(victim)

    def resize(self, workers):
        self.driver.steer(m.Scale(workers))

    def next_flaw(self):
        self.seen["flawed newcomer"] += bool(self.flaws)
        return self.flaws.pop() if self.flaws else None

    def start_driver(self):
        self.driver = Driver(self, len(DEAD))
        self.driver.call()

    def start_coordinator(self):
        self.host = Host(self)
        self.host.attempt(self.host.supervisor.take_over)
        self.host.tick()

    # What the coordinators do

    def note_death(self, host):
        if host is self.host:
            self.after(self.random.uniform(0.1, 2), self.start_coordinator)

    def note_kill(self, host, number):
        if host.journal.record.end and not self.end:
            self.note_end(host)
        self.workers.kill(number)

    def send(self, worker, message):
        if plan := getattr(message, "plan", None):
            if plan.generation not in self.plans:
                self.new_plan(plan)
            require(self.plans[plan.generation] == plan, "two plans had one generation")
        if not self.network_fails(0.05):
            self.after(self.delay(), self.workers.deliver, worker, message)

    def new_plan(self, plan):
        earlier = self.plans.get(max(self.plans, default=0))
        self.plans[plan.generation] = plan
        if not plan.holders and earlier:
            best = self.best_replica(earlier)
            require(best <= len(self.folder.saved), "steps were lost while a replica had them")
        self.after(self.random.uniform(0, 0.1), self.workers.form, plan)

    def best_replica(self, plan):
        """The last final step of the plan's replicas that are whole, as far as the coordinator has
        let them live."""
        assignments = self.record.snapshot.assignments
        steps = [0]
        for replica, workers in zip(plan.replicas, self.workers.by_replica(plan), strict=True):
            is_kept = all(
                w.id in assignments and assignments[w.id].is_in(replica.id) for w in replica.members
            )
            if is_kept and all(p.alive and p.sound and p.status.holds is not None for p in workers):
                steps.append(min(p.outbox.final for p in workers))
        return max(steps)

    def check(self, host):
        if host is self.host and self.record.snapshot.state.failure and not self.has_failed:
            self.note_failure(self.record.snapshot.state)
        if host is self.host and host.journal.record.end and not self.end:
            self.note_end(host)

    def note_failure(self, state):
        """A joiner's error may end the run if no veteran is left, and no other copy or try."""
        self.has_failed = True
        if self.is_harmless or not state.plan:
            return
        replicas = zip(state.plan.replicas, self.workers.by_replica(state.plan), strict=True)
        held = [
            (replica.id, any(p.status.error for p in workers))
            for replica, workers in replicas
            if all(p.alive and not p.killed and p.status.holds is not None for p in workers)
        ]
        has_veteran = any(number in state.veterans for number, _ in held)
        has_try = state.failures < self.rules.max_failures
        has_copy = not all(raised for _, raised in held)
        if held and not has_veteran and not (has_try and has_copy):
            self.excuses.add("TaskError")

    def note_end(self, host):
        self.end = host.journal.record.end
        if plan := host.journal.record.snapshot.state.plan:
            self.could_save = self.best_replica(plan)

    def judge(self):
        end, saved = self.end, self.folder.saved
        self.seen.update(event.kind for event in self.folder.events)
        self.seen[end.error or "no error"] += 1
        require("bug of ours" not in end.message, end.message)
        require(len(set(self.folder.events)) == len(self.folder.events), "an event is there twice")
        if "storage" not in self.excuses:
            require(len(saved) >= self.could_save, "the run ended without saving its last step")
        if end.error:
            gave_up = "Giving up" in end.message and not self.is_harmless
            lost = end.error == "CheckpointError" and self.excuses & {"storage", "stop"}
            require(gave_up or lost or end.error in self.excuses, f"the run failed: {end.message}")
            self.seen["saved, then failed"] += (
                bool(saved) and self.folder.newest.generation not in self.plans
            )
        elif "stop" not in self.excuses:
            require(len(saved) == STEPS, "the run ended early")
        if not end.error and saved:
            require(self.folder.rows[len(saved)]["chain"] == saved, "the history is another's")
            require(all(at in self.folder.rows for at in range(1, len(saved))), "it has a hole")
            if self.driver.end:
                require(self.driver.cursor.step >= len(saved), "the driver missed the last rows")


def simulate(seeds, workers=None):
    """How often each kind of event came up."""
    seen = Counter()
    for seed in seeds:
        try:
            seen += World(seed, workers).run()
        except (AssertionError, KeyError) as error:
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
