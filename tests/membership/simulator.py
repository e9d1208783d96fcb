"""A seeded world around the real Supervisor, with its journal, state machine, ledger and feed.

Only the workers' arithmetic, the folder and the network are modelled. Each history has a mood, in
`simulated_faults.py`: in about half of them anything may go wrong, and the rest have one kind of
fault, for which more is promised. `simulated_promises.py` and `simulated_verdicts.py` have what
must hold.

    python -m tests.membership.simulator --histories 100000
    python -m tests.membership.simulator --histories 3 --workers 1024
    python -m tests.membership.simulator --histories 1 --first-seed 7 --events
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
from tests.membership.simulated_copies import Copies
from tests.membership.simulated_faults import FAULTS_END_S, Faults, Setting
from tests.membership.simulated_folder import Folder
from tests.membership.simulated_generation import Generation
from tests.membership.simulated_hosts import DEAD, Driver, Host
from tests.membership.simulated_numbers import Numbers
from tests.membership.simulated_process import STEPS, Violation, require
from tests.membership.simulated_promises import Promises
from tests.membership.simulated_silence import Silence
from tests.membership.simulated_verdicts import Verdicts
from tests.membership.simulated_workers import Workers

DEADLINE_S = 500.0


class Rules(m.Rules):
    @property
    def look_back_steps(self):
        """So short that a run of a few steps has checkpoints on both sides of it."""
        return 2 * self.verify_every_steps


class World:
    def __init__(self, seed, workers=None, **fixed):
        self.random = rng = random.Random(seed)
        self.setting = setting = Setting.draw(rng, workers, **fixed)
        self.rules = Rules(
            replica_size=setting.size,
            min_workers=setting.least,
            spares=setting.spares,
            silence_timeout_s=5,
            hang_timeout_s=12,
            startup_timeout_s=300 if setting.mood in ("harmless", "anything") else 80,
            max_failures=setting.max_failures,
            copies_to_memory=bool(setting.memory_every),
            verify_every_steps=setting.verify_every,
        )
        self.now, self.queue, self.counter = 0.0, [], itertools.count()
        self.seen, self.shown, self.store = Counter(), 0, MemoryStore()
        self.workers = Workers(self)
        self.folder = Folder(self.workers.files)
        self.copies, self.numbers = Copies(self), Numbers(self)
        self.verdicts, self.silence = Verdicts(self), Silence(self)
        self.faults, self.promises = Faults(self), Promises(self)
        DEAD.clear()
        self.driver = Driver(self, 0)
        self.launch = self.prepare(detached=setting.mood != "anything" or rng.random() < 0.5)

    def prepare(self, detached):
        config, setting = Config(), self.setting
        config.run.detached, config.mesh.shard = detached, setting.size
        config.scaling.min_workers, config.scaling.max_workers = setting.least, setting.most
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
        heapq.heappush(self.queue, (time, next(self.counter), action, arguments))

    def after(self, seconds, action, *arguments):
        self.at(self.now + seconds, action, *arguments)

    def network_fails(self, chance):
        return self.now < FAULTS_END_S and self.setting.is_harmful and self.random.random() < chance

    def storage_fails(self, part):
        fails = part.ends_generation and self.network_fails(0.2)
        self.promises.excuses |= {"storage"} if fails and part.ends_run else set()
        return fails

    def delay(self):
        return self.random.random() * (
            3 if self.network_fails(20 / (200 + self.setting.most)) else 0.02
        )

    def run(self):
        self.start_coordinator()
        self.driver.call()
        self.faults.schedule()
        while not (self.promises.end and (self.driver.end or not self.may_hear_the_end())):
            self.now, _, action, arguments = heapq.heappop(self.queue)
            require(self.now < DEADLINE_S, "the run did not end after the faults had")
            action(*arguments)
        self.promises.judge()
        return self.seen

    def may_hear_the_end(self):
        return self.driver.alive and self.record.driver == self.driver.identity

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
        self.promises.check_dismissal(host, number)
        self.workers.kill(number)

    def send(self, host, worker, message):
        if plan := getattr(message, "plan", None):
            if plan.generation not in self.promises.plans:
                self.promises.check_plan(host, plan)
                self.after(self.random.uniform(0, 0.1), Generation(self, plan).form)
            require(self.promises.plans[plan.generation] == plan, "two plans had one generation")
        if not self.network_fails(0.05):
            self.after(self.delay(), self.workers.deliver, worker, message)


def simulate(seeds, workers=None, show_events=False, **fixed):
    """How often each kind of event came up. `fixed` has fields of every history's `Setting`."""
    seen = Counter()
    for seed in seeds:
        world = World(seed, workers, **fixed)
        try:
            seen += world.run()
        except (AssertionError, KeyError) as error:
            raise Violation(f"seed {seed}: {error}") from error
        finally:
            if show_events:
                events = (f"{e.step:3} {e.kind}: {e.message}" for e in world.promises.events)
                print(world.setting, *events, sep="\n")
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--histories", type=int, default=1000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    parser.add_argument("--events", action="store_true")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.histories)
    print(f"{len(seeds)} clean histories:", dict(simulate(seeds, options.workers, options.events)))
