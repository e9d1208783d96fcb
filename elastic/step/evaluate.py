"""Scoring the evaluation set: each sample once, with the same result on any number of workers."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from elastic.comm.generation import GenerationGroups
from elastic.comm.shards import is_sharded
from elastic.errors import TaskError
from elastic.step.compute import forward_passes, micro_batch_ids
from elastic.step.context import StepContext
from elastic.step.load_balance import balanced_shares
from elastic.step.loss_stats import mean, scalars
from elastic.task import overrides
from elastic.util.seeds import seed_all


@torch.no_grad()
def evaluate(context: StepContext, groups: GenerationGroups) -> dict[str, float]:
    """The `eval_*` columns of the last finished step. All members call it together."""
    assert context.source.eval_sampler is not None
    count = context.source.eval_sampler.micro_batches(1)
    share = balanced_shares(context.leaves(count), (1.0,) * groups.size)[groups.rank]
    wants_outputs = overrides(context.task, "eval_metrics")
    context.source.announce(context.state.step, training=False)
    own = {}
    with context.state.evaluating():
        wanted = micro_batch_ids(context, context.state.step, share, count, training=False)
        for _, index, loss in forward_passes(context, share, wanted):
            outputs = on_cpu(loss.outputs or {}) if wants_outputs else {}
            if index is not None and context.mesh.tensor_rank == 0:
                own[index] = (loss.read(), outputs)
            if context.mesh.size == 1:
                groups.control.check()
        if context.sharding:
            context.sharding.reshard()
    context.phases.enter("vote")
    scored = {
        i: score for replica in groups.vote(own) for part in replica for i, score in part.items()
    }
    context.phases.enter("evaluate")
    total = mean(scored[index][0] for index in range(count))
    results = {"loss": total.loss, **total.metrics}
    if wants_outputs:
        compute_metrics = partial(metrics_of, context, [scored[i][1] for i in range(count)])
        if context.search:
            context.search.before_metrics(compute_metrics)
        context.phases.enter("evaluate")
        results |= checked_metrics(compute_metrics())
    return {f"eval_{name}": value for name, value in results.items()}


def metrics_of(context: StepContext, outputs: list[dict[str, Any]]) -> Mapping[str, Any]:
    """`Task.eval_metrics` of these micro-batches' outputs, under its seed."""
    seed_all(context.config.run.seed, "eval_metrics")
    return context.task.eval_metrics(_joined(outputs))


def checked_metrics(metrics: object) -> dict[str, float]:
    if not isinstance(metrics, Mapping):
        raise TaskError(f"eval_metrics() returned {type(metrics).__name__}, not a dict.")
    return scalars(metrics, "eval_metrics()")


def on_cpu(outputs: Mapping[str, Any]) -> dict[str, Any]:
    def moved(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        if isinstance(value, Mapping):
            return on_cpu(value)
        if not isinstance(value, torch.Tensor):
            return value
        whole: Any = value
        # Pickling a view would send all the memory behind it, so this is always a copy.
        return (whole.full_tensor() if is_sharded(value) else value).to("cpu", copy=True)

    return {name: moved(value) for name, value in outputs.items()}


def _joined(outputs: list[dict[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name in dict.fromkeys(name for each in outputs for name in each):
        parts = [each[name] for each in outputs if name in each]
        try:
            if isinstance(parts[0], torch.Tensor):
                joined[name] = torch.cat([torch.atleast_1d(part) for part in parts])
            elif isinstance(parts[0], np.ndarray):
                joined[name] = np.concatenate([np.atleast_1d(part) for part in parts])
            elif isinstance(parts[0], list | tuple):
                joined[name] = [item for part in parts for item in part]
            else:
                joined[name] = parts
        except (RuntimeError, ValueError, TypeError) as error:
            raise TaskError(
                f"Loss.outputs[{name!r}] cannot be joined along its first dimension: {error} "
                "Pad it to one shape, or return a list."
            ) from None
    return joined
