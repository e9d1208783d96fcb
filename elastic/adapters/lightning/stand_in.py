"""What a module finds in `self.trainer`: one process that sees all of the data."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch

from elastic import Config, Progress, TaskError
from elastic.adapters.lightning.counters import withheld

logger = logging.getLogger(__name__)
_PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
_NOT_KEPT = (
    "self.trainer.callback_metrics[%r] was logged by a hook of training, and under from_lightning "
    "only the hooks of the same update can read it. Keep the value in a buffer."
)


class _Partial:
    """Explains a missing attribute. An AttributeError would get lost in a module's property."""

    _spelled = "self.trainer"

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(f"{self._spelled} has no {name} under from_lightning")
        known = sorted(each for each in dir(self) if not each.startswith("_"))
        raise TaskError(
            f"{self._spelled}.{name} is not available under from_lightning, where no Lightning "
            f"Trainer runs. These are: {', '.join(known)}."
        )


class _Strategy(_Partial):
    _spelled = "self.trainer.strategy"

    def __init__(self, device: torch.device, optimizers: list[Any]) -> None:
        self.root_device = device
        self._lightning_optimizers = optimizers  # where the module's optimizers() looks

    def all_gather(self, value: Any, *args: Any, **kwargs: Any) -> Any:
        return value

    broadcast = reduce = all_gather

    def barrier(self, name: str | None = None) -> None:
        """One process has nobody to wait for."""


class CallbackMetrics(dict[str, torch.Tensor]):
    def __init__(self, of_validation: dict[str, bool]) -> None:
        self._of_validation = of_validation

    def __contains__(self, name: Any) -> bool:
        found = super().__contains__(name)
        if not found and self._of_validation.get(name) is False:
            self._of_validation[name] = True
            logger.warning(
                "The module looks for %r in self.trainer.callback_metrics, and does not find it. "
                "Under from_lightning, validation's values are there only in "
                "on_validation_epoch_end.",
                name,
            )
        return found

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(
            f"{name} is not in self.trainer.callback_metrics, which has {list(self)}. Under "
            "from_lightning, validation's values are there only in on_validation_epoch_end."
        )


@dataclass
class Position:
    """Where the run is, for the hook under way."""

    progress: Callable[[], Progress]
    """Raises while the data is being opened."""
    updated: bool = False
    """The step's update is over."""
    epoch: int | None = None
    """If it is not the step's."""
    is_regrouped: bool = False
    """A step is not one batch of the training loader."""
    logged: Callable[[], dict[str, Any]] = dict
    of_validation: dict[str, bool] = field(default_factory=dict)
    """The names that validation has logged, and whether training's use of each was warned of."""

    def now(self) -> Progress:
        try:
            return self.progress()
        except TaskError:
            return Progress(step=0, epoch=0, total_steps=None, training=True)


class StandInTrainer(_Partial):
    """Its answers follow from the config and the step, so they are the same on every worker."""

    world_size = num_devices = num_nodes = 1
    global_rank = local_rank = node_rank = 0
    is_global_zero = True
    logger = progress_bar_callback = None
    loggers = callbacks = ()
    testing = predicting = fast_dev_run = False

    def __init__(
        self, module: Any, datamodule: Any, config: Config, device: torch.device, at: Position
    ) -> None:
        self._config = config
        self._at = at
        self.lightning_module = self.model = module
        self.datamodule = datamodule
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self.strategy = _Strategy(device, self.optimizers)
        self._complete = True

    def __setattr__(self, name: str, value: Any) -> None:
        if "_complete" in vars(self):
            raise TaskError(
                f"Setting self.trainer.{name} has no effect under from_lightning. Use the config, "
                "or stop the run from an elastic.Callback."
            )
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any) -> "StandInTrainer":
        return self

    def _measured(self, name: str) -> Progress:
        try:
            return self._at.progress()
        except TaskError:
            raise TaskError(
                f"self.trainer.{name} follows from the training data, and is not known while that "
                "is being opened. Read it in configure_optimizers, or later."
            ) from None

    @property
    def global_step(self) -> int:
        progress = self._at.now()
        is_finished = self._at.updated or not progress.training
        return progress.step if is_finished else max(progress.step - 1, 0)

    @property
    def current_epoch(self) -> int:
        return self._at.now().epoch if self._at.epoch is None else self._at.epoch

    @property
    def training(self) -> bool:
        return self._at.now().training

    @property
    def sanity_checking(self) -> bool:
        progress = self._at.now()
        return progress.rehearsal and not progress.training and progress.step == 0

    @property
    def validating(self) -> bool:
        return not (self.training or self.sanity_checking)

    @property
    def estimated_stepping_batches(self) -> int:
        if (steps := self._measured("estimated_stepping_batches").total_steps) is None:
            raise TaskError(
                "self.trainer.estimated_stepping_batches cannot be known for training data "
                "without a length. Give train.steps in place of train.epochs."
            )
        return steps

    @property
    def accumulate_grad_batches(self) -> int:
        if self._at.is_regrouped:
            raise TaskError(
                "self.trainer.accumulate_grad_batches has no meaning where train.global_batch_size "
                "is not the loader's batch size: batch_idx counts steps, and len(loader) does not. "
                "Use self.trainer.estimated_stepping_batches or num_training_batches."
            )
        return 1

    @property
    def num_training_batches(self) -> float:
        return self._measured("num_training_batches").steps_per_epoch or math.inf

    @property
    def max_steps(self) -> int:
        return self._config.train.steps or -1

    @property
    def max_epochs(self) -> int:
        return self._config.train.epochs or -1

    @property
    def precision(self) -> str:
        return _PRECISIONS[self._config.train.precision]

    @property
    def callback_metrics(self) -> CallbackMetrics:
        metrics = CallbackMetrics(self._at.of_validation if self.training else {})
        for name, value in self._at.logged().items():
            metrics[name] = withheld(_NOT_KEPT % name) if value is None else torch.tensor(value)
        return metrics
