"""From draws to the samples that `Task.collate` gets."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.data.copies import copied
from elastic.data.streams import Draw, Indexed, Reference

IGNORED = -100
"""The label that torch's cross-entropy leaves out."""


class Pieces(NamedTuple):
    """The documents, or parts of them, in one packed sample."""

    documents: list[np.ndarray]
    """Each has two rows: token ids and labels."""
    length: int

    def sample(self) -> dict[str, torch.Tensor]:
        lengths = [document.shape[1] for document in self.documents]
        lengths.append(padding := self.length - sum(lengths))
        tokens, labels = np.concatenate(
            [*self.documents, np.repeat([[0], [IGNORED]], padding, axis=1)], axis=1
        )
        positions = np.concatenate([np.arange(length) for length in lengths])
        columns = {
            "input_ids": tokens,
            "labels": np.where(positions == 0, IGNORED, labels),
            "position_ids": positions,
            "document_ids": np.repeat([*range(len(self.documents)), -1], lengths),
        }
        return {name: torch.from_numpy(column) for name, column in columns.items()}


def fetch(dataset: Any, indices: list[int]) -> list[Any]:
    at_once = getattr(dataset, "__getitems__", None)
    return at_once(indices) if at_once else [dataset[index] for index in indices]


def resolve(draws: Sequence[Draw], indexed: Sequence[Indexed]) -> list[Any]:
    """The samples, which the caller may change: a draw can be loaded again."""
    samples: list[Any] = [None] * len(draws)
    slots: dict[tuple[int, int], list[int]] = defaultdict(list)
    for slot, (_, item, _) in enumerate(draws):
        if type(item) is Reference:
            slots[item.dataset, item.epoch].append(slot)
        else:
            samples[slot] = item.sample() if type(item) is Pieces else copied(item)
    for (number, epoch), own in slots.items():
        dataset, permutation = indexed[number]
        references = [draws[slot].item for slot in own]
        positions = [reference.position for reference in references]
        permutation.prefetch(epoch, range(min(positions), max(positions) + 1))
        fetched = fetch(dataset, [reference.row for reference in references])
        for slot, sample in zip(own, fetched, strict=True):
            samples[slot] = sample
    return samples
