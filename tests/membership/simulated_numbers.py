"""The simulator's wrong numbers, and the passes that find them, after `step/cross_check.py`."""

from dataclasses import dataclass

from elastic.protocol.disputes import Claim, Sample, Witness
from elastic.step.checks import Check, Standing, compare

HEARD = 3


@dataclass
class Defect:
    """Of a worker, of a node, or of the Task."""

    name: str
    chance: float
    """That a pass is wrong."""
    repeats: bool
    """A wrong pass always has the same wrong bits."""
    passes_before: int = 0
    """It begins after this many more."""


class Numbers:
    def __init__(self, world):
        self.world, self.random = world, world.random
        self.defects = {}
        """By worker id, node, or "task"."""
        self.slipped = set()
        """The workers that have passed a check after they had spoilt a step."""
        self.spoilers = set()

    def defect_of(self, worker, node):
        return self.defects.get(worker) or self.defects.get(node) or self.defects.get("task")

    def compute(self, process):
        """The digest of one pass."""
        defect = self.defect_of(process.id, process.status.node)
        if defect:
            defect.passes_before -= 1
        if not defect or defect.passes_before >= 0 or self.random.random() >= defect.chance:
            return "right"
        return defect.name if defect.repeats else str(self.random.random())

    def witness(self, process):
        was_checked = bool(process.applied and process.applied.is_mutual)
        return Witness(process.id, process.status.node, process.first_step, was_checked)

    def step(self, everyone, generation, is_verified):
        """Who has spoilt the step, and the outcome of its check. Each has two micro-batches."""
        spoilers, checks = [], []
        for lane, process in enumerate(everyone):
            own = [self.compute(process), self.compute(process)]
            spoilers += [process.id] * (own != ["right"] * 2)
            if is_verified:
                witness = self.witness(process)
                other = (lane + len(everyone) // 2) % len(everyone)
                claims = [
                    Claim(witness, Sample(lane), self.random.choice(own), (generation, 0)),
                    Claim(witness, Sample(other), self.compute(process), (generation, 1)),
                ]
                checks.append(Check(Standing(witness, "", "", False, False), claims, False))
        outcome = compare(checks) if checks else None
        self.spoilers.update(spoilers)
        if outcome:
            caught = {claim.witness.worker for claim in outcome.conflicts}
            self.slipped |= self.spoilers & {process.id for process in everyone} - caught
        return tuple(spoilers), outcome

    def testify(self, process, plan):
        disputed = plan.hearing.micro_batches
        chosen = [*disputed, *(each for each in range(HEARD) if each not in disputed)][:HEARD]
        witness = self.witness(process)
        return frozenset(
            Claim(witness, Sample(batch), self.compute(process), (plan.generation, turn))
            for turn, batch in enumerate(chosen * HEARD)
        )
