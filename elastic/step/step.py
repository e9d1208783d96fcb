"""A step. The same function runs on one worker as on a hundred."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch

from elastic.comm.team import Team
from elastic.errors import TaskError
from elastic.seeds import seed_all
from elastic.step.clip import chunk_norm, clip_factor, read_norm
from elastic.step.compute import compute
from elastic.step.dealing import Dealer
from elastic.step.learner import Learner
from elastic.step.stopwatch import Stopwatch
from elastic.step.vote import Ballot, Verdict, Wish, count
from elastic.task import overrides


def decide_step(learner: Learner, team: Team, dealer: Dealer, wish: Callable[[], Wish]) -> Verdict:
    """Compute, reduce and vote. Nothing of the training state changes until `apply_verdict`."""
    step, began = learner.step + 1, time.perf_counter()
    gradients, norm_type = learner.gradients, learner.config.train.clip_norm_type
    shares = dealer.shares(learner.leaves(learner.feed.order.micro_batches(step)))
    learner.drop_held()
    learner.feed.announce(step)

    # 1. Compute this worker's micro-batches. Buckets start to go out during the last backward.
    stopwatch = Stopwatch(learner.mesh.device)
    computed = compute(learner, team, step, shares)
    stopwatch.stop()

    # 2. Reduce, bucket by bucket, in an order that follows from the model alone.
    learner.pulse.enter("reduce")
    gradients.reduce()

    # 3. Make sure that the reduction has truly ended, so that nothing queues up behind a stuck
    #    one. Then take this worker's part of the norm.
    team.data.confirm()
    chunks = gradients.totals()[team.rank :: team.size]
    norms = [chunk_norm(chunk, norm_type) for chunk, _ in chunks]
    parts = [
        part
        for norm, (chunk, counted) in zip(norms, chunks, strict=True)
        if not math.isfinite(part := read_norm(norm, chunk, norm_type)) or counted
    ]

    # 4. Vote. If anybody sees it end, everybody holds the right gradient.
    tallies = {index: outcome.read() for index, outcome in computed.outcomes.items()}
    used = 0
    for index, tally in tallies.items():
        used |= computed.used[index] if tally.weight else 0
    buffers = None
    if computed.buffers is not None:
        buffers = learner.buffers.changes(computed.buffers) if tallies[0].weight else {}
    ballot = Ballot(
        tallies=tallies if learner.mesh.tensor_rank == 0 else {},
        used=used,
        norms=parts,
        buffers=buffers,
        redo=gradients.arrived_twice,
        compute_s=stopwatch.seconds(),
        step_s=time.perf_counter() - began,
        time=time.time(),
        wish=wish(),
    )
    learner.held, learner.attempt = (team.generation, step), None
    learner.pulse.enter("vote")
    verdict = count(team.generation, step, team.vote(ballot), learner.loss_scale.scale, norm_type)
    if verdict.redo:
        gradients.streaming = gradients.arrived_twice = False
        return decide_step(learner, team, dealer, wish)
    return verdict


def apply_verdict(learner: Learner, verdict: Verdict) -> dict[str, Any]:
    """Finish the step with the gradient that this worker holds. Returns its row of the history."""
    learner.pulse.enter("update")
    row = {
        "step": verdict.step,
        "epoch": learner.feed.order.epoch(verdict.step),
        "loss": verdict.tally.loss,
        "grad_norm": verdict.norm,
        "lr": learner.optimizers.lr,
        "skipped": verdict.skipped,
        "workers": verdict.workers,
        "time": verdict.time,
        **verdict.tally.metrics,
    }
    if verdict.skipped:
        _skip(learner, verdict)
    else:
        _update(learner, verdict)
    learner.step, learner.verdict, learner.held = verdict.step, verdict, None
    return row


def _update(learner: Learner, verdict: Verdict) -> None:
    train = learner.config.train

    # 5. Unscale, normalise and clip by the mesh-global norm in one pass; then clip by value.
    #    Each gradient is touched once, however many optimizers there are.
    clipped = clip_factor(verdict.norm, train.clip_norm)
    factor = clipped / verdict.tally.weight / learner.loss_scale.scale
    for chunk, _ in learner.gradients.totals():
        chunk.mul_(factor)
        if train.clip_value is not None:
            chunk.clamp_(-train.clip_value, train.clip_value)

    # 6. Step the optimizers, then the schedulers and the loss scale.
    seed_all(learner.config.run.seed, "update", verdict.step)
    learner.gradients.attach(verdict.used)
    learner.optimizers.step()
    learner.clear_gradients()
    learner.loss_scale.advance()
    learner.skips = 0
    learner.buffers.apply(verdict.buffers[learner.mesh.tensor_rank])
    if custom := overrides(learner.task, "after_update"):
        with torch.no_grad():
            learner.task.after_update(learner.model)
    learner.anatomy.check(verdict.step)
    if custom:
        learner.refresh()


def _skip(learner: Learner, verdict: Verdict) -> None:
    learner.clear_gradients()
    if not (verdict.overflow and learner.loss_scale.scale > 1):
        learner.skips += 1
    if verdict.overflow:
        learner.loss_scale.back_off()
    if learner.skips >= learner.config.train.max_skipped_steps:
        cause = (
            f"the gradient was not finite (NaN or infinity; the loss is {verdict.tally.loss}). "
            "Check the data, lower the learning rate, or use bf16 rather than fp16"
            if verdict.overflow
            else "every micro-batch had a Loss.weight of 0. Check the labels"
        )
        raise TaskError(
            f"{learner.skips} steps in a row were skipped, up to step {verdict.step}: {cause}. "
            "The limit is train.max_skipped_steps."
        )
