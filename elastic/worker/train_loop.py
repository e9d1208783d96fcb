"""One worker's part in one generation: steps, and what happens between them."""

import time
from collections.abc import Callable

from elastic.comm.generation import GenerationGroups
from elastic.comm.group import Group, GroupBroken
from elastic.membership.ledger import Outbox
from elastic.protocol.membership import Plan
from elastic.protocol.records import CheckpointId, StateId, StepMark, StepRecord
from elastic.protocol.states import Directive
from elastic.protocol.worker import CheckpointPart, WorkerEvent, WorkerSpec
from elastic.state.snapshot import capture, outline
from elastic.step.checks import Disagreement
from elastic.step.compute import kept_subtrees
from elastic.step.context import StepContext
from elastic.step.evaluate import evaluate_step
from elastic.step.load_balance import LoadBalancer
from elastic.step.step import train_step
from elastic.step.vote import BoundaryRequest, Verdict
from elastic.task import JointTask
from elastic.worker.checkpointer import Checkpointer
from elastic.worker.data_access import catch_up_unless_stopped
from elastic.worker.mailbox import Mailbox
from elastic.worker.memory_copies import MemoryCopies
from elastic.worker.overlapped_sync import Opening, OverlappedSync, StatesDiffer, can_overlap
from elastic.worker.process import hardware
from elastic.worker.recovery import recover
from elastic.worker.state_sync import any_missed_verdict, audit, commit_state, missed_verdict
from elastic.worker.verification import Verifier


class TrainLoop:
    """Runs on the training thread of every member.

    All members take the same branches here, since each follows from the step or from a vote.
    `new_warnings` is asked at each step boundary for warnings to pass on to the coordinator.
    """

    def __init__(
        self,
        spec: WorkerSpec,
        mailbox: Mailbox,
        context: StepContext,
        checkpointer: Checkpointer,
        plan: Plan,
        groups: GenerationGroups,
        new_warnings: Callable[[], list[str]],
        verifier: Verifier,
        copies: MemoryCopies,
    ) -> None:
        self._spec = spec
        self._mailbox = mailbox
        self._context = context
        self._state = context.state
        assert context.search is not None
        self._search = context.search
        self._checkpointer = checkpointer
        self._plan = plan
        self._groups = groups
        self._new_warnings = new_warnings
        self._verifier = verifier
        self._copies = copies
        self._balancer = LoadBalancer(groups.size)
        self._is_first = groups.rank == 0 and context.mesh.position == 0
        """The first worker speaks for all, where one message is enough."""
        self._linked_for: list[bool] | None = None
        """The trainable parameters for whose buckets the peers are connected."""
        self._copy_wait_s = 0.0
        self._saves = 0
        self._served_request = 0
        """The number of the last request for a checkpoint that was met."""
        self._saved_step: int | None = None

    def run(self, group_to_lender: Callable[[], Group]) -> None:
        """Train until a pause, a dispute, the end of the run, or `GroupBroken`."""
        self._restore(group_to_lender)
        sync = self._open()
        if sync and (verdict := self._step_beside(sync)):
            request, owes_evaluation = self._after_step(verdict)
        else:
            request, owes_evaluation = self._synchronize()
            if self._plan.hearing:
                self._verifier.attend_hearing(self._groups)
                return
            if 0 < len(self._plan.holders) < self._groups.size:
                self._search.before_step(handing_over=True)
        while self._cross_boundary(request, owes_evaluation):
            self._link()
            self._copy_to_memory_if_due()
            try:
                verdict = self._step()
            except Disagreement as disagreement:
                self._verifier.report(disagreement.claims)
                return
            request, owes_evaluation = self._after_step(verdict)

    # The start of a generation

    def _restore(self, group_to_lender: Callable[[], Group]) -> None:
        """If no member holds the state, the first replica takes that of copies or a checkpoint."""
        plan = self._plan
        self._copies.wait()
        if plan.recovery:
            store = self._copies.store
            arguments = (self._context, self._mailbox, store, plan, self._groups, group_to_lender)
            if verdict := recover(*arguments):
                self._step(verdict)
        elif not plan.holders and self._groups.rank == 0:
            self._mailbox.phases.enter("restore")
            is_owed = bool(plan.checkpoint and self._checkpointer.restore(plan.checkpoint))
            step = self._state.step
            outbox = Outbox(plan.lineage, step, state=StateId(plan.generation, step))
            # At the last step, the evaluation set may be another by now.
            is_owed |= self._context.source.ends_after(step)
            if is_owed and self._context.evaluates_after(step):
                outbox.evaluate_again(step, plan.generation)
            self._mailbox.adopt(outbox, step, plan.generation)

    def _open(self) -> OverlappedSync | None:
        """Finish a step whose verdict some have missed, and agree on how to synchronize.

        None means that it must be done before the next step.
        """
        context = self._context
        groups = self._groups
        commit = commit_state(self._mailbox, context)
        is_free = self._is_free(holds=commit.step is not None)
        snapshot = summary = None
        if is_free and commit.step is not None:
            self._mailbox.phases.enter("audit")
            snapshot = capture(self._state).steadied()
            summary = outline(snapshot) + hardware(context.mesh.device)
        links = 0 if groups.data is groups.control else hash(tuple(context.trainable))
        own = Opening(
            commit=commit,
            is_free=is_free,
            outline=summary,
            links=links,
            kept=kept_subtrees(context) if snapshot else (),
            state_bytes=sum(p.tensor.nbytes for _, p in snapshot.distinct()) if snapshot else 0,
            compute_s=sum(context.last_verdict.compute_s) if context.last_verdict else 0.0,
        )
        self._mailbox.phases.enter("vote")
        openings = [replica[0] for replica in groups.vote(own)]
        commits = [each.commit for each in openings]
        if any_missed_verdict(commits):
            del snapshot
            if verdict := missed_verdict(context, groups, commits):
                self._step(verdict)
            return self._open()
        if not can_overlap(openings):
            return None
        if snapshot:
            self._mailbox.outbox.settle(self._state.step)
        self._balancer.build_on(tuple(each.kept for each in openings))
        return OverlappedSync(self._mailbox, context, groups, openings, snapshot)

    def _is_free(self, holds: bool) -> bool:
        """See `Opening.is_free`. Only a worker that `holds` the state knows which step is next."""
        plan = self._plan
        context = self._context
        request = self._boundary_request()
        goes_on = plan.holders and plan.train and not plan.hearing
        is_asked = request.pause or request.stop or request.save
        # Siblings and a JointTask's members compute together, and a verified step needs everyone.
        needs_peers = (
            context.mesh.size > 1 or isinstance(context.task, JointTask) or self._verifier.is_on
        )
        # With hidden state, a worker that sits a step out may end it with other weights.
        is_suspect = bool(self._search.findings.all) or (holds and self._search.doubts_update)
        if self._groups.size == 1 or not goes_on or is_asked or needs_peers or is_suspect:
            return False
        step = self._state.step
        return not holds or not (
            self._mailbox.outbox.owes_evaluation
            or (request.hold and context.evaluates_after(step))
            or self._periodic_save_is_due()
            or context.source.ends_after(step)
            or step + 1 in self._spec.config.train.skip_steps
        )

    def _step_beside(self, sync: OverlappedSync) -> Verdict | None:
        """Take the next step while `sync` runs. None, and no step, if the states differ."""
        self._link()
        if sync.is_joiner:
            self._checkpointer.wait_for_copy()
        try:
            sync.start()
            self._begin()
            self._balancer.sit_out(sync.idle)
            verdict = self._step(sync=sync)
        except StatesDiffer:
            self._balancer.sit_out(())
            self._context.attempt = None
            self._context.abandon_step()
            return None
        except GroupBroken:
            sync.break_off()
            raise
        finally:
            sync.close()
        # Not before the step, since a rehearsal takes the place of an interrupted attempt's sums.
        if sync.joiners and not sync.is_joiner:
            self._search.before_step(handing_over=True)
        return verdict

    def _synchronize(self) -> tuple[BoundaryRequest, bool]:
        """Give every member the same state while all stand still. Returns what `_settle` does."""
        plan = self._plan
        self._audit(lone_holder=len(plan.holders) <= 1)
        if not (plan.holders or plan.recovery):
            self._saved_step = self._state.step
        self._share_cursor()
        source = self._context.source
        if self._state.cursor and plan.train and not source.ends_after(self._state.step):
            catch_up_unless_stopped(source, self._mailbox)
        settled = self._settle()
        self._begin()
        return settled

    def _begin(self) -> None:
        """Once this worker has the state."""
        self._mailbox.sends_records = self._is_first
        self._report_share(self._context.leaves_of_step(1))
        self._search.begin(joins=bool(self._plan.holders or self._plan.recovery))

    def _audit(self, lone_holder: bool = False) -> None:
        self._checkpointer.wait_for_copy()  # an audit may replace the state
        audit(self._mailbox, self._context, self._groups, self._plan, lone_holder)

    def _link(self) -> None:
        """Connect NCCL's peers before the first step, and whenever the buckets have changed."""
        groups = self._groups
        trainable = self._context.trainable
        if groups.data is groups.control or groups.size == 1 or self._linked_for == trainable:
            return
        self._mailbox.phases.enter("vote")
        groups.vote(None)  # linking has a short time limit, so nobody may come late
        self._mailbox.phases.enter("form")
        self._context.reducer.link(groups)
        self._mailbox.phases.enter("vote")
        groups.vote(None)  # siblings go into the forward pass together, or not at all
        self._linked_for = trainable

    # Steps

    def _step(self, verdict: Verdict | None = None, sync: OverlappedSync | None = None) -> Verdict:
        """Take a step, or finish the last one with a peer's `verdict`, and record it."""
        finished = train_step(
            self._context,
            self._groups,
            self._balancer,
            boundary_request=self._boundary_request,
            before_commit=self._wait_for_copy,
            verdict=verdict,
            before_vote=sync.confirm if sync else self._copies.wait,
            standing_in=self._verifier.standing,
            after_compute=sync.after_compute if sync else lambda: None,
        )
        verdict = finished.verdict
        self._verifier.note(verdict)
        left_out = verdict.step in self._spec.config.train.skip_steps
        self._mailbox.record(
            StepRecord(
                step=verdict.step,
                generation=verdict.generation,
                row=finished.row,
                samples=0 if left_out else self._context.source.sampler.batch_size(verdict.step),
                seconds=sync.step_s(verdict) if sync else verdict.step_s,
                pause_s=self._mailbox.pause_s,
                complete=not self._context.evaluates_after(verdict.step),
            ),
            proves=not (sync and self._groups.rank in sync.idle),
        )
        self._mailbox.pause_s = self._copy_wait_s
        self._share_cursor()
        return verdict

    def _after_step(self, verdict: Verdict) -> tuple[BoundaryRequest, bool]:
        """Returns the members' request, and whether the step is to be evaluated."""
        self._copies.after_step()
        if verdict.step not in self._spec.config.train.skip_steps:
            self._rebalance(verdict)
        audit_is_due = verdict.step % self._spec.config.faults.audit_every_steps == 0
        if (audit_is_due or verdict.request.audit) and self._groups.size > 1:
            self._audit()
            self._search.findings.suspects_drift = False
        self._search.after_step(self._groups.size)
        return verdict.request, self._context.evaluates_after(verdict.step)

    def _copy_to_memory_if_due(self) -> None:
        """Also at a checkpoint, so that the newest copy is never the older of the two."""
        every = self._spec.config.checkpoint.memory_every_steps
        if not (every and self._copies.are_periodic):
            return
        step = self._state.step
        is_due = step % every == 0 or step == self._saved_step
        if is_due:
            self._settle()
        if is_due or self._copies.lacks_round:  # that is only so after a vote
            self._copies.start(self._state)

    def _share_cursor(self) -> None:
        """Tell the workers that wait to join where the data is, so that they can catch up."""
        if self._is_first and self._state.cursor:
            self._mailbox.own_cursor = (self._state.step, self._state.cursor)

    def _wait_for_copy(self) -> None:
        self._copy_wait_s = self._checkpointer.wait_for_copy()

    def _rebalance(self, verdict: Verdict) -> None:
        leaves = self._context.leaves_of_step(verdict.step)
        if not self._balancer.observe(leaves, verdict.compute_s):
            return
        self._report_share(leaves)
        if self._is_first:
            shares = zip(self._plan.replicas, self._balancer.usual_counts(leaves), strict=True)
            counts = ", ".join(f"worker {r.members[0].id}: {count}" for r, count in shares)
            message = f"Micro-batches are now dealt by speed ({counts})"
            self._mailbox.note(WorkerEvent("rebalance", message))

    def _report_share(self, leaves: int) -> None:
        self._mailbox.update(share=self._balancer.usual_counts(leaves)[self._groups.rank] / leaves)

    # Step boundaries

    def _boundary_request(self) -> BoundaryRequest:
        """What the coordinator wants of this worker at the next boundary."""
        requests = self._mailbox.requests
        unseen = requests.released < StepMark(self._plan.lineage, self._state.step)
        return BoundaryRequest(
            pause=self._mailbox.assignment.directive > Directive.RUN,
            stop=requests.stop,
            hold=self._spec.wait_for_callbacks and unseen,
            save=requests.save,
            audit=self._search.findings.suspects_drift,
        )

    def _settle(self) -> tuple[BoundaryRequest, bool]:
        """Hold a vote that makes the last step final.

        Returns all members' request, and whether any of them still owes that step's evaluation.
        """
        outbox = self._mailbox.outbox
        self._mailbox.phases.enter("vote")
        own = (self._boundary_request(), outbox.owes_evaluation, kept_subtrees(self._context))
        replicas = self._groups.vote(own)
        requests, owed, _ = zip(*(each for replica in replicas for each in replica), strict=True)
        self._balancer.build_on(tuple(kept for (_, _, kept), *_ in replicas))
        outbox.settle(self._state.step)
        return BoundaryRequest.of_all(requests), any(owed)

    def _cross_boundary(self, request: BoundaryRequest, owes_evaluation: bool) -> bool:
        """Evaluate, wait for callbacks and save, as due. False if the generation ends here."""
        began = time.perf_counter()
        step = self._state.step
        if owes_evaluation:
            columns = evaluate_step(self._context, self._groups)
            with self._mailbox.editing_outbox() as outbox:
                outbox.add_evaluation(columns)
                outbox.settle(step)
            self._search.before_step()
        self._pass_on_warnings()
        gates = self._spec.wait_for_callbacks and self._plan.train
        gated = gates and self._context.evaluates_after(step)
        while True:  # callbacks may ask for several checkpoints before they let training go on
            if gated:
                request = self._await_callbacks()
            held = gated and request.hold
            ends_run = request.stop or (self._context.source.ends_after(step) and not held)
            ends_training = ends_run or not self._plan.train
            if ends_run and self._groups.size > 1:
                self._audit()
            requested = request.save > self._served_request
            saves = ends_training or requested or self._periodic_save_is_due()
            if saves or request.pause:
                self._settle()
            if saves:
                self._checkpointer.wait_for_copy()  # a rehearsal may touch the state
                self._search.before_step(handing_over=ends_training)
                self._pass_on_warnings()
                self._save(request.save, ends_training, ends_run)
            if ends_training and not ends_run:  # drained workers leave their shards behind
                self._copies.start(self._state)
                self._copies.wait()
            if ends_training or request.pause or not held:
                self._mailbox.pause_s += time.perf_counter() - began
                return not (ends_training or request.pause)

    def _pass_on_warnings(self) -> None:
        for warning in self._new_warnings() + self._search.findings.new():
            self._mailbox.note(WorkerEvent("warning", warning, step=self._state.step))

    def _await_callbacks(self) -> BoundaryRequest:
        """Wait until the callbacks have seen the evaluation, or something else is asked."""

        def woken() -> bool:
            request = self._boundary_request()
            leaves = request.pause or request.stop or self._mailbox.assignment.plan is None
            return not request.hold or leaves or request.save > self._served_request

        self._mailbox.phases.enter("callbacks")
        self._mailbox.update()  # sends the evaluation's record at once
        self._mailbox.wait_until(woken)
        return self._settle()[0]

    def _periodic_save_is_due(self) -> bool:
        every = self._spec.config.checkpoint.every_steps
        step = self._state.step
        return every is not None and step % every == 0 and step not in (0, self._saved_step)

    def _save(self, request: int, ends_generation: bool, ends_run: bool) -> None:
        self._served_request = max(self._served_request, request)
        self._saved_step = self._state.step
        self._saves += 1
        part = CheckpointPart(
            name=CheckpointId(self._plan.generation, self._saves, self._state.step),
            lineage=self._plan.lineage,
            position=self._context.mesh.position,
            request=request,
            ends_generation=ends_generation,
            ends_run=ends_run,
            is_last_step=self._context.source.ends_after(self._state.step),
        )
        self._checkpointer.save(part, self._groups)
