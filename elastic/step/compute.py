"""Forward and backward over this worker's micro-batches."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import torch

from elastic.comm.generation import GenerationGroups
from elastic.data.batches import to_device
from elastic.data.source import MicroBatchId
from elastic.errors import TaskError
from elastic.step.context import StepContext
from elastic.step.loss_stats import Computed, PendingLoss, checked_loss
from elastic.step.loss_weight import Number, split
from elastic.step.precision import autocast


def micro_batch_ids(
    context: StepContext, step: int, share: Sequence[int], count: int, training: bool
) -> list[MicroBatchId]:
    """This worker's micro-batch of each leaf. Past the last of `count`, that one stands in."""
    shard, rank = context.mesh.shard, context.mesh.shard_rank
    return [MicroBatchId(step, min(leaf * shard + rank, count - 1), training) for leaf in share]


def forward_passes(
    context: StepContext,
    share: Sequence[int],
    wanted: list[MicroBatchId],
    then: Iterable[MicroBatchId] = (),
) -> Iterator[tuple[int, int | None, PendingLoss]]:
    """(leaf, micro-batch, outcome) for each leaf. A stand-in has no number, and weighs nothing.

    The module buffers are put back before the next one.
    """
    mesh, config = context.mesh, context.config
    batches = context.loader.batches(wanted, then)
    for leaf, batch_id in zip(share, wanted, strict=True):
        context.phases.enter("load")
        batch, samples = next(batches)
        context.phases.enter("compute" if batch_id.training else "evaluate")
        if mesh.device.type != "cpu":
            batch = to_device(batch, mesh.device)
        batch_id.seed(config.run.seed, "loss")
        sharded = context.sharding.forward_pass() if context.sharding else nullcontext()
        with autocast(config.train.precision, mesh.device), sharded:
            outcome = checked_loss(context.task.loss(context.model, batch), samples)
        if batch_id.micro_batch == leaf * mesh.shard + mesh.shard_rank:
            yield leaf, batch_id.micro_batch, outcome
        else:
            yield leaf, None, outcome._replace(weight=0.0)
        context.buffers.restore()


def compute(
    context: StepContext, groups: GenerationGroups, step: int, shares: tuple[range, ...]
) -> Computed:
    sampler, earlier = context.source.sampler, context.attempt
    kept = context.gradients.begin(groups, shares, again=earlier is not None)
    computed = context.attempt = earlier.only(kept) if earlier else Computed()
    share = [leaf for leaf in shares[groups.rank] if leaf not in kept]
    wanted = micro_batch_ids(context, step, share, sampler.micro_batches(step), True)
    versions = _versions(context)
    for leaf, index, outcome in forward_passes(context, share, wanted, _guess(context, wanted)):
        used = _add_gradient(context, leaf, outcome)
        if index is not None:
            computed.outcomes[index], computed.used[index] = outcome.detached(), used
        if index == 0:
            computed.buffers = context.buffers.copy()
        if context.mesh.size == 1:  # on a mesh the siblings would be left in a collective
            groups.control.check()
    if (now := _versions(context)) != versions:
        name = next(n for n, a, b in zip(context.parameters, versions, now, strict=True) if a != b)
        raise TaskError(
            f"loss() changed the parameter {name} in place, so the workers' weights would "
            "drift apart. Change weights in after_update() instead."
        )
    if name := context.thawed():
        raise TaskError(
            f"loss() thawed {name}, whose gradient the workers would not reduce in this step. "
            "Call requires_grad_() in after_update() instead."
        )
    return computed


def _add_gradient(context: StepContext, leaf: int, outcome: PendingLoss) -> int:
    factor, power = split(outcome.weight)
    backward = partial(run_backward, context, outcome, factor)
    if context.sharding is None:
        return context.gradients.add(leaf, power, backward, context.read_gradient)
    power = context.sharding.begin_leaf(power)
    used = context.gradients.add(leaf, power, backward, context.read_gradient)
    return used & ~context.sharding.unused_bits(context.gradients.slots)


def run_backward(context: StepContext, outcome: PendingLoss, factor: Number) -> None:
    collective = context.mesh.shard > 1
    if outcome.loss.requires_grad:
        if collective or isinstance(factor, torch.Tensor) or factor:
            scale = factor * context.loss_scale.scale
            unit = not isinstance(scale, torch.Tensor) and scale == 1
            # In at least float32, where any loss scale fits.
            loss = outcome.loss.to(torch.promote_types(outcome.loss.dtype, torch.float32))
            (loss if unit else loss * scale).backward()
    elif collective or float(factor):
        raise TaskError(
            "loss() returned a value that depends on no trainable parameter. Look for .detach(), "
            ".item() or no_grad() on its way. A micro-batch with nothing to learn from can "
            "return Loss(value, weight=0); on a mesh it must still run the model."
        )


def _guess(context: StepContext, wanted: list[MicroBatchId]) -> Iterator[MicroBatchId]:
    """The next steps most likely deal this worker the same micro-batches."""
    for step in range(context.step + 2, min(context.step + 64, context.source.total_steps) + 1):
        count = context.source.sampler.micro_batches(step)
        yield from (p._replace(step=step) for p in wanted if p.micro_batch < count)


def _versions(context: StepContext) -> list[int]:
    return [parameter._version for parameter in context.parameters.values()]
