"""A Task's data as micro-batches, each a function of its step and index alone."""

from typing import Any, NamedTuple

from elastic.config import Config
from elastic.data.datasets import as_indexable, opening_data
from elastic.data.sampler import Sampler
from elastic.errors import ConfigError, TaskError
from elastic.task import Progress, Task, set_progress
from elastic.util.seeds import seed_all


class MicroBatchId(NamedTuple):
    """Names a micro-batch: one of a step, or one of the evaluation after that step."""

    step: int
    micro_batch: int
    training: bool = True

    def seed(self, run_seed: int, purpose: str) -> None:
        """Seed the global generators for this micro-batch's "load" or "loss"."""
        # Every evaluation draws the same numbers, so that they can be compared.
        seed_all(run_seed, purpose, self.step if self.training else 0, self.micro_batch)


class IndexedSource:
    """Opens a Task's datasets on a worker, and loads any micro-batch of any step."""

    def __init__(self, task: Task, config: Config, fit_id: str) -> None:
        self._fit_id = fit_id
        self._task = task
        self._seed = config.run.seed
        train = config.train
        self.dataset = self._open("dataset")
        self.eval_dataset = self._open("eval_dataset")
        size = len(self.dataset)
        self.sampler = Sampler(
            size,
            train.global_batch_size,
            train.micro_batch_size,
            shuffle_seed=self._seed if train.shuffle else None,
            drop_last=train.drop_last,
        )
        if self.sampler.steps_per_epoch == 0:
            raise ConfigError(
                f"train.drop_last leaves nothing: the dataset has {size} samples, fewer than "
                f"train.global_batch_size ({train.global_batch_size})."
            )
        self.total_steps = (
            (train.epochs or 0) * self.sampler.steps_per_epoch
            if train.steps is None
            else train.steps
        )
        self.eval_sampler: Sampler | None = None
        if self.eval_dataset is not None:
            size = len(self.eval_dataset)
            self.eval_sampler = Sampler(size, size, train.micro_batch_size, shuffle_seed=None)
        elif train.eval_every_steps:
            raise ConfigError(
                "train.eval_every_steps is set, but the Task has no eval_dataset(). "
                "Add that method, or remove the setting."
            )

    def _open(self, method: str) -> Any:
        seed_all(self._seed, method)
        with opening_data():
            dataset = getattr(self._task, method)()
        if dataset is None and method == "eval_dataset":
            return None
        dataset = as_indexable(dataset, method, self._fit_id)
        if len(dataset) == 0:
            raise TaskError(f"{method}() returned no samples: its length is 0.")
        return dataset

    def announce(self, step: int, training: bool = True, rehearsal: bool = False) -> None:
        """Set `Task.progress` to this step."""
        epoch = self.sampler.epoch(step)
        set_progress(self._task, Progress(step, epoch, self.total_steps, training, rehearsal))

    def load(self, batch_id: MicroBatchId, purpose: str = "load") -> tuple[Any, int]:
        """The collated micro-batch, and its number of samples. `purpose` labels the seed."""
        if batch_id.training or self.eval_sampler is None:
            dataset = self.dataset
            indices = self.sampler.samples(batch_id.step, batch_id.micro_batch)
        else:
            dataset = self.eval_dataset
            indices = self.eval_sampler.samples(1, batch_id.micro_batch)
        batch_id.seed(self._seed, purpose)
        return self._task.collate(fetch(dataset, indices)), len(indices)


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    at_once = getattr(dataset, "__getitems__", None)
    return at_once(indices) if at_once else [dataset[index] for index in indices]
