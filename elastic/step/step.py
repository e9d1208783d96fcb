"""One training step. The same function runs on one worker as on a hundred.

A step is a transaction. Until its vote has ended it changes nothing in the training state, so a
broken group can interrupt it anywhere, and `StepContext.abandon_step` leaves no trace. A vote ends
for one worker only if all have entered it with the whole reduced gradient. From there on each
worker commits by itself, to the same bits as the others.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from elastic.comm.generation import GenerationGroups
from elastic.data.iterables import REPEATABLE
from elastic.errors import TaskError
from elastic.state.readback import upload
from elastic.state.write_watch import explaining_broken_marks
from elastic.step.advice import advise
from elastic.step.ballot import fill_in
from elastic.step.checks import Disagreement, Standing
from elastic.step.clip import clip_factor, scale_and_clamp
from elastic.step.compute import compute
from elastic.step.context import StepContext
from elastic.step.cross_check import CrossCheck
from elastic.step.joint import prepare_joint
from elastic.step.load_balance import LoadBalancer
from elastic.step.loss_stats import scalars
from elastic.step.patch_transfer import share_patches
from elastic.step.stopwatch import Stopwatch
from elastic.step.sums import Sums
from elastic.step.vote import Ballot, BoundaryRequest, Verdict, count_ballots
from elastic.task import Loss, StepSums, overrides, showing
from elastic.util.seeds import seed_all


@dataclass(frozen=True)
class FinishedStep:
    verdict: Verdict
    row: dict[str, Any]
    """The step's row of the history."""


def train_step(
    context: StepContext,
    groups: GenerationGroups,
    balancer: LoadBalancer,
    boundary_request: Callable[[], BoundaryRequest],
    before_commit: Callable[[], None],
    verdict: Verdict | None = None,
    before_vote: Callable[[], None] = lambda: None,
    standing_in: Callable[[int], Standing | None] = lambda step: None,
    after_compute: Callable[[], None] = lambda: None,
) -> FinishedStep:
    """Take the next step. All members call it together, on their training threads.

    It raises `GroupBroken`, with the state unchanged, if a peer is lost before the vote ends.
    A worker that missed only the vote's end calls it again, alone, with a peer's `verdict`.
    A step for which `standing_in` gives a value is verified, and may raise `Disagreement`.
    """
    state = context.state
    train = context.config.train
    step = state.step + 1
    context.prepare_next_step()
    data = context.source.sampler.end(step)

    while verdict is None or verdict.redo:
        began = time.perf_counter()
        context.drop_held()
        standing = standing_in(step)
        if step in train.skip_steps:
            before_vote()
            verdict = _vote(context, groups, Ballot.blank(boundary_request()))
            break
        shares = balancer.shares(context.leaves_of_step(step))

        # 1. Compute this worker's micro-batches. Buckets start to go out during the last backward.
        #    A JointTask's members first exchange their embeddings. On a verified step, each
        #    worker then computes one of another's micro-batches too.
        check = CrossCheck(context, groups, step, shares) if standing else None
        context.note_versions()
        joint = prepare_joint(context, groups, step, shares[groups.rank], for_any_share=bool(check))
        stopwatch = Stopwatch(context.mesh.device)
        watching = check.around_backward if check else None
        attempt = compute(context, groups, step, shares, joint, watching)
        stopwatch.stop()
        if check:
            check.compute_other(joint)
        after_compute()

        # 2. Reduce the gradients, bucket by bucket, in an order that follows from the model alone.
        context.phases.enter("reduce")
        context.reducer.finish(groups, shares)

        # 3. Take this worker's part of the mesh-global norm, and wait for the device.
        ballot, own_patches = fill_in(context, groups, attempt)
        _check_watched_buffers(context, step)

        # 4. Vote. If any member sees the vote end, every member holds the right gradient.
        ballot = ballot._replace(
            data=data.digests,
            compute_s=stopwatch.seconds(),
            step_s=time.perf_counter() - began,
            time=time.time(),
            request=boundary_request(),
        )
        if check and standing:
            ballot = ballot._replace(check=check.check(standing))
        before_vote()
        verdict = _vote(context, groups, ballot)
        if verdict.redo:
            context.gradients.stop_streaming()
        elif any(verdict.patches) and not verdict.skipped:
            _hold_patches(context, groups, verdict, own_patches)

    if verdict.disputed:
        raise TaskError(
            f"{verdict.disputed} differs between workers, by step {step}. {REPEATABLE}."
        )
    if verdict.check and verdict.check.conflicts:
        context.drop_held()
        raise Disagreement(verdict.check.conflicts)
    before_commit()
    context.phases.enter("update")
    row = _history_row(context, verdict, data.columns)
    schedules = state.optimizers.schedules
    due = schedules.due(0 if verdict.skipped else verdict.stepping, context.intervals_ending(step))
    if verdict.skipped:
        _require_progress(context, verdict)
    else:
        schedules.require_metrics(due, row)
    context.is_sound = False
    context.switches = []
    collectives = context.mesh.collectives()
    seed_all(context.config.run.seed, "update", step)
    schedules.follow_evaluation()
    row["lr"] = state.optimizers.lr
    if verdict.skipped:
        _skip(context, verdict)
        schedules.advance(due, {})
    else:
        # 5. Unscale once, normalise and clip by the mesh-global norm, all in one pass over each
        #    gradient, however many optimizers there are. Then clip by value.
        clipped = clip_factor(verdict.norm, train.clip_norm)
        factor = clipped / verdict.stats.weight / state.loss_scale.scale
        scale_and_clamp([each for each, _ in context.gradients.totals()], factor, train.clip_value)

        # 6. Step the optimizers, the schedulers and the loss scale.
        context.gradients.attach(verdict.used)
        state.optimizers.step(verdict.stepping)
        schedules.advance(due, row)
        state.clear_gradients()
        state.loss_scale.advance()
        state.skips = 0
        tensor_rank = context.mesh.tensor_rank
        patches = zip(verdict.patches[tensor_rank], context.held_patches, strict=True)
        state.buffers.apply(verdict.buffers[tensor_rank], patches)
        advise(context, groups, verdict)
        row = _after_update(context, verdict, row)

    state.step = step
    state.cursor = data.cursor
    context.source.sampler.follow(step, data.cursor)
    context.last_verdict = verdict
    context.held = None
    context.held_patches = []
    context.scores = {}
    context.update_was_collective = context.mesh.collectives() > collectives
    context.is_sound = True
    return FinishedStep(verdict, row)


def _check_watched_buffers(context: StepContext, step: int) -> None:
    """Now and then, look for the one kind of write that a `WriteWatch` cannot see."""
    is_due = step % context.config.faults.audit_every_steps == 0 or context.source.ends_after(step)
    if is_due and (key := context.state.buffers.written_unseen()):
        context.is_sound = False
        raise TaskError(
            f"By step {step}, the buffer {key} was written through an address that was taken in "
            "an earlier step, as by a kept DLPack view or a CUDA graph. Such writes reach no other "
            "worker, and checkpoints since the last audit may hold them. Call the buffer's "
            "data_ptr() before each such write."
        )


def _vote(context: StepContext, groups: GenerationGroups, ballot: Ballot) -> Verdict:
    step = context.state.step + 1
    context.held = (groups.generation, step)
    context.attempt = None
    context.phases.enter("vote")
    return count_ballots(
        groups.vote(ballot),
        generation=groups.generation,
        step=step,
        loss_scale=context.state.loss_scale.scale,
        norm_type=context.config.train.clip_norm_type,
    )


def _hold_patches(
    context: StepContext, groups: GenerationGroups, verdict: Verdict, own: list[torch.Tensor]
) -> None:
    """Where large buffers have changed, the step ends with a second vote.

    Nobody commits before that, so a worker that is given the verdict holds the patches too.
    """
    context.phases.enter("reduce")
    context.held_patches = share_patches(context.mesh, groups, verdict, own)
    context.phases.enter("vote")
    groups.vote(None)


def _history_row(context: StepContext, verdict: Verdict, data: dict[str, float]) -> dict[str, Any]:
    if taken := data.keys() & verdict.stats.metrics.keys():
        raise TaskError(f"Loss.metrics has the key {min(taken)!r}, a Mixture's column. Rename it.")
    if verdict.check and verdict.check.agreed:
        if "verified" in verdict.stats.metrics:
            raise TaskError(
                "Loss.metrics has the key 'verified', a column of faults.verify_every_steps. "
                "Rename it."
            )
        data = data | {"verified": float(verdict.check.agreed)}
    return {
        "step": verdict.step,
        "epoch": context.source.sampler.epoch(verdict.step),
        "loss": verdict.stats.loss,
        "grad_norm": verdict.norm,
        "lr": None,  # known once the schedules have followed the last evaluation
        "skipped": verdict.skipped,
        "workers": verdict.workers,
        "time": verdict.time,
        **verdict.stats.metrics,
        **data,
    }


def call_after_update(context: StepContext, sums: Sums) -> dict[str, float]:
    """Returns the metrics of the `Loss` that `after_update` has returned, if it has."""
    task = context.task
    # Copies, since the verdict may yet go to a peer.
    copies = StepSums({key: upload(each, context.mesh.device) for key, each in sums.items()})
    with (
        torch.no_grad(),
        showing(task, replace(task.progress, sums=copies)),
        explaining_broken_marks(),
    ):
        returned = task.after_update(context.state.model)
    metrics = returned.metrics if isinstance(returned, Loss) else None
    return scalars(metrics or {}, "after_update()'s Loss.metrics")


def _after_update(context: StepContext, verdict: Verdict, row: dict[str, Any]) -> dict[str, Any]:
    """Returns the step's `row`, with what `after_update` adds to it."""
    custom = overrides(context.task, "after_update")
    added = call_after_update(context, verdict.sums) if custom else {}
    if taken := added.keys() & row.keys():
        raise TaskError(
            f"after_update() gives the metric {min(taken)!r}, which the step already has. "
            "Rename it."
        )
    context.structure.check(verdict.step)
    if custom:
        context.refresh()
    return row | added


def _skip(context: StepContext, verdict: Verdict) -> None:
    state = context.state
    state.clear_gradients()
    if verdict.step in context.config.train.skip_steps:
        return
    state.skips += _counts_as_skip(context, verdict)
    if verdict.overflow:
        state.loss_scale.back_off()


def _counts_as_skip(context: StepContext, verdict: Verdict) -> bool:
    """An overflow that a lower loss scale may cure is routine, and does not count."""
    return not (verdict.overflow and context.state.loss_scale.scale > 1)


def _require_progress(context: StepContext, verdict: Verdict) -> None:
    train = context.config.train
    skips = context.state.skips + _counts_as_skip(context, verdict)
    if skips >= train.max_skipped_steps and verdict.step not in train.skip_steps:
        cause = (
            f"the gradient was not finite (NaN or infinity; the loss is {verdict.stats.loss}). "
            "Check the data, lower the learning rate, or use bf16 rather than fp16"
            if verdict.overflow
            else "every micro-batch had a Loss.weight of 0. Check the labels"
        )
        raise TaskError(
            f"{skips} steps in a row were skipped, up to step {verdict.step}: {cause}. "
            "The limit is train.max_skipped_steps."
        )
