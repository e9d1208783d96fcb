"""From DataLoaders to the datasets that the trainer makes batches of."""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate, islice
from typing import Any, NamedTuple

from torch.utils import data
from torch.utils.data import DataLoader, Dataset, IterableDataset

from elastic import TaskError


@dataclass(frozen=True)
class TrainingLoader:
    """What a training DataLoader says about its batches."""

    loader: DataLoader
    dataset: Any
    batch_size: int | None
    """None if each sample is already a batch."""
    shuffle: bool
    drop_last: bool

    @classmethod
    def of(cls, loader: Any) -> "TrainingLoader":
        if loader is None:
            raise TaskError(
                "There is no training data. Let make_data() return a DataLoader, or give the "
                "DataModule or the module a train_dataloader()."
            )
        _check(loader, "training", "Join several datasets with ConcatDataset or StackDataset.")
        if isinstance(loader.dataset, IterableDataset):
            return cls(loader, loader.dataset, loader.batch_size, False, loader.drop_last)
        if (batches := loader.batch_sampler) is None:
            dataset, shuffle = _order(loader.dataset, loader.sampler)
            return cls(loader, dataset, None, shuffle, False)
        if type(batches) is not data.BatchSampler:
            raise _unknown_sampler(batches)
        dataset, shuffle = _order(loader.dataset, batches.sampler)
        return cls(loader, dataset, batches.batch_size, shuffle, batches.drop_last)

    def collate(self, samples: list[Any]) -> Any:
        return self.loader.collate_fn(samples if self.batch_size else samples[0])

    def length(self) -> int | None:
        """In samples. None for an iterable, whose own claim may be wrong."""
        return None if isinstance(self.dataset, IterableDataset) else len(self.dataset)


def _order(dataset: Any, sampler: Any) -> tuple[Any, bool]:
    """The samples that `sampler` goes through in an epoch, and whether it shuffles them."""
    kind = type(sampler)
    if kind is data.SubsetRandomSampler:
        return data.Subset(dataset, [int(index) for index in sampler.indices]), True
    if kind in (list, range):
        return data.Subset(dataset, sampler), False
    if kind is data.DistributedSampler:
        return dataset, sampler.shuffle
    if kind is data.SequentialSampler and len(sampler) == len(dataset):
        return dataset, False
    if kind is data.RandomSampler and len(sampler) == len(dataset) and not sampler.replacement:
        return dataset, True
    raise _unknown_sampler(sampler)


def _unknown_sampler(sampler: Any) -> TaskError:
    return TaskError(
        f"The training loader's {type(sampler).__name__} cannot be honoured: the trainer goes "
        "through each sample once an epoch, in an order that every worker can compute. Remove the "
        "sampler, and repeat or drop samples in the dataset. For other orders, write an "
        "elastic.Task with elastic.data.Mixture or Planned."
    )


def _check(loader: Any, purpose: str, advice: str) -> None:
    kind = type(loader)
    if not isinstance(loader, DataLoader):
        raise TaskError(f"The {purpose} data is a {kind.__name__}, not a DataLoader. {advice}")
    if kind.__iter__ is not DataLoader.__iter__:
        raise TaskError(
            f"The {purpose} loader's class, {kind.__name__}, has its own __iter__, which would "
            "never run: the trainer reads the dataset itself. Move that code into collate_fn."
        )


def validation_loaders(given: Any) -> list[DataLoader]:
    if given is None:
        return []
    if isinstance(given, Mapping):
        given = list(given.values())
    loaders = list(given) if isinstance(given, list | tuple) else [given]
    for loader in loaders:
        _check(loader, "validation", "Give one, or a list of them.")
    return loaders


class Slot(NamedTuple):
    """A sample of the evaluation set. The first of a loader's batch carries all of that batch.

    So `validation_step` gets exactly the loader's batches, whatever `train.micro_batch_size` is,
    and all loaders make one set, with one call of `on_validation_epoch_end`.
    """

    loader: int = 0
    batch_idx: int = 0
    size: int = 0
    """The batch's samples. 0 in a slot that carries nothing."""
    samples: Any = None


def validation_set(loaders: list[DataLoader]) -> Any:
    if any(isinstance(loader.dataset, IterableDataset) for loader in loaders):
        return lambda: _streamed_slots(loaders)
    return ValidationSet(loaders)


class ValidationSet(Dataset):
    def __init__(self, loaders: list[DataLoader]) -> None:
        self.datasets = [loader.dataset for loader in loaders]
        self._batches = tuple(
            (number, batch_idx, size, indices)
            for number, loader in enumerate(loaders)
            for batch_idx, (size, indices) in enumerate(_index_batches(loader))
        )
        self._starts = (0, *accumulate(size for _, _, size, _ in self._batches))

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> Slot:
        place = bisect_left(self._starts, index)
        if self._starts[place] != index:
            return Slot()
        number, batch_idx, size, indices = self._batches[place]
        return Slot(number, batch_idx, size, _fetch(self.datasets[number], indices))


class _Unbatched(NamedTuple):
    """The key of a sample that is a batch by itself."""

    key: Any


def _index_batches(loader: DataLoader) -> Iterator[tuple[int, Any]]:
    if loader.batch_sampler is None:
        return ((1, _Unbatched(key)) for key in loader.sampler)
    return ((len(indices), tuple(indices)) for indices in loader.batch_sampler)


def _fetch(dataset: Any, indices: Any) -> Any:
    if isinstance(indices, _Unbatched):
        return dataset[indices.key]
    if whole_batch := getattr(dataset, "__getitems__", None):
        return whole_batch(list(indices))
    return [dataset[index] for index in indices]


def _streamed_slots(loaders: list[DataLoader]) -> Iterator[Slot]:
    for number, loader in enumerate(loaders):
        for batch_idx, (size, samples) in enumerate(_read_batches(loader)):
            yield Slot(number, batch_idx, size, samples)
            yield from [Slot()] * (size - 1)


def _read_batches(loader: DataLoader) -> Iterator[tuple[int, Any]]:
    if not isinstance(loader.dataset, IterableDataset):
        for size, indices in _index_batches(loader):
            yield size, _fetch(loader.dataset, indices)
    elif loader.batch_size is None:
        yield from ((1, sample) for sample in loader.dataset)
    else:
        records = iter(loader.dataset)
        while samples := list(islice(records, loader.batch_size)):
            if len(samples) == loader.batch_size or not loader.drop_last:
                yield len(samples), samples
