"""Forward and backward over this worker's micro-batches."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from elastic.comm.generation import GenerationGroups
from elastic.data.source import MicroBatchId
from elastic.errors import TaskError
from elastic.step.backward import add_gradient
from elastic.step.context import StepContext
from elastic.step.joint import JointBatch
from elastic.step.joint_rehearsal import loss_of_copies
from elastic.step.loss_stats import Attempt, PendingLoss, checked_loss
from elastic.step.passes import Turn, deal, forward_pass, loaded, on_device
from elastic.step.reduce.shares import Shares
from elastic.step.reduce.tree import Subtree
from elastic.task import JointTask

_GUESSED_STEPS = 64


def compute(
    context: StepContext,
    groups: GenerationGroups,
    step: int,
    shares: Shares,
    joint: JointBatch | None,
    around_backward: Callable[[int], AbstractContextManager[None]] | None = None,
) -> Attempt:
    """Add the gradients of this replica's share of the leaves to `context.gradients`.

    `around_backward` is given the index of each of this worker's own micro-batches.
    """
    share = shares[groups.rank]
    leaves = shares.leaves
    # `around_backward` must see every micro-batch.
    earlier = context.attempt if kept_subtrees(context) and not around_backward else None
    kept = context.gradients.begin(share, leaves, again=earlier is not None)
    context.reducer.begin(groups, shares)
    attempt = context.attempt = earlier.only(kept) if earlier else Attempt()
    last_leaf = share.subtrees[-1][1] - 1 if share.subtrees and groups.size > 1 else None
    remaining = [leaf for leaf in share if leaf not in kept]
    turns = deal(context, context.source.micro_batches(step), remaining)
    batches = loaded(context, turns, _guess_next(context, turns))
    for computed, (turn, batch, samples) in enumerate(batches, start=1):
        loss = forward(context, turn.batch_id, batch, samples, joint)
        if not turn.is_own:
            loss = loss._replace(weight=0.0, sums={})
        on_full = context.reducer.send_early if turn.leaf == last_leaf else None
        index = turn.batch_id.micro_batch
        with around_backward(index) if around_backward and turn.is_own else nullcontext():
            used = add_gradient(context, turn.leaf, loss, on_full)
        context.gradients.tree.add_kept()
        context.reducer.after_leaves(computed)
        attempt.sums.add(turn.leaf, leaves, loss.sums)
        if turn.is_own:
            attempt.used[index] = used
            if loss.value is not None:
                attempt.losses[index] = loss.detached()
            if index == 0:
                attempt.buffers = context.state.buffers.copy()
        if context.mesh.size == 1:  # on a mesh, leaving early would strand the siblings
            groups.control.check()
    _check_parameters(context, any(loss.is_list for loss in attempt.losses.values()))
    context.versions = {}
    if joint:
        joint.check_repeats()
    return attempt


def kept_subtrees(context: StepContext) -> tuple[Subtree, ...]:
    """What this worker has summed in an interrupted attempt at the next step, and can use again."""
    attempt = context.attempt
    return context.gradients.kept() if attempt and not attempt.sums else ()


def forward(
    context: StepContext,
    batch_id: MicroBatchId,
    batch: Any,
    samples: int,
    joint: JointBatch | None = None,
) -> PendingLoss:
    """The loss of one micro-batch of so many `samples`, under its seed.

    For a JointTask it is the micro-batch's part in `joint`. Only a rehearsal has no `joint`.
    """
    task = context.task
    batch = on_device(context, batch)
    batch_id.seed(context.config.run.seed, "loss")
    with forward_pass(context):
        if joint:
            return joint.loss_of_part(batch_id.micro_batch, batch)
        if isinstance(task, JointTask):
            return loss_of_copies(context, batch_id, batch, samples)
        optimizers = len(context.state.optimizers.all)
        returned = task.loss(context.state.model, batch)
        return checked_loss(returned, samples, optimizers, batch_id.training)


def _guess_next(context: StepContext, turns: list[Turn]) -> Iterator[MicroBatchId]:
    """What to prefetch: the next steps most likely give this worker the same micro-batches."""
    finished = context.state.step
    wanted = [turn.batch_id for turn in turns]
    for step in range(finished + 2, finished + _GUESSED_STEPS + 1):
        if context.source.ends_after(step - 1) or not context.source.sampler.is_ready(step):
            return
        if step in context.config.train.skip_steps:
            continue
        count = context.source.sampler.micro_batches(step)
        yield from (each._replace(step=step) for each in wanted if each.micro_batch < count)


def _check_parameters(context: StepContext, has_lists: bool) -> None:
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
        if has_lists and trainable and not parameter.requires_grad:
            raise TaskError(
                f"loss() left {name} frozen, so it would get no gradient. Each loss of a list "
                "reaches only its own optimizer's parameters: remove the call of requires_grad_()."
            )
