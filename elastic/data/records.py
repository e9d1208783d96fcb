"""From draws to the samples that `Task.collate` gets."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import MutableMapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from elastic.data.digest import public_attributes
from elastic.data.streams import Draw, Indexed, Reference

IGNORED = -100
"""The label that torch's cross-entropy leaves out."""
_DEPTH = 16
_IMMUTABLE = frozenset([str, bytes, int, float, bool, type(None)])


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


def copied(value: Any, depth: int = _DEPTH) -> Any:
    """A copy of all that a source or `collate` is likely to change.

    `copy.deepcopy` would take all the memory behind a tensor that is a view, a record's whole
    dataset if it refers to that, and the native handles of a decoder.
    """
    kind = type(value)
    if kind in _IMMUTABLE or depth <= 0:
        return value
    if kind is dict:
        return {key: copied(item, depth - 1) for key, item in value.items()}
    if kind is list or kind is tuple:
        is_flat = _IMMUTABLE.issuperset(map(type, value))
        return kind(value if is_flat else (copied(item, depth - 1) for item in value))
    if isinstance(value, torch.Tensor):
        return value.clone()
    if hasattr(kind, "__array_interface__"):  # NumPy's arrays, and PIL's images
        return copy.deepcopy(value)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*(copied(item, depth - 1) for item in value))
    return _copied_object(value, depth)


def _copied_object(value: Any, depth: int) -> Any:
    try:
        clone = copy.copy(value)
    except (TypeError, copy.Error):  # such as an open file
        return value
    if clone is value:
        return value
    if isinstance(value, MutableMapping):
        clone.update({key: copied(item, depth - 1) for key, item in value.items()})
        return clone
    for name, item in public_attributes(value).items():
        is_another = not dataclasses.is_dataclass(item) and public_attributes(item)
        if not is_another or isinstance(item, torch.Tensor) or hasattr(item, "__array_interface__"):
            object.__setattr__(clone, name, copied(item, depth - 4))
    return clone
