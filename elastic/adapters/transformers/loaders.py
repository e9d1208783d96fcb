"""From a Trainer's DataLoaders to datasets and orders that do not depend on the workers."""

import math
import operator
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
)
from transformers import set_seed

from elastic import TaskError
from elastic.adapters.patching import replaced


def train_loader(trainer: Any) -> DataLoader:
    return _unprepared(trainer, "get_train_dataloader")


def eval_loaders(trainer: Any) -> dict[str | None, DataLoader]:
    """By the set's name, or None for a lone one."""
    if isinstance(trainer.eval_dataset, dict):
        return {n: _unprepared(trainer, "get_eval_dataloader", n) for n in trainer.eval_dataset}
    if trainer.eval_dataset is None:
        return {}
    return {None: _unprepared(trainer, "get_eval_dataloader")}


def _unprepared(trainer: Any, method: str, *arguments: Any) -> DataLoader:
    """accelerate would hide the samplers, and split the data by its own idea of the workers."""
    with replaced(trainer.accelerator, "prepare", lambda loader: loader):
        loader = getattr(trainer, method)(*arguments)
    if not isinstance(loader, DataLoader) or loader.batch_sampler is None:
        raise TaskError(
            f"{method}() must return a torch DataLoader with a batch_size or a batch_sampler, "
            "since elastic deals out its samples."
        )
    return loader


def is_stream(loader: DataLoader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def batch_size(loader: DataLoader) -> int | None:
    return getattr(loader.batch_sampler, "batch_size", None)


def drops_last(loader: DataLoader) -> bool:
    return bool(getattr(loader.batch_sampler, "drop_last", False))


def shuffles(loader: DataLoader) -> bool | None:
    """None if its order is neither that of the indices nor a plain permutation."""
    if is_stream(loader):
        return False
    batches: Any = loader.batch_sampler
    if type(batches).__iter__ is not BatchSampler.__iter__:
        return None
    sampler = batches.sampler
    if type(sampler) not in (RandomSampler, SequentialSampler):
        return None
    if getattr(sampler, "replacement", False) or len(sampler) != len(loader.dataset):  # type: ignore[arg-type]
        return None
    return type(sampler) is RandomSampler


def eval_data(loader: DataLoader) -> Any:
    if is_stream(loader) or (shuffles(loader) is not None and not drops_last(loader)):
        return loader.dataset
    return Subset(loader.dataset, [int(i) for batch in loader.batch_sampler or () for i in batch])


class SamplerPlan:
    """For `Planned`: the batches of a sampler of the Trainer's, with `group` of them in a step.

    The sampler runs through a whole epoch at a time, seeded by the epoch, so any worker can
    produce any step.
    """

    def __init__(self, loader: DataLoader, group: int, seed: int, most: int | None) -> None:
        """A batch of over `most` samples is cut into micro-batches."""
        self._sampler: Any = loader.batch_sampler
        self._group = group
        self._seed = seed
        self._most = most
        self._epochs: dict[int, list[list[int]]] = {}
        if not (batches := operator.length_hint(self._sampler)):
            raise TaskError(
                f"The Trainer's {type(self._sampler).__name__} has no length, or no batches. An "
                "epoch needs at least one."
            )
        self.steps_per_epoch = math.ceil(batches / group)

    def __call__(self, step: int) -> list[list[int]]:
        epoch, index = divmod(step - 1, self.steps_per_epoch)
        if epoch not in self._epochs:
            # Prefetching reaches into the next epoch while this one lasts.
            self._epochs = dict(list(self._epochs.items())[-1:]) | {epoch: self._draw(epoch)}
        batches = self._epochs[epoch]
        # Some samplers only estimate their length. One that runs out starts over.
        first = index % math.ceil(len(batches) / self._group) * self._group
        return [
            batch[start : start + (self._most or len(batch))]
            for batch in batches[first : first + self._group]
            for start in range(0, len(batch), self._most or len(batch))
        ]

    def _draw(self, epoch: int) -> list[list[int]]:
        seed = (self._seed + epoch) % 2**32
        set_seed(seed)
        _start_epoch(self._sampler, epoch, seed)
        if not (batches := [[int(index) for index in batch] for batch in self._sampler]):
            raise TaskError(f"The Trainer's {type(self._sampler).__name__} gave no batches.")
        return batches


def _start_epoch(sampler: Any, epoch: int, seed: int) -> None:
    if hasattr(sampler, "set_epoch"):
        sampler.set_epoch(epoch)
    if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
        generator.manual_seed(seed)
    for inner in [getattr(sampler, "sampler", None), *getattr(sampler, "batch_samplers", ())]:
        if inner is not None:
            _start_epoch(inner, epoch, seed)
