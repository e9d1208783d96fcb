"""A step. The same function runs on one worker as on a hundred."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from elastic.comm.generation import GenerationGroups
from elastic.errors import TaskError
from elastic.step.clip import chunk_norm, clip_factor, read_norm
from elastic.step.compute import compute
from elastic.step.context import StepContext
from elastic.step.load_balance import LoadBalancer
from elastic.step.stopwatch import Stopwatch
from elastic.step.vote import Ballot, BoundaryRequest, Verdict, count
from elastic.task import overrides
from elastic.util.seeds import seed_all


def prepare_step(
    context: StepContext,
    groups: GenerationGroups,
    balancer: LoadBalancer,
    request: Callable[[], BoundaryRequest],
) -> Verdict:
    """Compute, reduce and vote. Nothing of the training state changes until `commit_step`."""
    step, began = context.step + 1, time.perf_counter()
    gradients, norm_type = context.gradients, context.config.train.clip_norm_type
    shares = balancer.shares(context.leaves(context.source.sampler.micro_batches(step)))
    context.drop_held()
    context.source.announce(step)

    # 1. Compute this worker's micro-batches. Buckets start to go out during the last backward.
    stopwatch = Stopwatch(context.mesh.device)
    computed = compute(context, groups, step, shares)
    stopwatch.stop()

    # 2. Reduce, bucket by bucket, in an order that follows from the model alone.
    context.phases.enter("reduce")
    gradients.reduce()

    # 3. Make sure that the reduction has truly ended, so that nothing queues up behind a stuck
    #    one. Then take this worker's part of the norm.
    groups.data.confirm()
    chunks = gradients.totals()[groups.rank :: groups.size]
    norms = [chunk_norm(chunk, norm_type) for chunk, _ in chunks]
    parts = [
        part
        for norm, (chunk, counted) in zip(norms, chunks, strict=True)
        if not math.isfinite(part := read_norm(norm, chunk, norm_type)) or counted
    ]

    # 4. Vote. If anybody sees it end, everybody holds the right gradient.
    losses = {index: outcome.read() for index, outcome in computed.outcomes.items()}
    used = 0
    for index, stats in losses.items():
        used |= computed.used[index] if stats.weight else 0
    buffers = None
    if computed.buffers is not None:
        buffers = context.buffers.changes(computed.buffers) if losses[0].weight else {}
    ballot = Ballot(
        losses=losses if context.mesh.tensor_rank == 0 else {},
        used=used,
        norms=parts,
        buffers=buffers,
        redo=gradients.arrived_twice,
        compute_s=stopwatch.seconds(),
        step_s=time.perf_counter() - began,
        time=time.time(),
        request=request(),
    )
    context.held, context.attempt = (groups.generation, step), None
    context.phases.enter("vote")
    verdict = count(
        groups.generation, step, groups.vote(ballot), context.loss_scale.scale, norm_type
    )
    if verdict.redo:
        gradients.streaming = gradients.arrived_twice = False
        return prepare_step(context, groups, balancer, request)
    return verdict


def commit_step(context: StepContext, verdict: Verdict) -> dict[str, Any]:
    """Finish the step with the gradient that this worker holds. Returns its row of the history."""
    context.phases.enter("update")
    row = {
        "step": verdict.step,
        "epoch": context.source.sampler.epoch(verdict.step),
        "loss": verdict.stats.loss,
        "grad_norm": verdict.norm,
        "lr": context.optimizers.lr,
        "skipped": verdict.skipped,
        "workers": verdict.workers,
        "time": verdict.time,
        **verdict.stats.metrics,
    }
    if verdict.skipped:
        _skip(context, verdict)
    else:
        _update(context, verdict)
    context.step, context.verdict, context.held = verdict.step, verdict, None
    return row


def _update(context: StepContext, verdict: Verdict) -> None:
    train = context.config.train

    # 5. Unscale, normalise and clip by the mesh-global norm in one pass; then clip by value.
    #    Each gradient is touched once, however many optimizers there are.
    clipped = clip_factor(verdict.norm, train.clip_norm)
    factor = clipped / verdict.stats.weight / context.loss_scale.scale
    for chunk, _ in context.gradients.totals():
        chunk.mul_(factor)
        if train.clip_value is not None:
            chunk.clamp_(-train.clip_value, train.clip_value)

    # 6. Step the optimizers, then the schedulers and the loss scale.
    seed_all(context.config.run.seed, "update", verdict.step)
    context.gradients.attach(verdict.used)
    context.optimizers.step()
    context.clear_gradients()
    context.loss_scale.advance()
    context.skips = 0
    context.buffers.apply(verdict.buffers[context.mesh.tensor_rank])
    if custom := overrides(context.task, "after_update"):
        with torch.no_grad():
            context.task.after_update(context.model)
    context.anatomy.check(verdict.step)
    if custom:
        context.refresh()


def _skip(context: StepContext, verdict: Verdict) -> None:
    context.clear_gradients()
    if not (verdict.overflow and context.loss_scale.scale > 1):
        context.skips += 1
    if verdict.overflow:
        context.loss_scale.back_off()
    if context.skips >= context.config.train.max_skipped_steps:
        cause = (
            f"the gradient was not finite (NaN or infinity; the loss is {verdict.stats.loss}). "
            "Check the data, lower the learning rate, or use bf16 rather than fp16"
            if verdict.overflow
            else "every micro-batch had a Loss.weight of 0. Check the labels"
        )
        raise TaskError(
            f"{context.skips} steps in a row were skipped, up to step {verdict.step}: {cause}. "
            "The limit is train.max_skipped_steps."
        )
