"""Scoring the evaluation sets: each sample once, with the same result on any number of workers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from elastic.comm.generation import GenerationGroups
from elastic.data.eval_sets import EvalSet
from elastic.data.source import MicroBatchId
from elastic.errors import TaskError
from elastic.step.compute import forward
from elastic.step.context import StepContext
from elastic.step.eval_outputs import checked_metrics, joined, metrics_of, on_cpu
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
    """`Loss.outputs` in dataset order, by set if those have names. Empty unless they were kept."""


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
    _pool_scores(context, groups)
    columns: dict[str, float | str] = {}
    outputs: dict[Any, Any] = {}
    for name, eval_set in context.source.eval_sets.items():
        context.source.announce(context.state.step, training=False, dataset=name)
        context.phases.enter("evaluate")
        with context.state.evaluating(), resharding(context):
            if not _score_set(context, groups, eval_set, wants_outputs, between_rounds):
                return None
        context.phases.enter("evaluate")
        scores = [context.scores[name, batch] for batch in range(eval_set.batches)]
        total = mean(stats for stats, _ in scores)
        parts = [part for _, part in scores]
        if keep_outputs:
            outputs[name] = joined(parts)
        results = {"loss": total.loss, **total.metrics, **_metrics(context, name, parts)}
        own = {eval_set.prefix + key: value for key, value in results.items()}
        if shared := own.keys() & columns.keys():
            raise TaskError(
                f"Two evaluation sets would share the column {min(shared)}. Rename one."
            )
        columns |= own
    context.scores = {}
    return Scored(columns, outputs.get(None, outputs))


def _metrics(
    context: StepContext, name: str | None, parts: list[dict[str, Any]]
) -> dict[str, float | str]:
    if not overrides(context.task, "eval_metrics"):
        return {}
    compute_metrics = partial(metrics_of, context, parts)
    if context.search:
        context.search.before_metrics(compute_metrics, name)
    context.phases.enter("evaluate")
    return checked_metrics(compute_metrics())


def _pool_scores(context: StepContext, groups: GenerationGroups) -> None:
    """Give all members the scores that some have kept. The first that has one sends it."""
    context.phases.enter("vote")
    held = [keys for replica in groups.vote(set(context.scores)) for keys in replica]
    if any(keys != held[0] for keys in held):
        before = held[: groups.rank * context.mesh.size + context.mesh.position]
        own = set(context.scores) - set.intersection(*held) - set().union(*before)
        _share(context, groups, list(own))


def _share(
    context: StepContext,
    groups: GenerationGroups,
    keys: Sequence[tuple[str | None, int]],
    pause: bool = False,
) -> bool:
    """Send these scores to all members. Returns whether any of those asks for a pause."""
    context.phases.enter("vote")
    replicas = groups.vote(({key: context.scores[key] for key in keys}, pause))
    ballots = [ballot for replica in replicas for ballot in replica]
    for scores, _ in ballots:
        context.scores |= scores
    return any(asks for _, asks in ballots)


def _score_set(
    context: StepContext,
    groups: GenerationGroups,
    eval_set: EvalSet,
    wants_outputs: bool,
    between_rounds: BetweenRounds | None,
) -> bool:
    """Fill `context.scores` with this set's. False if the members pause first."""
    missing = [b for b in range(eval_set.batches) if (eval_set.name, b) not in context.scores]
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
        if _share(context, groups, own, bool(pause)):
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
