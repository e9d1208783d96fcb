"""What goes wrong in a simulated history, and in what kind of run."""

from dataclasses import dataclass, replace

from elastic.protocol import membership as m
from tests.membership.simulated_hosts import DEAD
from tests.membership.simulated_numbers import Defect

FAULTS_END_S = 12.0
FLAWS = ["boot", "crash", "storage", "build", "transfer", "transfer death", "step", "step death"]
_CONTROL = ["coordinator", "partition", "driver", "scale", "deaf"]
_LOSSES = ["kill", "kill", "doom", "doom", "node", "freeze", "freeze", "silence", "silence"]
_DRAINS = ["drain", "drain worker"]
_WRONG = ["wrong worker"] * 4 + ["wrong node"] * 2 + ["wrong task"]
_HARMS = [*_LOSSES, *_LOSSES, *_DRAINS, "doom all", "break", "orphan", *["error"] * 3]
KINDS = {
    "harmless": [*_CONTROL, "bad node", "bad node"],
    "drains": [*_CONTROL, *_DRAINS * 3, "stop"],
    "one loss": _CONTROL,
    "wrong numbers": [*_CONTROL, *_WRONG, "drain worker", "stop"],
    "shards": [*_CONTROL, *_LOSSES, *_DRAINS, *["doom all"] * 2, "bad spawn", "orphan", "stop"],
    "anything": [*_CONTROL, "bad node", "bad node", "stop", *_HARMS, *_HARMS, *_WRONG],
}
"""By mood. The network and the storage fail only in the last two."""


@dataclass(frozen=True)
class Setting:
    mood: str
    size: int
    least: int
    most: int
    spares: int
    per_node: int
    nodes: int
    """0 for as many as are asked for."""
    max_failures: int
    keep: int
    memory_every: int
    updates_are_collective: bool
    verify_every: int

    @property
    def is_harmful(self):
        return self.mood in ("shards", "anything")

    @staticmethod
    def draw(rng, workers=None, **fixed):
        mood = fixed.get("mood") or rng.choice([*KINDS, "harmless", "shards", *["anything"] * 3])
        sizes = [2, 2, 2, 3, 4] + [1] * {"shards": 0, "one loss": 0, "drains": 1}.get(mood, 5)
        size = fixed.get("size") or rng.choice([1, 2] if workers else sizes)
        replicas = [1, 2, 3, 4] if size == 1 else [1, 1, 2, 2, 6 // size]
        most = workers or size * rng.choice(replicas + [1] * 5 * (mood == "one loss"))
        spares, per_node = rng.choice([0, 0, 1]), fixed.get("per_node") or rng.choice([1, 2, 2, 4])
        is_full = mood != "harmless" and rng.random() < (
            0.5 if mood in ("drains", "shards") else 0.25
        )
        checks = {"wrong numbers": [1, 3], "anything": [0, 0, 1, 3]}.get(mood, [0, 0, 0, 3])
        limits = {"harmless": [2, 5], "wrong numbers": [9], "anything": [2, 5, 5, 20]}
        drawn = Setting(
            mood=mood,
            size=size,
            least=size * rng.choice([1, 1, min(2, most // size)]),
            most=most,
            spares=spares,
            per_node=per_node,
            nodes=-(-(most + spares) // per_node) if is_full else 0,
            max_failures=rng.choice(limits.get(mood, [5])),
            keep=rng.choice([1, 3]),
            memory_every=rng.choice([0, 1, 3, 3]) if size > 1 else 0,
            updates_are_collective=rng.random() < 0.15,
            verify_every=rng.choice(checks),
        )
        return replace(drawn, **fixed)


class Faults:
    def __init__(self, world):
        self.world, self.random, self.after = world, world.random, world.after
        self.setting, self.workers = world.setting, world.workers
        self.flaws, self.lost_coordinators = [], 0

    def schedule(self):
        rng = self.random
        for _ in range(rng.randint(1, 8)):
            self.after(rng.uniform(0, FAULTS_END_S), self.fault)
        if self.setting.mood == "one loss":
            self.after(rng.uniform(2, 9), self.lose_one)

    def fault(self):
        rng, world, most = self.random, self.world, self.setting.most
        kind = rng.choice(KINDS[self.setting.mood])
        living = self.workers.living()
        if kind in ("coordinator", "partition") and self.lost_coordinators < 3:
            self.lost_coordinators += 1
            if kind == "coordinator":
                world.host.doomed = True
            elif world.host.alive:  # it lives on beside its successor
                world.start_coordinator()
        elif kind == "driver" and world.driver.alive:
            DEAD.add(world.driver.identity.process.pid)
            world.seen["driver died"] += 1
            if world.launch.spec.config.run.detached:
                self.after(rng.uniform(0, 8), world.start_driver)
            else:
                world.promises.excuses.add("stop")
        elif kind == "bad node" and world.record.snapshot.state.trained:
            # More, with their pauses, could outlast the wait for workers.
            count = min(rng.choice([1, 2, 7]), 8 - world.seen["flawed newcomer"] - len(self.flaws))
            self.flaws += [rng.choice(FLAWS)] * count
            self.resize(self.setting.least)
            self.after(1, self.resize, most)
        elif kind == "bad spawn" and world.record.snapshot.state.trained:
            self.flaws.append(rng.choice(FLAWS))
            kind = "doom"
        elif kind == "scale":
            self.resize(rng.randrange(self.setting.least, most + 1, self.setting.size))
        elif kind == "stop" and rng.random() < 0.5:
            world.promises.excuses.add("stop")
            world.driver.steer(m.Stop())
        elif kind == "doom all" and (plan := world.record.snapshot.state.plan):
            for workers in self.workers.by_replica(plan):
                rng.choice(workers).doomed = True
        count = 1 if kind in _WRONG else rng.choice([1, 1, 1, 2, most // 2 + 1])
        for victim in rng.sample(living, min(len(living), count)):
            self.strike(kind, victim)

    def strike(self, kind, victim):
        rng, world, node = self.random, self.world, victim.status.node
        if kind == "kill":
            self.workers.die(victim)
        elif kind == "doom":
            victim.doomed = True
        elif kind == "node":
            self.workers.lose_node(node)
        elif kind == "freeze":
            until = world.now + rng.choice([1, 6, 14, 18])
            victim.frozen_until = max(until, world.silence.until.get(node, 0))
        elif kind == "silence":
            world.silence.begin(node)
        elif kind == "deaf":
            world.silence.deaf = world.silence.deaf or {rng.choice([node, world.host.node])}
        elif kind == "drain":
            world.driver.steer(m.Drain(nodes=frozenset([node])))
            self.after(rng.choice([1, 10, 50]), self.workers.add_node)
        elif kind == "drain worker":
            world.driver.steer(m.Drain(workers=frozenset([victim.id])))
        elif kind == "break" and victim.running:
            self.workers.leave(victim, "connection reset")
        elif kind == "orphan" and victim.running and self.setting.size > 1:
            self.workers.orphan(victim)
        elif kind == "error" and victim.running:
            victim.sound = rng.random() < 0.7
            world.promises.excuses.add("TaskError")
            self.workers.fail(victim)
        elif kind in _WRONG and self.setting.verify_every and len(world.numbers.defects) < 2:
            owner = {"wrong worker": victim.id, "wrong node": node, "wrong task": "task"}[kind]
            repeats = owner != "task" and rng.random() < 0.6
            defect = Defect(str(owner), rng.choice([1, 1, 0.3]), repeats, rng.randrange(3))
            if not world.numbers.defect_of(victim.id, node):
                world.numbers.defects.setdefault(owner, defect)

    def lose_one(self):
        if living := self.workers.living():
            kind, victim = self.random.choice(_LOSSES), self.random.choice(living)
            self.world.promises.note_only_loss(victim, with_node=kind in ("node", "silence"))
            self.strike(kind, victim)

    def tempt(self, lender):
        """A loan is over too soon for a fault at a random time to hit it often."""
        if self.world.network_fails(0.15):
            self.world.seen["lender struck"] += 1
            self.strike(self.random.choice(["kill", "freeze"]), lender)

    def resize(self, workers):
        self.world.driver.steer(m.Scale(workers))

    def next_flaw(self):
        self.world.seen["flawed newcomer"] += bool(self.flaws)
        return self.flaws.pop() if self.flaws else None
