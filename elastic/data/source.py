"""A Task's data as micro-batches. The step knows no more of the data than this."""

from collections.abc import Sized
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from elastic.config import Config
from elastic.data.eval_sets import open_sets
from elastic.data.host import Host
from elastic.data.opener import Opener, is_streamed, source_names
from elastic.data.planned import Plan, Planned, PlannedSampler
from elastic.data.reader import StepReader
from elastic.data.records import fetch, resolve
from elastic.data.sampler import Picks, Sampler, StepSampler, steps_per_epoch
from elastic.data.stream_sampler import StreamSampler
from elastic.errors import ConfigError
from elastic.task import JointTask, Progress, Task, set_progress
from elastic.util.seeds import seed_all


class MicroBatchId(NamedTuple):
    """Names a micro-batch: one of a step, or one of the evaluation after that step."""

    step: int
    micro_batch: int
    training: bool = True
    dataset: str | None = None
    """The evaluation set's name."""

    def seed(self, run_seed: int, purpose: str) -> None:
        """Seed the global generators for this micro-batch's "load" or "loss"."""
        # Every evaluation draws the same numbers, so that they can be compared.
        seed_all(run_seed, purpose, self.step if self.training else 0, self.micro_batch)


class Source:
    """Opens a Task's data on a worker, and loads the micro-batches that `sampler` picks."""

    def __init__(self, task: Task, config: Config, fit_id: str, host: Host) -> None:
        self.host = host
        self._task = task
        self._seed = config.run.seed
        train = self._train = config.train
        opener = Opener(task, "dataset", config, fit_id, host)
        self.sampler = self._sampler(opener)
        self.has_epochs = not (isinstance(opener.data, Planned) or source_names(opener.data))
        self.indexed = opener.indexed
        """The datasets whose samples are fetched by index. A Mixture may have several."""
        datasets = [each.dataset for each in self.indexed]
        self.dataset: Any = datasets[0] if len(datasets) == 1 else datasets
        """Those as one object, for the search for hidden state. An iterable's state is no fault."""
        self.total_steps = train.steps
        """None where it cannot be known. `ends_after` has the last word."""
        self.knows_length = not (train.epochs and isinstance(self.sampler, StreamSampler))
        """False if `total_steps` is unknown, or only follows from what an iterable claims."""
        if train.epochs and self.sampler.steps_per_epoch:
            self.total_steps = train.epochs * self.sampler.steps_per_epoch
        self.descriptions = {"dataset()": opener.describe(opener.data)}
        """What a joiner and a resume must have too."""
        opener.progress = Progress(
            0, 0, self.total_steps, True, False, self.sampler.steps_per_epoch
        )

        evaluation = Opener(task, "eval_dataset", config, fit_id, host)
        evaluation.progress = replace(opener.progress, training=False)
        batch = train.global_batch_size if isinstance(task, JointTask) else train.micro_batch_size
        self.eval_sets = open_sets(evaluation, batch, train.micro_batch_size, fit_id)
        """By name. A lone set has the name None."""
        sets = {name: each.dataset for name, each in self.eval_sets.items()}
        self.eval_dataset: Any = sets.get(None, sets or None)
        """Those as one object, for the search for hidden state."""
        self.descriptions["eval_dataset()"] = (
            "; ".join(each.describe() for each in self.eval_sets.values()) or "none"
        )
        if train.eval_every_steps and not self.eval_sets:
            raise ConfigError(
                "train.eval_every_steps is set, but the Task has no eval_dataset(). "
                "Add that method, or remove the setting."
            )

    def _sampler(self, opener: Opener) -> StepSampler:
        train = self._train
        data = opener.data
        sources = source_names(data)
        if train.steps is None and (sources or isinstance(data, Planned)):
            raise ConfigError(
                f"dataset() has a {'Mixture' if sources else 'Planned'}, which has no epochs. Give "
                "train.steps in place of train.epochs."
            )
        plan = None
        if isinstance(data, Planned):
            plan = Plan(data, opener.planning)
            data = data.data
        if is_streamed(data) or isinstance(data, Planned):
            reader = StepReader(partial(opener.stream, data), train, plan, sources)
            size = 0 if plan else _stated_length(data)
            steps = steps_per_epoch(size, train.global_batch_size, train.drop_last) or None
            return StreamSampler(reader, train.epochs, steps, self.host)
        if plan:
            return PlannedSampler(plan, len(opener.open_indexed(data).dataset))
        dataset, permutation = opener.open_indexed(data, batch=train.global_batch_size)
        sampler = Sampler(
            len(dataset),
            train.global_batch_size,
            train.micro_batch_size,
            permutation=permutation,
            drop_last=train.drop_last,
        )
        if sampler.steps_per_epoch == 0:
            raise ConfigError(
                f"train.drop_last leaves nothing: the dataset has {len(dataset)} samples, fewer "
                f"than train.global_batch_size ({train.global_batch_size})."
            )
        return sampler

    def ends_after(self, step: int) -> bool:
        """Whether the run is over once `step` is. Of a stream, ask only about steps it has read."""
        if self._train.steps is not None:
            return step >= self._train.steps
        return self.sampler.ends_after(step, self._train.epochs or 0)

    def announce(
        self,
        step: int,
        training: bool = True,
        rehearsal: bool = False,
        epoch: int | None = None,
        dataset: str | None = None,
    ) -> None:
        """Set `Task.progress` to this step."""
        progress = Progress(
            step=step,
            epoch=self.sampler.epoch(step) if epoch is None else epoch,
            total_steps=self.total_steps,
            training=training,
            rehearsal=rehearsal,
            steps_per_epoch=self.sampler.steps_per_epoch,
            dataset=dataset,
        )
        set_progress(self._task, progress)

    def picks(self, batch_id: MicroBatchId) -> Picks:
        if batch_id.training:
            return self.sampler.picks(batch_id.step, batch_id.micro_batch)
        return self.eval_sets[batch_id.dataset].picks(batch_id.micro_batch)

    def micro_batches(self, step: int) -> list[MicroBatchId]:
        return [MicroBatchId(step, index) for index in range(self.sampler.micro_batches(step))]

    def batch_size(self, batch_id: MicroBatchId) -> int:
        """The samples of the step, or the evaluation set's batch, that this is a part of."""
        if batch_id.training:
            return self.sampler.batch_size(batch_id.step)
        return self.eval_sets[batch_id.dataset].batch_size(batch_id.micro_batch)

    def samples(self, picks: Picks, training: bool = True, name: str | None = None) -> list[Any]:
        if picks.draws is not None:
            return resolve(picks.draws, self.indexed)
        if training:
            dataset, permutation = self.indexed[0]
        else:
            eval_set = self.eval_sets[name]
            dataset, permutation = eval_set.dataset, eval_set.sampler.permutation
        if picks.positions is not None:
            permutation.prefetch(picks.epoch, picks.positions)
        return fetch(dataset, picks.indices)

    def load(
        self, batch_id: MicroBatchId, purpose: str = "load", picks: Picks | None = None
    ) -> tuple[Any, int]:
        """The collated micro-batch, and its number of samples. `purpose` labels the seed.

        A loader's child is given the `picks`, since its own sampler stands still.
        """
        picks = picks or self.picks(batch_id)
        batch_id.seed(self._seed, purpose)
        samples = self.samples(picks, batch_id.training, batch_id.dataset)
        return self._task.collate(samples), len(picks.indices)


def _stated_length(data: Any) -> int:
    """An iterable's `__len__`, or 0. Some have one that raises where they do not know."""
    try:
        return len(data) if isinstance(data, Sized) else 0
    except (TypeError, NotImplementedError):
        return 0
