"""What a plan's members do together, after `worker/train_loop.py`.

Each exchange needs all members, and may end for only some.
"""

import itertools

from elastic.membership.agreement import Audit, CommitState, catch_up, trusted
from elastic.membership.ledger import Outbox
from elastic.protocol import membership as m
from elastic.protocol.disputes import Testimony
from elastic.protocol.records import StateId, StepRecord
from tests.membership.simulated_process import SAVE_EVERY, STEP_S, STEPS, Link, require


class Generation:
    def __init__(self, world, plan):
        self.world, self.plan = world, plan
        self.random, self.after, self.setting = world.random, world.after, world.setting
        self.workers, self.copies = world.workers, world.copies
        self.replicas = self.workers.by_replica(plan)
        self.everyone = list(itertools.chain(*self.replicas))
        self.connected_at = None
        self.saves, self.served, self.saved_step = 0, 0, None
        self.owes_check = True

    # Exchanges

    def all_are_there(self, retry):
        plan, everyone = self.plan, self.everyone
        if any(not p.alive or p.status.left >= plan.generation or p.is_stuck for p in everyone):
            return False
        if all(self.workers.awake(p) and p.running == plan for p in everyone):
            return True
        is_over = any(
            p.assignment.ending or not (p.replica and p.replica.id == replica.id)
            for replica, workers in zip(plan.replicas, self.replicas, strict=True)
            for p in workers
        )
        if not (is_over or all(p.killed for p in everyone)):
            self.after(0.3, retry)
        return False

    def reached(self):
        """The workers for which a vote ends. Only a death in it can divide siblings."""
        has_death = any(process.doomed for process in self.everyone)
        if not (has_death or self.world.network_fails(0.06)):
            return self.everyone
        self.world.seen["torn exchange"] += 1
        count = self.random.randint(not has_death, len(self.replicas))
        missed = self.random.sample(self.replicas, count)
        for workers in self.replicas:
            is_broken = any(process.doomed for process in workers)
            for process in workers:
                if process.doomed and self.random.random() < 0.4:
                    self.after(0.05, self.workers.die, process)  # it alone may have seen the end
                elif process.doomed:
                    process.running = None
                    self.workers.die(process)
                elif is_broken and self.random.random() < 0.5:
                    self.workers.orphan(process)
                elif not is_broken and workers in missed:
                    self.workers.leave(process, "connection reset")
        return [process for process in self.everyone if process.running]

    def settle(self):
        present = self.reached()
        for process in present:
            process.outbox.settle(len(process.chain))
        if present:
            self.world.promises.note_final(self.plan.lineage, present[0].chain)
        return present

    def strikes(self, flaws):
        """Whether a joiner fails here: one beside a veteran, or among workers that have trained."""
        state = self.world.record.snapshot.state
        veterans = [p for p in self.everyone if p.replica.id in state.veterans]
        flawed = [p for p in self.everyone if p.flaw in flaws and not p.status.proven]
        if not flawed or not (self.plan.recovery or len(veterans) >= self.setting.size):
            return False
        self.world.seen["joiner failed"] += 1
        (self.workers.die if flawed[0].flaw.endswith("death") else self.workers.fail)(flawed[0])
        return True

    # One state for all

    def form(self):
        if not self.all_are_there(self.form):
            return
        plan = self.plan
        for process in self.everyone:
            self.copies.finish_round(process)
        if plan.recovery and not self.recover():
            return
        for process in () if plan.holders or plan.recovery else self.replicas[0]:
            chain = self.world.folder.restore(plan.checkpoint)
            step = self.saved_step = len(chain)
            state = StateId(plan.generation, step)
            self.adopt(process, chain, Outbox(plan.lineage, step, state=state))
        if not (self.pass_on_verdict() and self.hand_over()):
            return
        present = self.settle()
        for process in present if plan.hearing else ():
            self.workers.later(self.random.uniform(0, 2 * STEP_S), self.testify, process)
        if not plan.hearing:
            self.boundary(present, is_settled=True)

    def recover(self):
        """Whether all go on, with the first replica in the state of the plan's copies."""
        plan, takers = self.plan, self.replicas[0]
        copies = [self.copies.fetch(plan, taker) for taker in takers]
        self.connected_at = self.connected_at or self.world.now
        is_late = self.world.now - self.connected_at > 2 * self.world.rules.silence_timeout_s
        if not all(copies):
            if is_late or None in copies:
                self.world.seen["loan failed"] += 1
                for process in self.everyone:
                    self.workers.leave(process, "a copy did not come")
            else:
                self.after(0.2, self.form)
            return False
        current = [copy for copy in copies if copy.description.state == plan.recovery.state]
        present = self.reached()
        for taker, copy in zip(takers, copies, strict=True):
            if taker in present:
                outbox = copy.outbox.copy()
                outbox.lineage = plan.lineage
                self.adopt(taker, copy.chain, outbox)
                taker.applied = copy.verdict
                if copy not in current:
                    self.world.seen["shard caught up"] += 1
                    verdict = next((each.verdict for each in current if each.verdict), None)
                    require(verdict and verdict == copy.held, "a shard cannot catch up")
                    self.apply(taker, verdict)
                require(taker.chain == current[0].chain, "a replica was made of two states")
        return present is self.everyone

    def pass_on_verdict(self):
        commit_states = [
            CommitState(len(p.chain), p.applied, p.held)
            if p.status.holds is not None
            else CommitState(None, None, None)
            for p, *_ in self.replicas
        ]
        present = self.reached()
        for rank, workers in enumerate(self.replicas):
            if (witness := catch_up(commit_states, rank)) is not None:
                self.world.seen["verdict passed on"] += 1
                for process in (each for each in workers if each.running):
                    self.apply(process, commit_states[witness].applied)
        return present is self.everyone

    def hand_over(self):
        if self.strikes(("transfer", "transfer death")):
            return False
        holders = [process for process in self.everyone if process.status.holds is not None]
        require(len({process.chain for process in holders}) == 1, "the state's holders disagree")
        audits = [
            Audit(len(p.chain), "", "") if p.status.holds is not None else None
            for p, *_ in self.replicas
        ]
        donor = self.replicas[trusted(audits)[0]][0]
        for process in (present := self.reached()):
            if process.status.holds is None:
                self.adopt(process, donor.chain, donor.outbox.copy())
        return present is self.everyone

    def adopt(self, process, chain, outbox):
        process.chain, process.outbox, process.applied, process.held = chain, outbox, None, None
        process.first_step = min(process.first_step, len(chain))
        generation = self.plan.generation
        self.workers.update(process, holds=generation, synced=generation, proven=False)

    # Steps

    def boundary(self, present, is_settled=False):
        """For those that have seen the last vote end."""
        if not present:
            return
        plan, everyone = self.plan, self.everyone
        step, every = len(present[0].chain), self.setting.memory_every
        ends_run = step == STEPS or any(process.requests.stop for process in everyone)
        parks = ends_run or not plan.train
        ends = parks or any(process.assignment.directive > m.Directive.RUN for process in everyone)
        asked = max(process.requests.save for process in everyone)
        is_periodic = step % SAVE_EVERY == 0 and step not in (0, self.saved_step)
        saves = parks or is_periodic or asked > self.served
        copies = every and (step % every == 0 or saves or step == self.saved_step)
        if ends or saves or copies:
            if present is not everyone:
                return
            present = self.settle()
        if saves:
            self.saves, self.served, self.saved_step = self.saves + 1, max(asked, self.served), step
            for saver in (each for each in self.replicas[0] if each.running):
                self.workers.save(saver, plan.generation, self.saves, asked, parks, ends_run)
        for process in present:
            is_due = copies or (is_settled and self.copies.lacks_round(process))
            if (parks and not ends_run) or (is_due and not ends):
                self.copies.start_round(process)
        for process in present:
            if ends:
                self.copies.finish_round(process)
                self.workers.leave(process)
            else:
                process.held = None
        if not ends:
            self.after(STEP_S, self.step)

    def step(self):
        if not self.all_are_there(self.step) or self.strikes(("step", "step death")):
            return
        plan, everyone = self.plan, self.everyone
        step = len(everyone[0].chain) + 1
        every = self.setting.verify_every if plan.verifies else 0
        is_verified = every and (self.owes_check or step % every == 0 or step == STEPS)
        self.owes_check = False
        spoilers, outcome = self.world.numbers.step(everyone, plan.generation, is_verified)
        link = Link(plan.generation, step, spoilers, bool(outcome and outcome.is_mutual))
        if any(process.doomed for process in everyone) and self.random.random() < 0.3:
            self.die_before_the_vote(link)
            return
        for process in everyone:
            self.copies.finish_round(process)
            process.held = link
        present = self.reached()
        if outcome and outcome.conflicts:
            for process in present:
                process.held = None
                self.report(process, outcome.conflicts)
            return
        for process in present:
            self.apply(process, link)
            self.copies.after_step(process)
        if present:
            self.world.promises.note_final(plan.lineage, present[0].chain[:-1])
        for process in present[:1]:
            self.workers.answer(process)
        self.boundary(present)

    def die_before_the_vote(self, link):
        for process in self.everyone:
            process.held = self.random.choice([link, None])
            if process.doomed:
                self.workers.die(process)

    def apply(self, process, link):
        require(link.step == len(process.chain) + 1, "a step was applied twice, or left out")
        process.chain += (link,)
        process.applied, process.held = link, None
        row = {"step": link.step, "chain": process.chain, "time": self.world.now, "loss": 0.0}
        process.outbox.add(StepRecord(link.step, link.generation, row))
        if not process.status.proven:
            self.workers.update(process, proven=True)

    # Disputes

    def testify(self, process):
        if process.running == self.plan:
            step = len(process.chain) + 1
            require(step == self.plan.hearing.step, "a hearing was held in another step's state")
            process.held = None
            self.report(process, self.world.numbers.testify(process, self.plan))

    def report(self, process, claims):
        process.set(testimony=Testimony(self.plan.generation, len(process.chain) + 1, claims))
        self.workers.leave(process)
