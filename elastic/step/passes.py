"""Which micro-batches a worker runs, and the surroundings in which the Task's code sees them."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from elastic.comm.group import GroupBroken
from elastic.data.batches import to_device
from elastic.data.source import MicroBatchId
from elastic.state.write_watch import explaining_broken_marks
from elastic.step.context import StepContext
from elastic.step.precision import autocast


class Turn(NamedTuple):
    """This worker's micro-batch of one leaf."""

    leaf: int
    batch_id: MicroBatchId
    is_own: bool
    """False where the leaf reaches past the last micro-batch. That one then stands in, and counts
    for nothing: all shard ranks must run the model."""


def deal(
    context: StepContext, batch_ids: Sequence[MicroBatchId], leaves: Iterable[int]
) -> list[Turn]:
    """This worker's turns in these `leaves`, of all that `batch_ids` make."""
    mesh = context.mesh
    places = {leaf: leaf * mesh.shard + mesh.shard_rank for leaf in leaves}
    last = len(batch_ids) - 1
    return [Turn(leaf, batch_ids[min(at, last)], at <= last) for leaf, at in places.items()]


def loaded(
    context: StepContext, turns: Sequence[Turn], then: Iterable[MicroBatchId] = ()
) -> Iterator[tuple[Turn, Any, int]]:
    """Yields each turn with its batch and its number of samples. `then` is prefetched afterwards.

    The model's buffers are put back after each.
    """
    batches = context.loader.batches([turn.batch_id for turn in turns], then)
    for turn in turns:
        context.phases.enter("load")
        batch, samples = next(batches)
        context.phases.enter("compute" if turn.batch_id.training else "evaluate")
        yield turn, batch, samples
        context.state.buffers.restore()


def on_device(context: StepContext, batch: Any) -> Any:
    device = context.mesh.device
    return batch if device.type == "cpu" else to_device(batch, device)


@contextlib.contextmanager
def forward_pass(context: StepContext) -> Iterator[None]:
    """Around the Task's code that runs the model. Siblings enter it together."""
    with (
        autocast(context.config.train.precision, context.mesh.device),
        in_lockstep(context),
        explaining_broken_marks(),
    ):
        yield


def in_lockstep(context: StepContext) -> contextlib.AbstractContextManager[None]:
    return context.sharding.forward_pass() if context.sharding else contextlib.nullcontext()


@contextlib.contextmanager
def resharding(context: StepContext) -> Iterator[None]:
    """Around passes without a backward, after which the root would keep its whole parameters."""
    try:
        yield
    except GroupBroken:  # from a vote, so no pass is under way
        _reshard(context)
        raise
    _reshard(context)


def _reshard(context: StepContext) -> None:
    if context.sharding:
        context.sharding.reshard()
