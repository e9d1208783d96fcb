"""Forward and backward over this worker's micro-batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from elastic.comm.generation import GenerationGroups
from elastic.data.batches import to_device
from elastic.data.source import MicroBatchId
from elastic.errors import TaskError
from elastic.step.context import StepContext
from elastic.step.loss_stats import Attempt, PendingLoss, checked_loss
from elastic.step.loss_weight import Number, split
from elastic.step.precision import autocast
from elastic.step.reduce.buckets import Bucket

_GUESSED_STEPS = 64


def compute(
    context: StepContext, groups: GenerationGroups, step: int, shares: tuple[range, ...]
) -> Attempt:
    """Add the gradients of this replica's share of the leaves to `context.gradients`."""
    share = shares[groups.rank]
    earlier = context.attempt
    kept = context.gradients.begin(share, shares[-1].stop, again=earlier is not None)
    context.reducer.begin()
    attempt = context.attempt = earlier.only(kept) if earlier else Attempt()
    leaves = [leaf for leaf in share if leaf not in kept]
    count = context.source.sampler.micro_batches(step)
    wanted = micro_batch_ids(context, step, leaves, count, training=True)
    send_early = partial(context.reducer.send_early, groups, shares) if groups.size > 1 else None
    context.note_versions()
    for leaf, index, loss in forward_passes(context, leaves, wanted, _guess_next(context, wanted)):
        used = add_gradient(context, leaf, loss, send_early if leaf == share[-1] else None)
        if index is not None:
            attempt.losses[index] = loss.detached()
            attempt.used[index] = used
        if index == 0:
            attempt.buffers = context.state.buffers.copy()
        if context.mesh.size == 1:  # on a mesh, leaving early would strand the siblings
            groups.control.check()
    _check_parameters(context)
    context.versions = {}
    return attempt


def micro_batch_ids(
    context: StepContext, step: int, leaves: Sequence[int], count: int, training: bool
) -> list[MicroBatchId]:
    """This worker's micro-batch of each leaf.

    Where a leaf reaches past the step's `count` micro-batches, the last one stands in: all shard
    ranks must run the model.
    """
    mesh = context.mesh
    return [
        MicroBatchId(step, min(leaf * mesh.shard + mesh.shard_rank, count - 1), training)
        for leaf in leaves
    ]


def forward_passes(
    context: StepContext,
    leaves: Sequence[int],
    wanted: list[MicroBatchId],
    then: Iterable[MicroBatchId] = (),
) -> Iterator[tuple[int, int | None, PendingLoss]]:
    """Yields (leaf, micro-batch's index, loss). A stand-in has no index, and weighs nothing.

    The model's buffers are put back before each next pass. `then` is what to prefetch afterwards.
    """
    mesh = context.mesh
    batches = context.loader.batches(wanted, then)
    for leaf, batch_id in zip(leaves, wanted, strict=True):
        context.phases.enter("load")
        batch, samples = next(batches)
        context.phases.enter("compute" if batch_id.training else "evaluate")
        loss = forward(context, batch_id, batch, samples)
        if batch_id.micro_batch == leaf * mesh.shard + mesh.shard_rank:
            yield leaf, batch_id.micro_batch, loss
        else:
            yield leaf, None, loss._replace(weight=0.0)
        context.state.buffers.restore()


def forward(context: StepContext, batch_id: MicroBatchId, batch: Any, samples: int) -> PendingLoss:
    """`Task.loss` for one micro-batch of so many `samples`, under its seed."""
    config = context.config
    device = context.mesh.device
    if device.type != "cpu":
        batch = to_device(batch, device)
    batch_id.seed(config.run.seed, "loss")
    sharded = context.sharding.forward_pass() if context.sharding else nullcontext()
    with autocast(config.train.precision, device), sharded:
        return checked_loss(context.task.loss(context.state.model, batch), samples)


def add_gradient(
    context: StepContext, leaf: int, loss: PendingLoss, on_full: Callable[[Bucket], None] | None
) -> int:
    """Returns the bits of the parameters that the leaf used."""
    factor, power = split(loss.weight)
    backward = partial(run_backward, context, loss, factor)
    sharding = context.sharding
    if sharding:
        power = sharding.begin_leaf(power)
    used = context.gradients.add(leaf, power, backward, context.read_gradient, on_full)
    return used & ~sharding.unused_bits(context.gradients.slots) if sharding else used


def run_backward(context: StepContext, loss: PendingLoss, factor: Number) -> None:
    """Backward of the scaled loss times `factor`. Shard ranks run it even for a factor of 0."""
    collective = context.mesh.shard > 1
    if loss.value.requires_grad:
        if collective or isinstance(factor, torch.Tensor) or factor:
            scale = factor * context.state.loss_scale.scale
            unit = not isinstance(scale, torch.Tensor) and scale == 1
            # Any loss scale fits in float32.
            value = loss.value.to(torch.promote_types(loss.value.dtype, torch.float32))
            (value if unit else value * scale).backward()
    elif collective or float(factor):
        raise TaskError(
            "loss() returned a value that depends on no trainable parameter. Look for .detach(), "
            ".item() or no_grad() on its way. A micro-batch with nothing to learn from can "
            "return Loss(value, weight=0); on a mesh it must still run the model."
        )


def _guess_next(context: StepContext, wanted: list[MicroBatchId]) -> Iterator[MicroBatchId]:
    """What to prefetch: the next steps most likely give this worker the same micro-batches."""
    finished = context.state.step
    for step in range(finished + 2, finished + _GUESSED_STEPS + 1):
        if context.source.ends_after(step - 1) or not context.source.sampler.is_ready(step):
            return
        if step in context.config.train.skip_steps:
            continue
        count = context.source.sampler.micro_batches(step)
        yield from (each._replace(step=step) for each in wanted if each.micro_batch < count)


def _check_parameters(context: StepContext) -> None:
    """`loss()` runs for other micro-batches on each worker, so it must change no parameter."""
    if name := context.changed_parameter():
        raise TaskError(
            f"loss() changed the parameter {name} in place, so the workers' weights would "
            "drift apart. Change weights in after_update() instead."
        )
    parameters = context.state.optimizers.parameters.items()
    for (name, parameter), trainable in zip(parameters, context.trainable, strict=True):
        if not trainable and parameter.grad is not None:
            raise TaskError(
                f"loss() thawed {name}, whose gradient the workers would not reduce in this step. "
                "Call requires_grad_() in after_update() instead."
            )
