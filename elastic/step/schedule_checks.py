"""Checking what `Task.scheduler` returns, against the data and the config."""

import inspect
from typing import Any

from elastic.config import TrainConfig
from elastic.data.source import Source
from elastic.errors import ConfigError, TaskError
from elastic.state.schedules import reads_evaluation
from elastic.step.task_checks import needs_argument
from elastic.task import Schedule

_INTERVALS = ("step", "epoch", "eval")
_OF_THE_CLUSTER = ("workers", "time")


def checked_schedule(made: Any) -> Schedule:
    """`made` is a Schedule, or a bare scheduler, which steps once an update."""
    schedule = made if isinstance(made, Schedule) else Schedule(made, "step")
    _check_scheduler(schedule)
    if schedule.interval not in _INTERVALS:
        raise TaskError(
            f"The Schedule's interval is {schedule.interval!r}. Use 'step', 'epoch' or 'eval'."
        )
    return schedule


def check_can_step(schedule: Schedule, source: Source, train: TrainConfig) -> None:
    """Only for training. An evaluation alone may have other sets than the run had."""
    if schedule.interval == "epoch" and not source.has_epochs:
        raise TaskError(
            "The Schedule steps by epoch, and a Mixture or a Planned has none. Use the interval "
            "'step' or 'eval'."
        )
    if schedule.interval == "eval" and train.eval_every_steps is None:
        raise ConfigError(
            "The Schedule steps at each evaluation, and train.eval_every_steps is not set. Set it, "
            "or use the interval 'epoch'."
        )
    if schedule.metric is not None:
        _check_metric(schedule, source)


def _check_scheduler(schedule: Schedule) -> None:
    scheduler = schedule.scheduler
    kind = type(scheduler).__name__
    if not all(hasattr(scheduler, name) for name in ("step", "state_dict", "load_state_dict")):
        raise TaskError(
            f"scheduler() returned {kind}. Return a torch LRScheduler, an elastic.Schedule around "
            "one, a list of those, or None."
        )
    # torch's schedulers would take a metric for the number of the epoch, without a word.
    takes = next(iter(inspect.signature(scheduler.step).parameters), "epoch")
    if takes == "epoch" and needs_argument(scheduler.step):
        raise TaskError(
            f"{kind}.step() needs the epoch, and a scheduler here must count by itself. Use one "
            "of torch's, such as CosineAnnealingLR or LambdaLR."
        )
    if takes == "epoch" and schedule.metric is not None:
        raise TaskError(
            f"{kind}.step() takes no metric. Leave the Schedule's metric out, or use "
            "ReduceLROnPlateau."
        )
    if schedule.metric is None and needs_argument(scheduler.step):
        raise TaskError(
            f"{kind}.step() needs a metric. Name it: "
            'return elastic.Schedule(scheduler, "eval", metric="eval_loss").'
        )


def _check_metric(schedule: Schedule, source: Source) -> None:
    metric = schedule.metric
    if not isinstance(metric, str) or not metric or metric in _OF_THE_CLUSTER:
        raise TaskError(
            f"The Schedule's metric is {metric!r}. Name a column of the history that does not "
            "depend on the cluster, such as 'loss' or 'eval_loss'."
        )
    if not reads_evaluation(schedule):
        return
    prefixes = tuple(each.prefix for each in source.eval_sets.values())
    if not prefixes:
        raise TaskError(f"The Schedule's metric is {metric!r}, and the Task has no eval_dataset().")
    if not metric.startswith(prefixes):
        raise TaskError(
            f"The Schedule's metric {metric!r} is of none of the evaluation sets. Use a column "
            f"such as {' or '.join(f'{prefix}loss' for prefix in prefixes)}."
        )
    if schedule.interval == "step":
        raise TaskError(
            f"The Schedule would need {metric!r} in every step. Use the interval 'eval' or 'epoch'."
        )
