"""The evaluation sets, cut into the batches that get one loss each."""

from dataclasses import dataclass, replace
from typing import Any

from elastic.data.opener import Opener, described, is_streamed, named_sets, source_names
from elastic.data.planned import Planned
from elastic.data.sampler import Picks, Sampler
from elastic.data.spooled import Spooled
from elastic.errors import TaskError


@dataclass(frozen=True)
class EvalSet:
    """A batch is one micro-batch, or for a JointTask a global batch. Both count from 0."""

    name: str | None
    dataset: Any
    sampler: Sampler
    """Its steps are the batches."""
    batches: int

    @property
    def prefix(self) -> str:
        """What its columns in the history start with."""
        return "eval_" if self.name is None else f"eval_{self.name}_"

    @property
    def title(self) -> str:
        return "eval_dataset()" if self.name is None else f"eval_dataset()[{self.name!r}]"

    @property
    def _stride(self) -> int:
        return self.sampler.micro_batches(1)

    def micro_batches(self, batch: int) -> range:
        first = batch * self._stride
        return range(first, first + self.sampler.micro_batches(batch + 1))

    def picks(self, micro_batch: int) -> Picks:
        batch, within = divmod(micro_batch, self._stride)
        return self.sampler.picks(batch + 1, within)

    def batch_size(self, micro_batch: int) -> int:
        """The samples of the batch that has this micro-batch."""
        return self.sampler.batch_size(micro_batch // self._stride + 1)

    def describe(self) -> str:
        return ("" if self.name is None else f"{self.name}: ") + described(self.dataset)

    def sample(self, samples: int) -> "EvalSet":
        """A random part of it, in whole batches: at least two, and at least so many samples."""
        batch = self.sampler.batch_size(1)
        if (batches := max(2, -(-samples // batch))) >= self.batches:
            return self
        micro_batch = len(self.picks(0).indices)
        sampler = Sampler(self.sampler.size, batch, micro_batch, shuffle_seed=0)
        return replace(self, sampler=sampler, batches=batches)


def open_sets(
    opener: Opener, batch: int, micro_batch: int, fit_id: str
) -> dict[str | None, EvalSet]:
    sets = {}
    for path, data in named_sets(opener.data).items():
        name = path[0] if path else None
        if isinstance(data, Planned) or source_names(data):
            raise TaskError(
                f"{opener.name(path)} has a Mixture or a Planned, and those never end. An "
                "evaluation scores each sample once: return the data itself, or a dict of its "
                "sources."
            )
        opener.progress = replace(opener.progress, dataset=name)
        dataset: Any
        if is_streamed(data):
            dataset, permutation = Spooled(opener, data, path, fit_id), None
        else:
            dataset, permutation = opener.open_indexed(data, path)
        sampler = Sampler(len(dataset), batch, micro_batch, permutation=permutation)
        sets[name] = EvalSet(name, dataset, sampler, sampler.steps_per_epoch)
    return sets
