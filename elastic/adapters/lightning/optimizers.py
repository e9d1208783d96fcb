"""Reading what `configure_optimizers` returns, and stepping its schedulers at Lightning's pace."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from elastic import Schedule, TaskError
from elastic.adapters.lightning.attached import Attached
from elastic.adapters.lightning.epochs import EpochState
from elastic.adapters.lightning.logs import column


@dataclass
class SchedulerConfig:
    """The keys of Lightning's dict for a scheduler."""

    scheduler: Any
    name: str | None = None
    interval: str = "epoch"
    frequency: int = 1
    reduce_on_plateau: bool = False
    monitor: str | None = None
    strict: bool = True


def read_optimizers(returned: Any) -> tuple[Any, list[SchedulerConfig]]:
    """The one optimizer that automatic optimisation has, and its schedulers."""
    parts = list(returned) if isinstance(returned, list | tuple) else [returned]
    schedulers: list[Any] = []
    monitor = None
    if len(parts) == 2 and isinstance(parts[0], list | tuple):
        schedulers = list(parts[1]) if isinstance(parts[1], list | tuple) else [parts[1]]
        parts = list(parts[0])
    if len(parts) > 1:
        raise TaskError(
            f"configure_optimizers returned {len(parts)} values, and automatic optimisation has "
            "one optimizer. With a scheduler, return [optimizer], [scheduler]. For several "
            "optimizers, write an elastic.Task."
        )
    optimizer = parts[0] if parts else None
    if isinstance(given := optimizer, Mapping):
        _check_keys(given, "optimizer", {"optimizer", "lr_scheduler", "monitor"})
        optimizer, monitor = given["optimizer"], given.get("monitor")
        schedulers = [given["lr_scheduler"]] if "lr_scheduler" in given else []
    if not hasattr(optimizer, "param_groups"):
        raise TaskError(
            f"configure_optimizers returned {type(optimizer).__name__} in place of an optimizer."
        )
    return optimizer, [_scheduler_config(each, monitor) for each in schedulers]


def _scheduler_config(given: Any, monitor: str | None) -> SchedulerConfig:
    keys: dict[str, Any] = dict(given) if isinstance(given, Mapping) else {"scheduler": given}
    _check_keys(keys, "scheduler", {each.name for each in fields(SchedulerConfig)})
    kind = type(keys["scheduler"]).__name__
    is_plateau = isinstance(keys["scheduler"], ReduceLROnPlateau)
    keys = {"monitor": monitor, "reduce_on_plateau": is_plateau} | keys
    config = SchedulerConfig(**keys)
    problem = None
    if not hasattr(config.scheduler, "load_state_dict"):
        problem = "is no scheduler with a state_dict() and a load_state_dict()"
    elif config.interval not in ("step", "epoch"):
        problem = f'has the interval {config.interval!r}. Use "step" or "epoch"'
    elif not isinstance(config.frequency, int) or config.frequency < 1:
        problem = f"has the frequency {config.frequency!r}. Use a whole number from 1"
    elif config.reduce_on_plateau and not config.monitor:
        problem = 'needs a metric. Name a logged one under the key "monitor"'
    if problem:
        raise TaskError(f"The {kind} from configure_optimizers {problem}.")
    return config


def _check_keys(given: Mapping[str, Any], required: str, known: set[str]) -> None:
    if unknown := sorted(map(repr, given.keys() - known)):
        raise TaskError(
            f"A dict from configure_optimizers has the key {unknown[0]}, which Lightning ignores "
            f"there. Remove or move it. Such a dict takes: {', '.join(sorted(known))}."
        )
    if required not in given:
        raise TaskError(f"A dict from configure_optimizers lacks the key {required!r}.")


class Paced:
    """A scheduler that steps through `lr_scheduler_step`, at its interval and frequency."""

    def __init__(
        self, config: SchedulerConfig, attached: Attached, epochs: EpochState, every: int | None
    ) -> None:
        """`every` is None without validation, else `train.eval_every_steps` or 0."""
        self.scheduler = config.scheduler
        self.config = config
        self._attached = attached
        self._epochs = epochs
        self.reads_validation = config.reduce_on_plateau and (
            every is not None
            if config.interval == "epoch"
            else bool(every and config.frequency % every == 0)
        )
        """Whether its monitor may be validation's. Only the first step tells whose it is."""

    def schedule(self) -> Schedule:
        by_epoch = self.config.interval == "epoch"
        if self.reads_validation:
            return Schedule(self, "epoch" if by_epoch else "eval", f"eval_{column(self.monitor)}")
        return Schedule(self, "epoch" if by_epoch else "step")

    @property
    def monitor(self) -> str:
        return self.config.monitor or ""

    def step(self, metric: float | None = None) -> None:
        """The trainer calls it. A validation's `metric` comes just before the next update."""
        config = self.config
        if not config.reduce_on_plateau:
            if self._is_due():
                self._step(None)
        elif metric is not None and self.monitor not in self._epochs.latest:
            progress = self._attached.position.now()
            finished = progress.epoch if config.interval == "epoch" else progress.step - 1
            if finished % config.frequency == 0 and (config.strict or not math.isnan(metric)):
                self._step(metric)

    def awaits_validation(self) -> bool:
        """Whether the validation under way is one that it may step on."""
        is_boundary = self.config.interval == "step" or self._epochs.has_just_ended
        return is_boundary and not self._attached.position.now().rehearsal

    def follow_training(self) -> None:
        """After an update and its hooks: step a plateau that monitors a value of training."""
        config = self.config
        is_boundary = config.interval == "step" or self._epochs.has_just_ended
        if not (config.reduce_on_plateau and is_boundary and self._is_due()):
            return
        if (value := self._epochs.latest.get(self.monitor)) is not None:
            self._step(value)
        elif config.strict and not self.reads_validation:
            advice = (
                " For a value of validation, its frequency must be a multiple of "
                "train.eval_every_steps."
            )
            raise TaskError(
                f"A scheduler monitors {self.monitor!r}, which training has not logged. It has: "
                f"{', '.join(self._epochs.latest) or 'nothing'}."
                + (advice if config.interval == "step" else "")
            )

    def _is_due(self) -> bool:
        progress = self._attached.position.now()
        by_epoch = self.config.interval == "epoch"
        index = progress.epoch if by_epoch else self._epochs.batch_idx(progress.step)
        return (index + 1) % self.config.frequency == 0

    def _step(self, metric: float | None) -> None:
        position = self._attached.position
        updated = position.updated
        position.updated = updated or metric is None  # else the next update is still to come
        try:
            self._attached.module.lr_scheduler_step(self.scheduler, metric)
        finally:
            position.updated = updated

    def state_dict(self) -> Any:
        return self.scheduler.state_dict()

    def load_state_dict(self, state: Any) -> None:
        self.scheduler.load_state_dict(state)


def paced(config: SchedulerConfig, *arguments: Any) -> Paced:
    """Its class has the scheduler's name, which a resume compares and messages show."""
    return type(type(config.scheduler).__name__, (Paced,), {})(config, *arguments)
