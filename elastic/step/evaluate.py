"""Scoring the evaluation set: each sample once, with the same result on any number of workers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from elastic.comm.shards import is_sharded
from elastic.comm.team import Team
from elastic.errors import TaskError
from elastic.seeds import seed_all
from elastic.step.compute import forward_passes, places
from elastic.step.dealing import deal
from elastic.step.learner import Learner
from elastic.step.tally import mean, scalars
from elastic.task import overrides


@torch.no_grad()
def evaluate(learner: Learner, team: Team) -> dict[str, float]:
    """The `eval_*` columns of the last finished step."""
    assert learner.feed.eval_order is not None
    count = learner.feed.eval_order.micro_batches(1)
    share = deal(learner.leaves(count), (1.0,) * team.size)[team.rank]
    wants_outputs = overrides(learner.task, "eval_metrics")
    learner.feed.announce(learner.step, training=False)
    modes = [(module, module.training) for module in learner.model.modules()]
    learner.model.eval()
    own = {}
    try:
        wanted = places(learner, learner.step, share, count, training=False)
        for _, index, outcome in forward_passes(learner, share, wanted):
            outputs = _on_cpu(outcome.outputs or {}) if wants_outputs else {}
            if index is not None and learner.mesh.tensor_rank == 0:
                own[index] = (outcome.read(), outputs)
            if learner.mesh.size == 1:
                team.control.check()
    finally:
        learner.model.train()
        for module, training in modes:
            module.training = training
    if learner.sharding:
        learner.sharding.reshard()
    learner.pulse.enter("vote")
    scored = {
        i: score for replica in team.vote(own) for part in replica for i, score in part.items()
    }
    learner.pulse.enter("evaluate")
    total = mean(scored[index][0] for index in range(count))
    results = {"loss": total.loss, **total.metrics}
    if wants_outputs:
        seed_all(learner.config.run.seed, "eval_metrics")
        extra = learner.task.eval_metrics(_joined([scored[index][1] for index in range(count)]))
        if not isinstance(extra, Mapping):
            raise TaskError(f"eval_metrics() returned {type(extra).__name__}, not a dict.")
        results |= scalars(extra, "eval_metrics()")
    return {f"eval_{name}": value for name, value in results.items()}


def _on_cpu(outputs: Mapping[str, Any]) -> dict[str, Any]:
    def moved(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        if isinstance(value, Mapping):
            return _on_cpu(value)
        if not isinstance(value, torch.Tensor):
            return value
        whole: Any = value
        # A copy: pickling a view would send all the memory behind it.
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
