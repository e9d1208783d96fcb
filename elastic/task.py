"""What a user writes: a Task, and the Loss and the Schedule that it returns."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from elastic.errors import TaskError

if TYPE_CHECKING:
    import torch
    from torch import nn
    from torch.distributed.device_mesh import DeviceMesh
    from torch.optim import Optimizer


@dataclass(frozen=True)
class Loss:
    """A micro-batch's loss, with what else `Task.loss` has to say about it."""

    value: torch.Tensor | Sequence[torch.Tensor | None] | None
    """A scalar: the mean over `weight` items. Or a list with one for each optimizer, where None
    lets that optimizer sit the step out. An evaluation that only predicts may give None."""
    weight: float | torch.Tensor | None = None
    """How many items the mean is over (tokens, say). By default, the number of samples."""
    metrics: Mapping[str, Any] | None = None
    """Scalars for the history, averaged with the same weights."""
    outputs: Mapping[str, Any] | None = None
    """Tensors or lists for `Task.eval_metrics`, joined along their first dimension."""
    sums: Mapping[str, Any] | None = None
    """Tensors to add over the step's micro-batches, for `self.progress.sums` in `after_update`."""


@dataclass(frozen=True)
class Schedule:
    """For `Task.scheduler` to return: a scheduler, and when it steps."""

    scheduler: Any
    interval: Literal["step", "epoch", "eval"]
    """After each update of its optimizer, each epoch, or each `train.eval_every_steps`."""
    metric: str | None = None
    """A column of the history, whose latest value is passed to the scheduler's `step()`."""


class MissingSum(KeyError):
    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it


class StepSums(dict[str, Any]):
    """`Progress.sums`, which explains a missing key."""

    def __missing__(self, name: str) -> NoReturn:
        raise MissingSum(
            f"self.progress.sums has no {name!r}, only {list(self)}. It is filled for "
            "after_update() alone, with the keys of this step's Loss.sums."
        )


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
    dataset: str | None = None
    """The name of the set under evaluation, if `eval_dataset()` gives several."""
    sums: Mapping[str, Any] = field(default_factory=StepSums, compare=False)
    """In `after_update`: `Loss.sums`, added over all of the step's micro-batches."""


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
        """A scheduler, which steps once an update; a `Schedule`; a list of those; or None."""
        return None

    def collate(self, samples: list[Any]) -> Any:
        """Make a micro-batch of these samples. By default, torch's `default_collate`."""
        from torch.utils.data import Dataset, default_collate

        if isinstance(samples[0], Dataset) and not isinstance(samples[0], Mapping | Sequence):
            raise TaskError(
                "A sample is itself a Dataset. Join datasets with ConcatDataset, or name several "
                'evaluation sets: return {"a": a, "b": b}.'
            )
        return default_collate(samples)

    def after_update(self, model: Any) -> Loss | None:
        """Runs on every worker after each update, without gradients: update an EMA here.

        It may return `Loss(None, metrics=...)`, which adds those to the step's row.
        """
        return None

    def eval_dataset(self) -> Any:
        """Samples to score in eval mode and without gradients, a dict of named sets, or None."""
        return None

    def eval_metrics(self, outputs: dict[str, Any]) -> Mapping[str, Any]:
        """Numbers or text, from all `Loss.outputs` of an evaluation set in dataset order."""
        return {}

    def parallelize(self, model: Any, mesh: DeviceMesh) -> nn.Module:
        """Apply a tensor-parallel or FSDP2 plan to `model`, and return it.

        Runs only on a mesh of several workers, whose dims are "shard" and "tensor".
        """
        return model

    def export_model(self, model: Any, folder: str) -> None:
        """Write the trained `model` into `folder`, for `elastic export` and `Result.export`.

        It runs in the exporting process, after `setup()`, on a whole model on the CPU. By default
        it calls `model.save_pretrained`, or without that writes `model.safetensors`.
        """
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(folder)
            return
        import torch
        from safetensors.torch import save_file

        # Copies, since safetensors takes neither tied nor strided tensors.
        tensors = {
            key: value.clone(memory_format=torch.contiguous_format)
            for key, value in model.state_dict().items()
            if isinstance(value, torch.Tensor)
        }
        save_file(tensors, os.path.join(folder, "model.safetensors"))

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


class JointTask(Task):
    """A Task whose loss is over the whole global batch, such as a contrastive one.

    It has `embed` and `joint_loss` in place of `loss`. Each micro-batch is embedded twice under one
    seed, first without gradients, so that only one micro-batch's activations are in memory.
    """

    def embed(self, model: Any, batch: Any) -> torch.Tensor | Mapping[str, torch.Tensor]:
        """All that `joint_loss` needs of one micro-batch, labels included."""
        raise NotImplementedError

    def joint_loss(self, model: Any, embeddings: Any) -> torch.Tensor | Loss:
        """The loss of the global batch, whose embeddings are joined along their first dimension."""
        raise NotImplementedError

    def loss(self, model: Any, batch: Any) -> torch.Tensor | Loss:
        """The loss of `batch` taken as a whole global batch, for a unit test or a plain loop."""
        return self.joint_loss(model, self.embed(model, batch))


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


def overrides(task: Task, method: str, base: type[Task] = Task) -> bool:
    """Whether the Task has its own `method`, and not the default."""
    return getattr(getattr(task, method), "__func__", None) is not getattr(base, method)


def is_function(value: Any) -> bool:
    """Whether `value` is callable and has no state, unlike an `nn.Module`."""
    return callable(value) and not hasattr(value, "state_dict")


def method_of(task: Task, name: str) -> Callable[..., Any]:
    """The Task's method `name`, even after it has hidden itself with `self.model = ...`."""
    if is_function(vars(task).get(name)):
        return vars(task)[name]
    return inspect.getattr_static(type(task), name).__get__(task, type(task))
