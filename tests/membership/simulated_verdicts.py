"""What must hold of a simulated history's verdicts, judged by who really has a defect."""

import itertools
from collections import Counter

from tests.membership.simulated_process import STEPS, require


class Verdicts:
    def __init__(self, world):
        self.world, self.folder, self.numbers = world, world.folder, world.numbers
        self.witnesses, self.heard_step = set(), 0
        """Of the open dispute."""
        self.offences = Counter()
        self.convicted = {}
        """For each culprit, the step after which nothing of its numbers may remain."""

    def follow(self, state, new_events):
        if state.dispute:
            self.witnesses |= {claim.witness[:2] for claim in state.dispute.claims}
        verdicts = [e for e in new_events if e.kind == "verdict" and e.worker is not None]
        self.offences.update({event.node for event in verdicts})
        for event in verdicts:
            self.check_conviction(event, state)
        if any("is off from here on" in event.message for event in new_events):
            self.world.seen["checks given up"] += 1
            require(self.faulty_witnesses() > 1, "checks were given up for one faulty worker")
        if not state.dispute:
            self.witnesses = set()

    def faulty_witnesses(self):
        return sum(bool(self.numbers.defect_of(*each)) for each in self.witnesses)

    def check_conviction(self, event, state):
        self.world.seen["conviction"] += 1
        defect = self.numbers.defect_of(event.worker, event.node)
        if not defect:
            faulty = self.faulty_witnesses()
            is_minority = faulty < 2 or 2 * faulty < len(self.witnesses)
            require(not is_minority, "a healthy worker was convicted")
            self.world.seen["outvoted"] += 1
        elif defect.chance < 1:
            if self.faulty_witnesses() == len(self.witnesses):
                return  # against a wrong truth, it may pass for one that is always wrong
            sampled = self.heard_step - 1 - self.world.rules.look_back_steps
            self.convicted[event.worker] = max(sampled, state.trusted_step)
        elif event.worker not in self.numbers.slipped:
            self.convicted[event.worker] = 0

    def check_spawn(self, avoid_nodes):
        left = {node for node, count in self.offences.items() if count > 1}
        require(left <= avoid_nodes, "a node with two verdicts may get a worker")

    def check_plan(self, plan):
        for replica in (each for each in plan.replicas if each.id not in plan.holders):
            is_left = any(self.offences[member.node] > 1 for member in replica.members)
            # Drained workers may still help to save their shards.
            require(not is_left or not plan.train, "a node with two verdicts has joined")
        if plan.hearing:
            self.heard_step = plan.hearing.step
            self.witnesses |= {(member.id, member.node) for member in plan.members}

    def check_discard(self, up_to):
        self.world.seen["discarded"] += 1
        if any(0 < step <= up_to for step in self.folder.ever_saved):
            require(self.folder.newest, "the trusted checkpoint was pruned")

    def judge(self, end):
        dispute = self.world.record.snapshot.state.dispute
        for link in itertools.chain(*self.folder.checkpoints.values()):
            is_allowed = all(link.step <= self.convicted.get(w, STEPS) for w in link.spoilers)
            require(is_allowed, "a checkpoint has a culprit's numbers")
        if end.starved and dispute and dispute.replicas:
            self.world.seen["tie without room"] += 1
            named = all(f"{number} (node" in end.message for number in dispute.workers)
            require(named, "a tie ended the run, and did not name its workers")
