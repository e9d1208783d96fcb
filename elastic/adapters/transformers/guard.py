"""Keeping callbacks from using the driver's model as if it were the one that trains."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from elastic import TaskError
from elastic.adapters.transformers.reach import reachable_values

_ADVICE = (
    "Callbacks run in the driver, apart from the workers' models and optimizers. Change training "
    "in compute_loss(), by self.state.global_step, and score the model in compute_metrics or "
    "prediction_step(). To thaw or change weights, write an elastic.Task with after_update()."
)
_OF_THE_SHAPE = ("numel", "size", "dim", "element_size", "__hash__", "__len__", "is_floating_point")
_READABLE = ("shape", "dtype", "ndim", "requires_grad")


class _NoWeights(TorchFunctionMode):
    """Many operations on a meta tensor succeed, and do nothing."""

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        reads_shape = name in _OF_THE_SHAPE or (
            name == "__get__" and getattr(func.__self__, "__name__", "") in _READABLE
        )
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor))
        if not reads_shape and any(each.is_meta for each in tensors):
            raise TaskError(f"{self._title} uses the model's weights. {_ADVICE}")
        return func(*args, **(kwargs or {}))


class Rates:
    """Stands in for the optimizer and the scheduler, with the last step's learning rate."""

    def __init__(self, rate: float) -> None:
        self.param_groups = [{"lr": rate}]

    def get_last_lr(self) -> list[float]:
        return [self.param_groups[0]["lr"]]

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"A callback's optimizer and scheduler have no {name}. {_ADVICE}")


@contextlib.contextmanager
def guarded(title: str, trainer: Any, watches: bool, named: set[str]) -> Iterator[None]:
    """Raises if the block, a hook called `title`, uses weights or changes a setting.

    What training merely could read gets a warning, once for each hook that is not yet `named`.
    """
    settings = _settings(trainer) if watches else {}
    searches = watches and title not in named
    within_reach = reachable_values(trainer) if searches else {}
    with _NoWeights(title):
        yield
    if watches and (name := _changed(settings, _settings(trainer))):
        raise TaskError(f"{title} changes {name}, which no worker would see. {_ADVICE}")
    if searches and (name := _changed(within_reach, reachable_values(trainer))):
        named.add(title)
        warnings.warn(
            f"from_transformers: {title} changes {name}, which no worker sees. If training reads "
            f"it, the run differs from the stock trainer's. {_ADVICE}",
            stacklevel=1,
        )


def _changed(before: dict[str, str], after: dict[str, str]) -> str | None:
    return next((name for name in before | after if before.get(name) != after.get(name)), None)


def _settings(trainer: Any) -> dict[str, str]:
    """As text, under which NaN equals itself."""
    owners = {"trainer": trainer, "args": trainer.args}
    owners |= dict(trainer.model.named_modules(prefix="model"))
    for name in ("loss", "data_collator", "train_dataset"):
        owners[f"trainer.{name}"] = getattr(trainer, name, None)
    owners["model.config"] = getattr(trainer.model, "config", None)
    spaces = {name: getattr(owner, "__dict__", {}) for name, owner in owners.items()}
    spaces["optimizer"] = trainer.callback_handler.optimizer.param_groups[0]
    return {
        f"{name}.{key}": repr(value)
        for name, space in spaces.items()
        for key, value in space.items()
        if isinstance(value, int | float | str) or key == "scaling"  # a dict, in LoRA's layers
    }
