"""One worker's part in one plan: steps, and what happens between them."""

import time
from dataclasses import replace
from functools import partial

from elastic.comm.team import Team
from elastic.errors import CheckpointError
from elastic.membership.ledger import Mark, Outbox, Record
from elastic.membership.messages import Plan, Stage
from elastic.state.catalog import Name
from elastic.state.loading import restore
from elastic.state.saving import Files, Saver
from elastic.state.snapshot import capture
from elastic.step.dealing import Dealer
from elastic.step.evaluate import evaluate
from elastic.step.learner import Learner
from elastic.step.step import apply_verdict, decide_step
from elastic.step.vote import Verdict, Wish
from elastic.storage import Folder
from elastic.worker.alignment import audit, finish_last_step
from elastic.worker.desk import Desk
from elastic.worker.kernels import DeterministicKernels
from elastic.worker.messages import Job, Remark, Written


class Generation:
    """All members take the same branches here, since each follows from the step or a vote."""

    def __init__(
        self,
        job: Job,
        desk: Desk,
        learner: Learner,
        team: Team,
        plan: Plan,
        saver: Saver,
        folder: Folder,
        kernels: DeterministicKernels | None,
    ) -> None:
        self._job, self._desk, self._learner, self._team = job, desk, learner, team
        self._plan, self._saver, self._checkpoints = plan, saver, folder / "checkpoints"
        self._kernels = kernels
        self._dealer = Dealer(team.size)
        self._linked_for: list[bool] | None = None
        self._leads = team.rank == 0 and learner.mesh.position == 0
        self._saves = 0
        self._served = 0
        """The last request for a checkpoint that was met."""
        self._saved_step: int | None = None

    def run(self) -> None:
        """Until a pause, the end of the run, or `GroupBroken`."""
        desk, learner, team = self._desk, self._learner, self._team
        if not self._plan.holders and team.rank == 0:
            self._restore()
        finish_last_step(desk, learner, team, self._commit)
        self._audit(lone_holder=len(self._plan.holders) <= 1)
        if not self._plan.holders:
            self._saved_step = learner.step
        wish, owed = self._close()
        desk.sends_records = self._leads
        leaves = learner.leaves(learner.feed.order.micro_batches(1))
        desk.update(share=len(self._dealer.shares(leaves)[team.rank]) / leaves)
        while self._cross_boundary(wish, owed):
            self._link()
            verdict = decide_step(learner, team, self._dealer, self._wish)
            self._commit(verdict)
            self._rebalance(verdict)
            if learner.step % self._job.config.faults.audit_every_steps == 0 and team.size > 1:
                self._audit()
            wish, owed = verdict.wish, self._evaluates(learner.step)

    def _link(self) -> None:
        """Before the first step, and when the buckets have changed."""
        learner, team = self._learner, self._team
        if team.data is team.control or team.size == 1 or self._linked_for == learner.trainable:
            return
        self._desk.pulse.enter("vote")
        team.vote(None)  # now nobody is late
        self._desk.pulse.enter("form")
        learner.gradients.link(team)
        self._desk.pulse.enter("vote")
        team.vote(None)  # siblings go into the forward pass together, or not at all
        self._linked_for = learner.trainable

    def _restore(self) -> None:
        self._desk.pulse.enter("restore")
        if self._plan.checkpoint:
            checkpoint = self._checkpoints / self._plan.checkpoint
            try:
                restore(self._learner, checkpoint)
            except OSError as error:
                raise CheckpointError(f"Cannot read {checkpoint}: {error}") from None
        step = self._learner.step
        self._desk.adopt(Outbox(self._plan.line, step), step, self._plan.generation)

    def _audit(self, lone_holder: bool = False) -> None:
        self._saver.wait_for_copy(self._desk.pulse)  # it may replace the state
        audit(self._desk, self._learner, self._team, self._plan, lone_holder)

    def _commit(self, verdict: Verdict) -> None:
        waited_s = self._saver.wait_for_copy(self._desk.pulse)
        self._learner.feed.announce(verdict.step)
        row = apply_verdict(self._learner, verdict)
        samples = len(self._learner.feed.order.positions(verdict.step))
        complete = not self._evaluates(verdict.step)
        self._desk.record(
            Record(
                verdict.step,
                verdict.generation,
                row,
                samples,
                verdict.step_s,
                self._desk.pause_s,
                complete,
            )
        )
        self._desk.pause_s = waited_s

    def _evaluates(self, step: int) -> bool:
        feed, every = self._learner.feed, self._job.config.train.eval_every_steps
        due = step == feed.total_steps or (every is not None and step % every == 0)
        return due and step > 0 and feed.eval_order is not None

    def _wish(self) -> Wish:
        requests, step = self._desk.requests, self._learner.step
        hold = self._job.wait_for_callbacks and requests.released < Mark(self._plan.line, step)
        return Wish(self._desk.order.stage > Stage.RUN, requests.stop, hold, requests.save)

    def _close(self) -> tuple[Wish, bool]:
        """A vote that makes the last step final. Also: does anybody still owe its evaluation?"""
        self._desk.pulse.enter("vote")
        replicas = self._team.vote((self._wish(), self._desk.outbox.owes_evaluation))
        wishes, owed = zip(*(ballot for replica in replicas for ballot in replica), strict=True)
        self._desk.outbox.settle(self._learner.step)
        return Wish.of_all(wishes), any(owed)

    def _cross_boundary(self, wish: Wish, owes_evaluation: bool) -> bool:
        """Evaluate, wait for callbacks and save, as due. False if the generation ends here."""
        learner, began = self._learner, time.perf_counter()
        if owes_evaluation:
            columns = evaluate(learner, self._team)
            with self._desk.editing_outbox() as outbox:
                outbox.add_evaluation(columns)
                outbox.settle(learner.step)
        for warning in self._kernels.new_warnings() if self._kernels else ():
            self._desk.note(Remark("warning", warning))
        gated = self._job.wait_for_callbacks and self._plan.train and self._evaluates(learner.step)
        while True:
            if gated:
                wish = self._await_callbacks()
            held = gated and wish.hold
            last = wish.stop or (learner.step >= learner.feed.total_steps and not held)
            parks = last or not self._plan.train
            if last and self._team.size > 1:
                self._audit()
            saves = parks or wish.save > self._served or self._periodic_save_is_due()
            if saves or wish.pause:
                self._close()
            if saves:
                self._save(wish.save, parks, last)
            if parks or wish.pause or not held:
                self._desk.pause_s += time.perf_counter() - began
                return not (parks or wish.pause)

    def _await_callbacks(self) -> Wish:
        def woken() -> bool:
            wish = self._wish()
            ordered = wish.pause or self._desk.order.plan is None
            return not wish.hold or ordered or wish.stop or wish.save > self._served

        self._desk.pulse.enter("callbacks")
        self._desk.update()  # the evaluation's record is wanted now
        self._desk.wait_until(woken)
        return self._close()[0]

    def _periodic_save_is_due(self) -> bool:
        every, step = self._job.config.checkpoint.every_steps, self._learner.step
        return every is not None and step % every == 0 and step not in (0, self._saved_step)

    def _save(self, request: int, ends_generation: bool, ends_run: bool) -> None:
        desk, learner = self._desk, self._learner
        self._served, self._saved_step = max(self._served, request), learner.step
        self._saves += 1
        left_out = self._saver.exclusions.agree(learner, self._team)
        if self._team.rank > 0:
            return
        desk.pulse.enter("save")
        began, limit_s = time.perf_counter(), self._job.rules.hang_timeout_s
        name = Name(self._plan.generation, self._saves, learner.step)
        written = Written(
            name,
            self._plan.line,
            learner.mesh.position,
            {},
            "",
            request,
            0.0,
            ends_generation,
            ends_run,
        )
        too_slow = f"storage took over {limit_s:.0f} s (faults.hang_timeout_s) for one checkpoint"
        if not self._saver.wait(limit_s):
            desk.note(replace(written, failure=too_slow))
            return
        snapshot = capture(learner)
        written = replace(written, pause_s=time.perf_counter() - began)
        desk.update(saving=True)
        done = partial(_done, desk, written)
        folder = self._checkpoints / str(name)
        self._saver.start(snapshot, left_out, folder, learner.mesh, done, last=ends_run)
        if ends_run and not self._saver.wait(limit_s):
            desk.note(replace(written, failure=too_slow))

    def _rebalance(self, verdict: Verdict) -> None:
        leaves = self._learner.leaves(self._learner.feed.order.micro_batches(verdict.step))
        if self._dealer.observe(leaves, verdict.compute_s):
            dealt = self._dealer.shares(leaves)
            self._desk.update(share=len(dealt[self._team.rank]) / leaves)
            if self._leads:
                shares = zip(self._plan.replicas, dealt, strict=True)
                counts = ", ".join(f"worker {r.members[0].id}: {len(share)}" for r, share in shares)
                self._desk.note(
                    Remark("rebalance", f"Micro-batches are now dealt by speed ({counts})")
                )


def _done(desk: Desk, written: Written, files: Files, failure: str, pause_s: float) -> None:
    desk.note(replace(written, files=files, failure=failure, pause_s=written.pause_s + pause_s))
    desk.update(saving=False)
