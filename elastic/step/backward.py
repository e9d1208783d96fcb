"""From a micro-batch's loss, or its loss for each optimizer, to its gradient in the buckets."""

from collections.abc import Callable
from functools import partial

import torch

from elastic.errors import TaskError
from elastic.state.optimizers import EVERY
from elastic.step.context import StepContext
from elastic.step.loss_stats import PendingLoss
from elastic.step.loss_weight import Number, split
from elastic.step.reduce.buckets import Bucket
from elastic.step.reduce.shares import Share


def add_gradient(
    context: StepContext,
    leaf: int | None,
    loss: PendingLoss,
    on_full: Callable[[Bucket], None] | None,
) -> int:
    """Returns the bits of the parameters that the leaf used. It uses up `loss.terms`.

    With no `leaf`, the gradient is added nowhere. Each loss of a list has a whole backward pass,
    of which only its optimizer's part is kept. Autograd's `inputs=` would spare the rest, but not
    under FSDP2 or reentrant checkpointing.
    """
    gradients = context.gradients
    sharding = context.sharding
    factor, power = split(loss.weight)
    gradients.begin_leaf(leaf, power if context.mesh.shard == 1 else 1.0, on_full)
    used = 0
    for term, wanted in zip(loss.terms, _wanted(context, loss), strict=True):
        if sharding:
            sharding.begin_backward(power)
            if loss.is_list and term is not None:
                sharding.gather_again()
        backward = partial(_run_backward, context, term, factor, loss.is_list)
        reached = gradients.add(wanted, backward, context.read_gradient)
        used |= reached & ~sharding.unused_bits(gradients.slots) if sharding else reached
        if loss.is_list:
            gradients.drop_unwanted()
    loss.terms.clear()  # frees a retained graph before the next forward pass
    return used


def take_gradient(context: StepContext, loss: PendingLoss) -> int:
    """Outside a step: `add_gradient` for this micro-batch alone, into `gradients.totals()`."""
    context.gradients.begin(Share(((0, 1),)), 1, again=False)
    used = add_gradient(context, 0, loss, on_full=None)
    context.gradients.finish()
    return used


def scaled(context: StepContext, term: torch.Tensor, factor: Number = 1.0) -> torch.Tensor:
    """`term` times `factor` and the loss scale."""
    loss_scale = context.state.loss_scale.scale
    scale = factor if loss_scale == 1 else factor * loss_scale
    value = term.to(torch.promote_types(term.dtype, torch.float32))  # any loss scale fits there
    return value if not isinstance(scale, torch.Tensor) and scale == 1 else value * scale


def _wanted(context: StepContext, loss: PendingLoss) -> list[int]:
    """The bits of the parameters that each term is for."""
    owned = context.bits_by_optimizer
    if len(owned) > 1 and context.mesh.shard > 1:
        least, most = context.mesh.extremes([len(loss.terms)])
        if least != most:
            raise TaskError(
                "loss() returned a list for one micro-batch of a step, and one loss for another. "
                "With mesh.shard above 1, always return a list."
            )
    if not loss.is_list:
        return [EVERY]
    if sum(map(int.bit_count, owned)) > sum(context.trainable):
        names = [name for own in context.state.optimizers.names_by_optimizer() for name in own]
        raise TaskError(
            f"{min(name for name in names if names.count(name) > 1)} is in two optimizers, and "
            "has one gradient, so they cannot have a loss each. Give the shared parameters to one "
            "optimizer, and that one the sum of the losses."
        )
    return owned


def _run_backward(
    context: StepContext, term: torch.Tensor | None, factor: Number, retain_graph: bool
) -> None:
    """Shard ranks run it even for a factor of 0."""
    if term is None:
        return
    collective = context.mesh.shard > 1
    if term.requires_grad:
        if collective or isinstance(factor, torch.Tensor) or factor:
            # Retained for a list's last loss too: a compiled backward pass cannot do both.
            scaled(context, term, factor).backward(retain_graph=retain_graph)
    elif collective or float(factor):
        raise TaskError(
            "loss() returned a value that depends on no trainable parameter. Look for .detach(), "
            ".item() or no_grad() on its way. A micro-batch with nothing to learn from can "
            "return Loss(value, weight=0); on a mesh it must still run the model. In a list of "
            "losses, None lets an optimizer sit the step out."
        )
