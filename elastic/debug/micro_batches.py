"""The next step's micro-batches and samples, computed one at a time. The state stays as it is."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from elastic.data.source import MicroBatchId
from elastic.step.backward import take_gradient
from elastic.step.clip import chunk_norm, read_norm, total_norm
from elastic.step.compute import forward
from elastic.step.context import StepContext
from elastic.step.joint import JointBatch, embed_ahead
from elastic.task import JointTask

_STEEPER = 5.0
"""A gradient so many times that of the highest loss is worse than that loss."""


@dataclass(frozen=True)
class MicroBatch:
    """One micro-batch of a replayed step."""

    indices: list[int]
    """Its samples' places in `Task.dataset()`. Data without an index numbers them as they come."""
    loss: float
    """For a JointTask, that of the global batch."""
    grad_norm: float
    """The norm of the gradient of its own `loss`: unscaled, unweighted and before clipping. For a
    JointTask, of its part of the step's gradient."""
    weight: float
    batch: Any = field(repr=False, compare=False)
    """As `Task.collate` made it, with the same random augmentations."""
    sample_losses: dict[int, float] | None = None
    """For the worst one, each sample's own loss by index, if `loss()` takes a sample alone."""


def examine(context: StepContext) -> tuple[list[MicroBatch], MicroBatch]:
    """The next step's micro-batches, and the worst of them.

    An exception of the Task's comes through, with a note that names the samples.
    """
    step = context.state.step + 1
    context.prepare_next_step()
    context.gradients.stop_streaming()  # a shared weight's gradient may come in parts
    batch_ids = context.source.micro_batches(step)
    if isinstance(context.task, JointTask):
        return _examine_joint(context, batch_ids)
    found = []
    for batch_id in batch_ids:
        with _naming_samples(context, batch_id):
            found.append(_measure(context, batch_id))
    index = _worst(found)
    with contextlib.suppress(Exception):  # a contrastive loss, say, needs several samples
        found[index] = replace(found[index], sample_losses=_alone(context, batch_ids[index]))
    return found, found[index]


def _examine_joint(
    context: StepContext, batch_ids: list[MicroBatchId]
) -> tuple[list[MicroBatch], MicroBatch]:
    """All have the one loss. The worst has embeddings that are not finite, or the steepest part."""
    parts = []
    for batch_id in batch_ids:
        with _naming_samples(context, batch_id), _without_trace(context):
            parts.append(embed_ahead(context, batch_id, context.source.load(batch_id)[0]))
    joint = JointBatch(context, batch_ids[0], parts)
    joint.differentiate()
    found = [_measure(context, batch_id, joint) for batch_id in batch_ids]
    for each, part in zip(found, parts, strict=True):
        if not all(tensor.isfinite().all() for tensor in part.values()):
            return found, each
    return found, max(found, key=lambda each: (not math.isfinite(each.grad_norm), each.grad_norm))


def _measure(
    context: StepContext, batch_id: MicroBatchId, joint: JointBatch | None = None
) -> MicroBatch:
    source = context.source
    with _without_trace(context):
        loss = forward(context, batch_id, *source.load(batch_id), joint)
        stats = joint.stats if joint else loss.read()
        take_gradient(context, loss)  # as in the step, so that fp16 overflows alike
        norm = _gradient_norm(context) / context.state.loss_scale.scale / (float(loss.weight) or 1)
    return MicroBatch(
        indices=source.picks(batch_id).indices,
        loss=stats.loss,
        grad_norm=norm,
        weight=stats.weight,
        batch=source.load(batch_id)[0],  # anew, since loss() may change its batch
    )


def _gradient_norm(context: StepContext) -> float:
    order = context.config.train.clip_norm_type
    chunks = [chunk for chunk, _ in context.gradients.totals()]
    return total_norm([read_norm(chunk_norm(c, order), c, order) for c in chunks], order)


@contextlib.contextmanager
def _naming_samples(context: StepContext, batch_id: MicroBatchId) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(_culprits(context, batch_id, error))
        raise


def _worst(found: list[MicroBatch]) -> int:
    """A number that is not finite comes first, then a far steeper gradient, then the loss."""
    counted = [index for index, each in enumerate(found) if each.weight] or [0]
    for name in ("loss", "grad_norm"):
        for index in counted:
            if not math.isfinite(getattr(found[index], name)):
                return index
    highest = max(counted, key=lambda index: found[index].loss)
    steepest = max(counted, key=lambda index: found[index].grad_norm)
    return steepest if found[steepest].grad_norm > _STEEPER * found[highest].grad_norm else highest


def _alone(context: StepContext, batch_id: MicroBatchId) -> dict[int, float]:
    """The loss of each sample that has a weight."""
    picks = context.source.picks(batch_id)
    batch_id.seed(context.config.run.seed, "load")
    losses = {}
    for index, sample in zip(picks.indices, context.source.samples(picks), strict=True):
        with _without_trace(context), _running_statistics(context.state.model):
            stats = forward(context, batch_id, context.task.collate([sample]), 1).read()
        if stats.weight:
            losses[index] = stats.loss
    return losses


def _culprits(context: StepContext, batch_id: MicroBatchId, error: Exception) -> str:
    picks = context.source.picks(batch_id)
    indices = picks.indices
    culprits = []
    for slot, index in enumerate(indices):
        batch_id.seed(context.config.run.seed, "load")
        try:
            with _without_trace(context), _running_statistics(context.state.model):
                batch = context.task.collate(context.source.samples(picks.only(slot)))
                forward(context, batch_id, batch, 1)
        except Exception as again:
            culprits += [index] if type(again) is type(error) else []
    note = f"In step {batch_id.step}, micro-batch {batch_id.micro_batch}, of the samples {indices}."
    if 0 < len(culprits) < len(indices):
        note += f" Of those, {culprits} also raise {type(error).__name__} alone."
    return note


@contextlib.contextmanager
def _without_trace(context: StepContext) -> Iterator[None]:
    try:
        yield
    finally:
        context.state.clear_gradients()
        context.state.buffers.restore()


@contextlib.contextmanager
def _running_statistics(model: torch.nn.Module) -> Iterator[None]:
    """BatchNorm would refuse a lone sample, or normalise away what is odd about it."""
    norms = [each for each in model.modules() if isinstance(each, _BatchNorm) and each.training]
    for each in norms:
        each.training = False
    try:
        yield
    finally:
        for each in norms:
            each.training = True
