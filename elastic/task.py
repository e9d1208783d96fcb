"""What a user writes: a Task, and the Loss that it returns."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from elastic.errors import TaskError

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.optim import Optimizer


@dataclass(frozen=True)
class Loss:
    """A micro-batch's loss, with what else `Task.loss` has to say about it."""

    value: torch.Tensor
    """A scalar: the mean over `weight` items."""
    weight: float | torch.Tensor | None = None
    """How many items the mean is over (tokens, say). By default, the number of samples."""
    metrics: Mapping[str, Any] | None = None
    """Scalars for the history, averaged with the same weights."""
    outputs: Mapping[str, Any] | None = None
    """Tensors or lists for `Task.eval_metrics`, joined along their first dimension."""


@dataclass(frozen=True)
class Progress:
    """How far the run has come. A Task reads it as `self.progress`."""

    step: int
    """The step under way or under evaluation, from 1, as in the history. 0 before the first."""
    epoch: int
    """The epoch of `step`, from 0."""
    total_steps: int | None
    """None if `train.epochs` is given for data of unknown length."""
    training: bool
    """False during evaluation."""
    rehearsal: bool = False
    """True in a throw-away pass. Keep such passes out of your logs, but compute the same."""
    steps_per_epoch: int | None = None
    """None where it cannot be known, or the data has no epochs."""


class Task:
    """A model, its optimizer, its data and its loss.

    A Task is pickled to every worker. Nothing on `self` is saved: state belongs in the model.
    Every method runs under a seed that does not depend on the worker.
    """

    def model(self) -> nn.Module:
        """The bare module, without DDP. It must be the same on every worker."""
        raise NotImplementedError

    def optimizer(self, model: Any) -> Optimizer | Sequence[Optimizer]:
        """An optimizer, or a list of them, over the parameters of `model`."""
        raise NotImplementedError

    def dataset(self) -> Any:
        """The samples: with `__len__` and `__getitem__`, an iterable, or one of `elastic.data`."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> torch.Tensor | Loss:
        """The mean loss of one micro-batch."""
        raise NotImplementedError

    def setup(self, device: torch.device) -> None:
        """Runs first, once on each worker: load a tokenizer or a frozen teacher."""

    def scheduler(self, optimizer: Any) -> Any:
        """A scheduler for this optimizer, or None. It steps once for each update."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Make a micro-batch of these samples. By default, torch's `default_collate`."""
        from torch.utils.data import default_collate

        return default_collate(samples)

    def after_update(self, model: Any) -> None:
        """Runs on every worker after each update, without gradients: update an EMA here."""

    def eval_dataset(self) -> Any:
        """Samples to score with `loss`, in eval mode and without gradients, or None."""
        return None

    def eval_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        """Metrics of all `Loss.outputs` of an evaluation, joined in dataset order."""
        return {}

    def parallelize(self, model: Any, mesh: DeviceMesh) -> nn.Module:
        """Apply a tensor-parallel or FSDP2 plan to `model`, and return it.

        Runs only on a mesh of several workers, whose dims are "shard" and "tensor".
        """
        return model

    @property
    def progress(self) -> Progress:
        """Workers set it. So may a unit test: `task.progress = Progress(...)`."""
        if (progress := self.__dict__.get("_elastic_progress")) is None:
            raise TaskError(
                "self.progress is known on a worker from optimizer() on, once the length of the "
                "dataset is. Read it there, or in scheduler(), loss() or after_update(). In a unit "
                "test, set it first: task.progress = elastic.Progress(step=1, epoch=0, "
                "total_steps=10, training=True), or on a frozen dataclass "
                "object.__setattr__(task, 'progress', ...)."
            )
        return progress

    @progress.setter
    def progress(self, progress: Progress) -> None:
        if not isinstance(progress, Progress):
            raise AttributeError(
                f"self.progress holds the run's elastic.Progress, not a {type(progress).__name__}. "
                "Give your attribute another name."
            )
        set_progress(self, progress)


def set_progress(task: Task, progress: Progress | None) -> None:
    # Through __dict__, so that a frozen dataclass can be a Task.
    if progress is None:
        task.__dict__.pop("_elastic_progress", None)
    else:
        task.__dict__["_elastic_progress"] = progress


@contextlib.contextmanager
def showing(task: Task, progress: Progress | None) -> Iterator[None]:
    """`task.progress` is this during the block, and then what it was."""
    before = task.__dict__.get("_elastic_progress")
    set_progress(task, progress)
    try:
        yield
    finally:
        set_progress(task, before)


def overrides(task: Task, method: str) -> bool:
    """Whether the Task has its own `method`, and not the default."""
    return getattr(getattr(task, method), "__func__", None) is not getattr(Task, method)


def is_function(value: Any) -> bool:
    """Whether `value` is callable and has no state, unlike an `nn.Module`."""
    return callable(value) and not hasattr(value, "state_dict")


def method_of(task: Task, name: str) -> Callable[..., Any]:
    """The Task's method `name`, even after it has hidden itself with `self.model = ...`."""
    if is_function(vars(task).get(name)):
        return vars(task)[name]
    return inspect.getattr_static(type(task), name).__get__(task, type(task))
