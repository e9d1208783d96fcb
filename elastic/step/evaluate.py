"""Scoring the evaluation sets: each sample once, with the same result on any number of workers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from elastic.comm.generation import GenerationGroups, ReplicaBroken
from elastic.comm.group import GroupBroken
from elastic.data.eval_sets import EvalSet
from elastic.data.source import MicroBatchId
from elastic.errors import TaskError
from elastic.state.snapshot import capture, digest
from elastic.step.compute import forward
from elastic.step.context import StepContext
from elastic.step.eval_outputs import checked_metrics, joined, metrics_of, on_cpu
from elastic.step.eval_scores import Key, ScoreExchange
from elastic.step.hidden.inventory import Inventory
from elastic.step.hidden.roots import as_it_is
from elastic.step.joint import gather_embeddings
from elastic.step.load_balance import balanced_shares
from elastic.step.loss_stats import PendingLoss, mean
from elastic.step.passes import Turn, deal, loaded, resharding
from elastic.task import JointTask, overrides

_ROUND = 32
"""Micro-batches for each worker between two chances to pause."""
BetweenRounds = Callable[[int, int], bool]
"""Hears how many micro-batches are scored, and of how many. Returns True to ask for a pause."""


@dataclass(frozen=True)
class Scored:
    columns: dict[str, float | str]
    outputs: dict[str, Any]
    """`Loss.outputs` in dataset order, by set if those have names. On the first worker only."""


def evaluate_step(context: StepContext, groups: GenerationGroups) -> dict[str, Any]:
    """The `eval_*` columns of the last finished step, which its schedules take note of."""
    scored = evaluate(context, groups)
    assert scored is not None
    ending = context.intervals_ending(context.state.step)
    context.state.optimizers.schedules.note_evaluation(scored.columns, ending)
    return scored.columns


@torch.no_grad()
def evaluate(
    context: StepContext,
    groups: GenerationGroups,
    keep_outputs: bool = False,
    between_rounds: BetweenRounds | None = None,
) -> Scored | None:
    """Score the state of the last finished step. All members call it together.

    None if any member has asked for a pause. After that, or `GroupBroken`, the next call goes on
    with the scores that any member still has.
    """
    wants_outputs = keep_outputs or overrides(context.task, "eval_metrics")
    exchange = ScoreExchange(context, groups)
    exchange.pool()
    columns: dict[str, float | str] = {}
    outputs: dict[Any, Any] = {}
    for name, eval_set in context.source.eval_sets.items():
        context.source.announce(context.state.step, training=False, dataset=name)
        context.phases.enter("evaluate")
        with context.state.evaluating(), resharding(context):
            if not _score_set(context, groups, exchange, eval_set, wants_outputs, between_rounds):
                return None
        results = _results_for_all(context, groups, exchange, eval_set)
        if keep_outputs and exchange.worker == 0:
            outputs[name] = joined([context.scores[key][1] for key in _keys(eval_set)])
        own = {eval_set.prefix + key: value for key, value in results.items()}
        if shared := own.keys() & columns.keys():
            raise TaskError(
                f"Two evaluation sets would share the column {min(shared)}. Rename one."
            )
        columns |= own
    if not keep_outputs or exchange.worker == 0:  # it may yet die before it has stored them
        context.scores = {}
    return Scored(columns, outputs.get(None, outputs))


def _keys(eval_set: EvalSet) -> list[Key]:
    return [(eval_set.name, batch) for batch in range(eval_set.batches)]


def _results_for_all(
    context: StepContext, groups: GenerationGroups, exchange: ScoreExchange, eval_set: EvalSet
) -> dict[str, float | str]:
    """A set's loss and metrics. Large outputs are joined by as few workers as will do.

    That is one, with its siblings if there is an `eval_metrics`, which may run the model. If that
    changes anything, the other workers must call it too, or they would drift apart.
    """
    keys = _keys(eval_set)
    if exchange.all_have(keys) or context.metrics_change_state:
        exchange.deliver(keys, groups.workers)
        return _results(context, eval_set)
    has_metrics = overrides(context.task, "eval_metrics")
    joiners = context.mesh.size if has_metrics else 1
    exchange.deliver(keys, joiners)
    results = {}
    changes = _MetricsChanges(context)
    if exchange.worker < joiners:
        is_watched = has_metrics and groups.size > 1
        results = _results(context, eval_set, changes.noting() if is_watched else None)
    try:
        context.phases.enter("vote")
        ballots = groups.vote((results, context.metrics_change_state))[0]
        context.metrics_change_state = any(changed for _, changed in ballots)
        if context.metrics_change_state:
            exchange.deliver(keys, groups.workers)
    except (GroupBroken, ReplicaBroken):
        changes.undo()  # the others have not made them, and all will call `eval_metrics` anew
        raise
    if context.metrics_change_state and exchange.worker >= joiners:
        _results(context, eval_set)
    context.phases.enter("evaluate")
    return ballots[0][0]


def _results(
    context: StepContext,
    eval_set: EvalSet,
    around_metrics: AbstractContextManager[None] | None = None,
) -> dict[str, float | str]:
    """On a worker that has all of the set's scores."""
    context.phases.enter("evaluate")
    scores = [context.scores[key] for key in _keys(eval_set)]
    total = mean(stats for stats, _ in scores)
    results: dict[str, float | str] = {"loss": total.loss, **total.metrics}
    if not overrides(context.task, "eval_metrics"):
        return results
    compute_metrics = partial(metrics_of, context, [part for _, part in scores])
    if context.search:
        context.search.before_metrics(compute_metrics, eval_set.name)
    with around_metrics or nullcontext():
        context.phases.enter("evaluate")
        return results | checked_metrics(compute_metrics())


class _MetricsChanges:
    """What one call of `eval_metrics` changes in the training state, the Task or its data."""

    def __init__(self, context: StepContext) -> None:
        self._context = context
        self._before: tuple[str, Inventory] | None = None

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Sets `metrics_change_state` if the block changes anything."""
        context = self._context
        context.phases.enter("audit")
        before = self._digest()
        inventory = as_it_is(context, with_training_state=False)
        yield
        context.phases.enter("audit")
        if inventory.changed() or self._digest() != before:
            context.metrics_change_state = True
            self._before = before, inventory

    def undo(self) -> None:
        """No copy of the weights was taken. If those have changed, the replica is built anew."""
        if not self._before:
            return
        context = self._context
        before, inventory = self._before
        context.phases.enter("audit")
        was_sound, context.is_sound = context.is_sound, False
        inventory.restore()
        if self._digest() != before:
            raise ReplicaBroken(
                "a peer was lost before it could follow what eval_metrics() had changed here"
            )
        context.is_sound = was_sound

    def _digest(self) -> str:
        return digest(capture(self._context.state))


def _score_set(
    context: StepContext,
    groups: GenerationGroups,
    exchange: ScoreExchange,
    eval_set: EvalSet,
    wants_outputs: bool,
    between_rounds: BetweenRounds | None,
) -> bool:
    """Make those of this set's scores that no member has. False if the members pause first."""
    missing = [b for b in range(eval_set.batches) if not exchange.has((eval_set.name, b))]
    size = eval_set.batches
    if between_rounds:
        size = -(-_ROUND * groups.size * context.mesh.shard // len(eval_set.micro_batches(0)))
    score = _score_global_batches if isinstance(context.task, JointTask) else _score_micro_batches
    for start in range(0, len(missing), size):
        batches = missing[start : start + size]
        own = []
        for batch, loss in score(context, groups, eval_set, batches):
            outputs = on_cpu(loss.outputs or {}) if wants_outputs else {}
            if batch is not None and context.mesh.tensor_rank == 0:
                own.append((eval_set.name, batch))
                context.scores[own[-1]] = (loss.read(), outputs)
            if context.mesh.size == 1:
                groups.control.check()
            # A local run has nobody to agree with, and no process that a Ctrl-C could end.
            asks = between_rounds if context.config.run.local else None
            if asks and batch is not None and asks(*_progress(context, eval_set, batch)):
                context.state.buffers.restore()  # `loaded` does so only when it goes on
                return False
        pause = between_rounds and between_rounds(*_progress(context, eval_set, batches[-1]))
        pauses = exchange.publish(own, bool(pause))
        # Now, so that the scores outlive a worker that leaves.
        exchange.deliver([(eval_set.name, batch) for batch in batches], workers=1)
        if pauses:
            return False
    return True


def _progress(context: StepContext, current: EvalSet, batch: int) -> tuple[int, int]:
    """The micro-batches up to this batch of the `current` set, and those of all sets."""
    sets = context.source.eval_sets
    counts = [each.micro_batches(each.batches - 1).stop for each in sets.values()]
    before = sum(counts[: list(sets).index(current.name)])
    return before + current.micro_batches(batch).stop, sum(counts)


def _score_micro_batches(
    context: StepContext, groups: GenerationGroups, eval_set: EvalSet, batches: list[int]
) -> Iterator[tuple[int | None, PendingLoss]]:
    """Yields this worker's losses, each with its batch, or with None if a sibling reports it."""
    _, turns = _turns(context, groups, eval_set, batches)
    for turn, batch, samples in loaded(context, turns):
        loss = forward(context, turn.batch_id, batch, samples)
        yield turn.batch_id.micro_batch if turn.is_own else None, loss


def _score_global_batches(
    context: StepContext, groups: GenerationGroups, eval_set: EvalSet, batches: list[int]
) -> Iterator[tuple[int | None, PendingLoss]]:
    """The same for a JointTask: all members embed each batch, and the first replica scores it."""
    for batch in batches:
        batch_ids, turns = _turns(context, groups, eval_set, eval_set.micro_batches(batch))
        joint = gather_embeddings(context, groups, batch_ids, turns)
        if groups.rank == 0:
            yield batch if context.mesh.position == 0 else None, joint.loss()


def _turns(
    context: StepContext, groups: GenerationGroups, eval_set: EvalSet, micro_batches: Sequence[int]
) -> tuple[list[MicroBatchId], list[Turn]]:
    step = context.state.step
    batch_ids = [MicroBatchId(step, index, False, eval_set.name) for index in micro_batches]
    shares = balanced_shares(context.leaves(len(batch_ids)), (1.0,) * groups.size)
    return batch_ids, deal(context, batch_ids, shares[groups.rank])
