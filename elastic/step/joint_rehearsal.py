"""A JointTask in a rehearsal, where copies of one micro-batch stand for the global batch."""

import bdb
from typing import Any

import torch

from elastic.comm.generation import ReplicaBroken
from elastic.data.source import MicroBatchId
from elastic.step.context import StepContext
from elastic.step.joint import (
    Embeddings,
    as_inputs,
    cloned,
    embed,
    embed_ahead,
    join,
    joint_loss_of,
)
from elastic.step.loss_stats import PendingLoss
from elastic.step.passes import forward_pass, resharding

Loaded = tuple[MicroBatchId, Any, int]
"""An id, its batch and its number of samples."""


def loss_of_copies(
    context: StepContext, batch_id: MicroBatchId, batch: Any, samples: int
) -> PendingLoss:
    """In a forward pass."""
    live = embed(context, batch)
    # Among copies of one sample, a contrastive loss is the same whatever they are.
    seen = {key: each.detach().clone() for key, each in live.items()}
    return _on_copies(context, batch_id, live, samples)._replace(embeddings=seen)


def _on_copies(
    context: StepContext, batch_id: MicroBatchId, live: Embeddings, samples: int
) -> PendingLoss:
    """Some losses need a full batch, as for a queue. Others need distinct samples."""
    size = context.source.batch_size(batch_id)
    copies = [{key: each.detach() for key, each in live.items()}] * ((size - 1) // samples)
    filled = {k: v[: len(live[k]) * size // samples] for k, v in join([live, *copies]).items()}
    try:
        return joint_loss_of(context, batch_id, filled)
    except (bdb.BdbQuit, ReplicaBroken, torch.OutOfMemoryError):
        raise
    except Exception as error:
        if not copies:
            raise
        try:
            return joint_loss_of(context, batch_id, cloned(live))
        except Exception:
            error.add_note(
                "This was a rehearsal (self.progress.rehearsal), where joint_loss() gets copies "
                "of one micro-batch, or else that micro-batch alone."
            )
            raise error from None


def reads_what_embed_left(
    context: StepContext, first: Loaded, others: tuple[Loaded, Loaded]
) -> bool:
    """Whether `joint_loss` changes with the micro-batch that this worker has embedded last.

    `others` is another micro-batch twice, which tells a difference from noise. Siblings call it
    together.
    """
    batch_id, batch, samples = first

    def loss() -> str:
        own = cloned(embeddings)
        as_inputs(own)
        with forward_pass(context):
            stats = _on_copies(context, batch_id, own, samples).read()
        context.state.buffers.restore()
        return repr(stats.loss)

    def loss_after(other: Loaded) -> str:
        embed_ahead(context, *other[:2])
        context.state.buffers.restore()
        return loss()

    with resharding(context):
        embeddings = embed_ahead(context, batch_id, batch)
        at_once = loss()
        later, again = map(loss_after, others)
    return at_once != later == again
