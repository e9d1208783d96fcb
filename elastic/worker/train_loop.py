"""One worker's part in one plan: steps, and what happens between them."""

import time
from dataclasses import replace
from functools import partial

from elastic.comm.generation import GenerationGroups
from elastic.errors import CheckpointError
from elastic.membership.ledger import Outbox
from elastic.protocol.membership import Directive, Plan
from elastic.protocol.records import CheckpointId, StepMark, StepRecord
from elastic.protocol.worker import CheckpointPart, WorkerEvent, WorkerSpec
from elastic.rundir.storage import Folder
from elastic.state.loading import restore
from elastic.state.saving import Files, Saver
from elastic.state.snapshot import capture
from elastic.step.context import StepContext
from elastic.step.evaluate import evaluate
from elastic.step.load_balance import LoadBalancer
from elastic.step.step import commit_step, prepare_step
from elastic.step.vote import BoundaryRequest, Verdict
from elastic.worker.kernels import DeterministicKernels
from elastic.worker.mailbox import Mailbox
from elastic.worker.state_sync import audit, finish_last_step


class TrainLoop:
    """All members take the same branches here, since each follows from the step or a vote."""

    def __init__(
        self,
        spec: WorkerSpec,
        mailbox: Mailbox,
        context: StepContext,
        groups: GenerationGroups,
        plan: Plan,
        saver: Saver,
        folder: Folder,
        kernels: DeterministicKernels | None,
    ) -> None:
        self._spec, self._mailbox, self._context, self._groups = spec, mailbox, context, groups
        self._plan, self._saver, self._checkpoints = plan, saver, folder / "checkpoints"
        self._kernels = kernels
        self._balancer = LoadBalancer(groups.size)
        self._linked_for: list[bool] | None = None
        self._leads = groups.rank == 0 and context.mesh.position == 0
        self._saves = 0
        self._served = 0
        """The last request for a checkpoint that was met."""
        self._saved_step: int | None = None

    def run(self) -> None:
        """Until a pause, the end of the run, or `GroupBroken`."""
        mailbox, context, groups = self._mailbox, self._context, self._groups
        if not self._plan.holders and groups.rank == 0:
            self._restore()
        finish_last_step(mailbox, context, groups, self._commit)
        self._audit(lone_holder=len(self._plan.holders) <= 1)
        if not self._plan.holders:
            self._saved_step = context.step
        request, owed = self._close()
        mailbox.sends_records = self._leads
        leaves = context.leaves(context.source.sampler.micro_batches(1))
        mailbox.update(share=len(self._balancer.shares(leaves)[groups.rank]) / leaves)
        while self._cross_boundary(request, owed):
            self._link()
            verdict = prepare_step(context, groups, self._balancer, self._request)
            self._commit(verdict)
            self._rebalance(verdict)
            if context.step % self._spec.config.faults.audit_every_steps == 0 and groups.size > 1:
                self._audit()
            request, owed = verdict.request, self._evaluates(context.step)

    def _link(self) -> None:
        """Before the first step, and when the buckets have changed."""
        context, groups = self._context, self._groups
        if (
            groups.data is groups.control
            or groups.size == 1
            or self._linked_for == context.trainable
        ):
            return
        self._mailbox.phases.enter("vote")
        groups.vote(None)  # now nobody is late
        self._mailbox.phases.enter("form")
        context.gradients.link(groups)
        self._mailbox.phases.enter("vote")
        groups.vote(None)  # siblings go into the forward pass together, or not at all
        self._linked_for = context.trainable

    def _restore(self) -> None:
        self._mailbox.phases.enter("restore")
        if self._plan.checkpoint:
            checkpoint = self._checkpoints / self._plan.checkpoint
            try:
                restore(self._context, checkpoint)
            except OSError as error:
                raise CheckpointError(f"Cannot read {checkpoint}: {error}") from None
        step = self._context.step
        self._mailbox.adopt(Outbox(self._plan.lineage, step), step, self._plan.generation)

    def _audit(self, lone_holder: bool = False) -> None:
        self._saver.wait_for_copy(self._mailbox.phases)  # it may replace the state
        audit(self._mailbox, self._context, self._groups, self._plan, lone_holder)

    def _commit(self, verdict: Verdict) -> None:
        waited_s = self._saver.wait_for_copy(self._mailbox.phases)
        self._context.source.announce(verdict.step)
        row = commit_step(self._context, verdict)
        samples = len(self._context.source.sampler.positions(verdict.step))
        complete = not self._evaluates(verdict.step)
        self._mailbox.record(
            StepRecord(
                verdict.step,
                verdict.generation,
                row,
                samples,
                verdict.step_s,
                self._mailbox.pause_s,
                complete,
            )
        )
        self._mailbox.pause_s = waited_s

    def _evaluates(self, step: int) -> bool:
        source, every = self._context.source, self._spec.config.train.eval_every_steps
        due = step == source.total_steps or (every is not None and step % every == 0)
        return due and step > 0 and source.eval_sampler is not None

    def _request(self) -> BoundaryRequest:
        requests, step = self._mailbox.requests, self._context.step
        hold = self._spec.wait_for_callbacks and requests.released < StepMark(
            self._plan.lineage, step
        )
        return BoundaryRequest(
            self._mailbox.assignment.directive > Directive.RUN, requests.stop, hold, requests.save
        )

    def _close(self) -> tuple[BoundaryRequest, bool]:
        """A vote that makes the last step final. Also: does anybody still owe its evaluation?"""
        self._mailbox.phases.enter("vote")
        replicas = self._groups.vote((self._request(), self._mailbox.outbox.owes_evaluation))
        requests, owed = zip(*(ballot for replica in replicas for ballot in replica), strict=True)
        self._mailbox.outbox.settle(self._context.step)
        return BoundaryRequest.of_all(requests), any(owed)

    def _cross_boundary(self, request: BoundaryRequest, owes_evaluation: bool) -> bool:
        """Evaluate, wait for callbacks and save, as due. False if the generation ends here."""
        context, began = self._context, time.perf_counter()
        if owes_evaluation:
            columns = evaluate(context, self._groups)
            with self._mailbox.editing_outbox() as outbox:
                outbox.add_evaluation(columns)
                outbox.settle(context.step)
        for warning in self._kernels.new_warnings() if self._kernels else ():
            self._mailbox.note(WorkerEvent("warning", warning))
        gated = self._spec.wait_for_callbacks and self._plan.train and self._evaluates(context.step)
        while True:
            if gated:
                request = self._await_callbacks()
            held = gated and request.hold
            last = request.stop or (context.step >= context.source.total_steps and not held)
            parks = last or not self._plan.train
            if last and self._groups.size > 1:
                self._audit()
            saves = parks or request.save > self._served or self._periodic_save_is_due()
            if saves or request.pause:
                self._close()
            if saves:
                self._save(request.save, parks, last)
            if parks or request.pause or not held:
                self._mailbox.pause_s += time.perf_counter() - began
                return not (parks or request.pause)

    def _await_callbacks(self) -> BoundaryRequest:
        def woken() -> bool:
            request = self._request()
            ordered = request.pause or self._mailbox.assignment.plan is None
            return not request.hold or ordered or request.stop or request.save > self._served

        self._mailbox.phases.enter("callbacks")
        self._mailbox.update()  # the evaluation's record is wanted now
        self._mailbox.wait_until(woken)
        return self._close()[0]

    def _periodic_save_is_due(self) -> bool:
        every, step = self._spec.config.checkpoint.every_steps, self._context.step
        return every is not None and step % every == 0 and step not in (0, self._saved_step)

    def _save(self, request: int, ends_generation: bool, ends_run: bool) -> None:
        mailbox, context = self._mailbox, self._context
        self._served, self._saved_step = max(self._served, request), context.step
        self._saves += 1
        left_out = self._saver.exclusions.agree(context, self._groups)
        if self._groups.rank > 0:
            return
        mailbox.phases.enter("save")
        began, limit_s = time.perf_counter(), self._spec.rules.hang_timeout_s
        name = CheckpointId(self._plan.generation, self._saves, context.step)
        written = CheckpointPart(
            name,
            self._plan.lineage,
            context.mesh.position,
            {},
            "",
            request,
            0.0,
            ends_generation,
            ends_run,
        )
        too_slow = f"storage took over {limit_s:.0f} s (faults.hang_timeout_s) for one checkpoint"
        if not self._saver.wait(limit_s):
            mailbox.note(replace(written, failure=too_slow))
            return
        snapshot = capture(context)
        written = replace(written, pause_s=time.perf_counter() - began)
        mailbox.update(saving=True)
        done = partial(_done, mailbox, written)
        folder = self._checkpoints / str(name)
        self._saver.start(snapshot, left_out, folder, context.mesh, done, last=ends_run)
        if ends_run and not self._saver.wait(limit_s):
            mailbox.note(replace(written, failure=too_slow))

    def _rebalance(self, verdict: Verdict) -> None:
        leaves = self._context.leaves(self._context.source.sampler.micro_batches(verdict.step))
        if self._balancer.observe(leaves, verdict.compute_s):
            dealt = self._balancer.shares(leaves)
            self._mailbox.update(share=len(dealt[self._groups.rank]) / leaves)
            if self._leads:
                shares = zip(self._plan.replicas, dealt, strict=True)
                counts = ", ".join(f"worker {r.members[0].id}: {len(share)}" for r, share in shares)
                self._mailbox.note(
                    WorkerEvent("rebalance", f"Micro-batches are now dealt by speed ({counts})")
                )


def _done(
    mailbox: Mailbox, written: CheckpointPart, files: Files, failure: str, pause_s: float
) -> None:
    mailbox.note(replace(written, files=files, failure=failure, pause_s=written.pause_s + pause_s))
    mailbox.update(saving=False)
