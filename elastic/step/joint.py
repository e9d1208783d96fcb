"""A JointTask's loss over the whole global batch, in the memory of one micro-batch.

Members embed their micro-batches without gradients and exchange the embeddings. Each takes the
joint loss's gradient with respect to those. From there it is an ordinary step: each micro-batch
runs again under the same seed, with a loss whose gradient is its rows of that one.

Micro-batch 0 takes the joint loss itself, with the other embeddings as constants. So the
parameters that `joint_loss` uses get their gradient once, at a fixed place in the tree of sums.
"""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from elastic.comm.generation import GenerationGroups
from elastic.comm.shards import whole
from elastic.data.source import MicroBatchId
from elastic.errors import TaskError
from elastic.step.backward import scaled
from elastic.step.context import StepContext
from elastic.step.loss_stats import LossStats, PendingLoss, checked_loss
from elastic.step.passes import (
    Turn,
    deal,
    forward_pass,
    in_lockstep,
    loaded,
    on_device,
    resharding,
)
from elastic.task import JointTask

Embeddings = dict[str | None, torch.Tensor]
"""A lone tensor has the key None."""
_ROUNDING = {"fp32": 0.01, "bf16": 0.1, "fp16": 0.1}
"""How far the second embedding may be from the first, which other kernels may have computed."""


class JointBatch:
    """The embeddings of a global batch that starts with the micro-batch `first`, on the device."""

    def __init__(self, context: StepContext, first: MicroBatchId, parts: list[Embeddings]) -> None:
        self.parts = parts
        """By micro-batch."""
        self.stats = LossStats(0.0, math.nan, {})
        """Of the joint loss, once that is differentiated."""
        self._context = context
        self._first = first
        self._loss: PendingLoss | None = None
        self._gradients: list[dict[str | None, Sequence[torch.Tensor]] | None] = []
        """For each of the loss's terms: by key, the rows of each micro-batch."""
        self._gaps: list[torch.Tensor] = []

    def loss(self) -> PendingLoss:
        """For an evaluation. Siblings call it together."""
        with forward_pass(self._context):
            loss = joint_loss_of(self._context, self._first, join(self.parts))
        self._context.state.buffers.restore()
        return loss

    def differentiate(self) -> None:
        """Take the gradient with respect to the embeddings. Siblings call it together."""
        context = self._context
        joined = join(self.parts)
        inputs = as_inputs(joined)
        with forward_pass(context), _explaining_constants():
            loss = joint_loss_of(context, self._first, cloned(joined))
        with in_lockstep(context):
            self._gradients = [self._gradient(t, inputs, loss.is_list) for t in loss.terms]
        self._loss = loss.detached()
        self.stats = loss.read()
        context.state.buffers.restore()

    def _gradient(
        self, term: torch.Tensor | None, inputs: Embeddings, retain_graph: bool
    ) -> dict[str | None, Sequence[torch.Tensor]] | None:
        if term is None or not (term.requires_grad and inputs):
            return None
        if retain_graph and self._context.sharding:
            self._context.sharding.gather_again()
        found = torch.autograd.grad(
            scaled(self._context, term),
            list(inputs.values()),
            retain_graph=retain_graph,
            allow_unused=True,
        )
        return {
            key: gradient.split([len(part[key]) for part in self.parts])
            for key, gradient in zip(inputs, found, strict=True)
            if gradient is not None
        }

    def loss_of_part(self, index: int, batch: Any) -> PendingLoss:
        """In a forward pass: embed that micro-batch again, now with gradients."""
        assert self._loss is not None
        live = embed(self._context, batch)
        self._compare(live, self.parts[index])
        weight = float(self.stats.weight > 0)  # the step's gradient is this loss's own
        if index == 0:
            loss = joint_loss_of(self._context, self._first, join([live, *self.parts[1:]]))
            return loss._replace(weight=weight, terms=list(map(self._own_term, loss.terms)))
        terms = [self._surrogate(live, index, each or {}) for each in self._gradients]
        return self._loss._replace(weight=weight, value=None, terms=terms)

    def _own_term(self, term: torch.Tensor | None) -> torch.Tensor | None:
        """Micro-batch 0 may have nothing to learn, such as no rows, while the others have."""
        is_learnt_elsewhere = len(self.parts) > 1 and any(self._gradients)
        return None if term is None or (is_learnt_elsewhere and not term.requires_grad) else term

    def _surrogate(
        self, live: Embeddings, index: int, gradients: Mapping[str | None, Sequence[torch.Tensor]]
    ) -> torch.Tensor | None:
        """A scalar whose gradient, once scaled, is these rows. None if nothing is to be learnt."""
        products = [
            (
                live[key].to(torch.promote_types(rows[index].dtype, torch.float32)) * rows[index]
            ).sum()
            for key, rows in gradients.items()
            if live[key].requires_grad
        ]
        scale = self._context.state.loss_scale.scale  # a power of two, so this is exact
        return sum(products[1:], products[0]) / scale if products else None

    @torch.no_grad()
    def _compare(self, live: Embeddings, first: Embeddings) -> None:
        if _shapes(live) != _shapes(first):
            raise TaskError(
                f"embed() gave {_shapes(first)} for a micro-batch, and {_shapes(live)} when that "
                f"ran again under the same seed. {_REPEATABLE}."
            )
        for key in (key for key in live if live[key].requires_grad):
            before = first[key].float()
            self._gaps.append((live[key] - before).norm() / before.norm())

    def check_repeats(self) -> None:
        limit = _ROUNDING[self._context.config.train.precision]
        if self._gaps and (torch.stack(self._gaps) > limit).any():
            self._context.warn_once(
                "embed() gave other values when a micro-batch ran again under the same seed, so "
                f"the gradient is not that of the joint loss. {_REPEATABLE}"
            )


@contextlib.contextmanager
def _explaining_constants() -> Iterator[None]:
    """The first pass has no graph, so it cannot tell a label from a learnt embedding."""
    try:
        yield
    except RuntimeError as error:
        if re.search("requires?[ _]grad|not differentiable", str(error)):
            error.add_note(
                "Every floating-point embedding requires a gradient in joint_loss(). Call "
                ".detach() there on labels, weights and other constants."
            )
        raise


_REPEATABLE = (
    "Let the dataset, collate() and embed() draw from the global generators of torch, NumPy or "
    "`random`, and compute the same with and without gradients"
)


def prepare_joint(
    context: StepContext,
    groups: GenerationGroups,
    step: int,
    share: Iterable[int],
    for_any_share: bool,
) -> JointBatch | None:
    """What a JointTask's step does before the usual passes. All members call it together.

    With `for_any_share`, even a worker without a share can run a micro-batch afterwards.
    """
    if not isinstance(context.task, JointTask):
        return None
    batch_ids = context.source.micro_batches(step)
    turns = deal(context, batch_ids, share)
    with resharding(context):
        joint = gather_embeddings(context, groups, batch_ids, turns, [t.batch_id for t in turns])
        if turns or for_any_share:
            joint.differentiate()
    return joint


def gather_embeddings(
    context: StepContext,
    groups: GenerationGroups,
    batch_ids: Sequence[MicroBatchId],
    turns: Sequence[Turn],
    then: Sequence[MicroBatchId] = (),
) -> JointBatch:
    """Embed this worker's `turns` of a global batch. All members call it, and get all of it."""
    own = {}
    for turn, batch, _ in loaded(context, turns, then):
        embeddings = embed_ahead(context, turn.batch_id, batch)
        if turn.is_own and context.mesh.tensor_rank == 0:
            own[turn.batch_id.micro_batch] = embeddings
        if context.mesh.size == 1:
            groups.control.check()
    sent = {index: _moved(each, torch.device("cpu")) for index, each in own.items()}
    context.phases.enter("vote")
    found = {
        i: each for replica in groups.vote(sent) for part in replica for i, each in part.items()
    }
    context.phases.enter("compute" if batch_ids[0].training else "evaluate")
    parts = [_moved(found[each.micro_batch], context.mesh.device) for each in batch_ids]
    if groups.rank == context.mesh.position == 0:
        _warn_of_stacked_views(context, batch_ids, parts)
    return JointBatch(context, batch_ids[0], parts)


def _warn_of_stacked_views(
    context: StepContext, batch_ids: Sequence[MicroBatchId], parts: list[Embeddings]
) -> None:
    """SimCLR's `cat([first, second])` and `chunk(2)` pair the wrong rows once parts are joined."""
    samples = context.source.batch_size(batch_ids[0])
    size = context.config.train.micro_batch_size
    for key, first in parts[0].items() if len(parts) > 1 else ():
        rows = sum(len(part.get(key, ())) for part in parts)
        views, rest = divmod(rows, samples)
        if views > 1 and not rest and len(first) == views * size:
            context.warn_once(
                f"{_name(key)} has {views} rows for each sample. Micro-batches are joined along "
                "that dimension, so chunk() in joint_loss() would mix up the views; rows that are "
                f"grouped by sample are safe. Return the shape (samples, {views}, ...), which gets "
                "no warning, or give each view a key"
            )
        elif rows != samples and len(first) > 1 and first.dim() > 2 and first.shape[1] == size > 1:
            context.warn_once(
                f"{_name(key)} has the shape {tuple(first.shape)} for {size} samples. "
                "Micro-batches are joined along the first dimension, so put the samples there, or "
                "give each view a key"
            )


@torch.no_grad()
def embed_ahead(context: StepContext, batch_id: MicroBatchId, batch: Any) -> Embeddings:
    """Without gradients, and copied: a view such as `hidden[:, 0]` would keep all behind it."""
    batch = on_device(context, batch)
    batch_id.seed(context.config.run.seed, "loss")
    with forward_pass(context):
        embeddings = embed(context, batch)
    return {
        k: v.detach().clone(memory_format=torch.contiguous_format) for k, v in embeddings.items()
    }


def embed(context: StepContext, batch: Any) -> Embeddings:
    assert isinstance(context.task, JointTask)
    returned = context.task.embed(context.state.model, batch)
    embeddings: dict[Any, Any] = (
        dict(returned) if isinstance(returned, Mapping) else {None: returned}
    )
    for key, value in embeddings.items():
        if not isinstance(value, torch.Tensor):
            raise TaskError(
                f"{_name(key)} is a {type(value).__name__}. Return a tensor, or a dict of tensors."
            )
        if value.dim() == 0:
            raise TaskError(
                f"{_name(key)} is a scalar, and embeddings are joined along their first dimension. "
                "Give one value for each sample. A parameter can be read in joint_loss() itself."
            )
    return {key: whole(value) for key, value in embeddings.items()}


def joint_loss_of(context: StepContext, first: MicroBatchId, joined: Embeddings) -> PendingLoss:
    assert isinstance(context.task, JointTask)
    first.seed(context.config.run.seed, "joint_loss")
    returned = context.task.joint_loss(context.state.model, joined.get(None, joined))
    samples = context.source.batch_size(first)
    optimizers = len(context.state.optimizers.all)
    return checked_loss(returned, samples, optimizers, first.training, "joint_loss()")


def join(parts: Sequence[Embeddings]) -> Embeddings:
    forms = [{key: tuple(each.shape[1:]) for key, each in part.items()} for part in parts]
    if other := next(
        (part for part, form in zip(parts, forms, strict=True) if form != forms[0]), None
    ):
        raise TaskError(
            f"embed() gave {_shapes(parts[0])} for one micro-batch and {_shapes(other)} for "
            "another, which cannot be joined along their first dimension. Always return the same "
            "keys, and pad the other dimensions to fixed lengths."
        )
    return {key: torch.cat([part[key] for part in parts]) for key in parts[0]}


def _shapes(embeddings: Embeddings) -> Any:
    shapes = {key: tuple(each.shape) for key, each in embeddings.items()}
    return shapes.get(None, shapes)


def _name(key: str | None) -> str:
    return "What embed() returned" if key is None else f"embed()[{key!r}]"


def _moved(embeddings: Embeddings, device: torch.device) -> Embeddings:
    return {key: each.to(device) for key, each in embeddings.items()}


def as_inputs(joined: Embeddings) -> Embeddings:
    """Those that can have a gradient, which from now on require one."""
    inexact = {k: v for k, v in joined.items() if v.is_floating_point() or v.is_complex()}
    return {key: each.requires_grad_() for key, each in inexact.items()}


def cloned(joined: Embeddings) -> Embeddings:
    """For `joint_loss`, which may change them in place."""
    return {key: each.clone() for key, each in joined.items()}
