"""Copies of a stream's records, which neither the source nor `collate` can change afterwards.

`copy.deepcopy` would take all the memory behind a tensor that is a view, a record's whole dataset
if it refers to that, and the native handles of a decoder.
"""

import copy
import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import torch
from torch.utils.data import Dataset

from elastic.data.digest import attributes

_DEPTH = 16
_OBJECT_COST = 4
_IMMUTABLE = frozenset([str, bytes, int, float, bool, type(None)])


def copied(value: Any, depth: int = _DEPTH) -> Any:
    """It reaches into containers and public attributes, and leaves datasets and handles shared."""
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
    if hasattr(kind, "__del__"):  # a copy would free the original's handle
        return value
    return _copied_object(value, depth)


def _copied_object(value: Any, depth: int) -> Any:
    try:
        clone = copy.copy(value)
    except (TypeError, copy.Error):  # such as a lock
        return value
    if clone is value:
        return value
    if isinstance(value, dict):
        for key, item in value.items():  # not `update`, which adds in a Counter
            clone[key] = copied(item, depth - 1)
        return clone
    if isinstance(value, list | deque):
        clone.clear()
        clone.extend(copied(item, depth - 1) for item in value)
    for name, item in attributes(value).items():
        # Any other mapping may be a file, so it is not written to. Its own dict is copied.
        holds_items = isinstance(value, Mapping) and isinstance(item, dict)
        if holds_items or not (name.startswith("_") or _is_shared(item)):
            object.__setattr__(clone, name, copied(item, depth - _OBJECT_COST))
    return clone


def _is_shared(item: Any) -> bool:
    """Whether an attribute looks like the dataset or the tool that the record came from."""
    is_data = isinstance(item, Mapping | list | tuple | deque | torch.Tensor | bytearray | set)
    if is_data or dataclasses.is_dataclass(item) or hasattr(type(item), "__array_interface__"):
        return False
    if isinstance(item, Dataset | Iterator):
        return True
    # Without public attributes, a copy goes no deeper than the class's own `__copy__`.
    is_walked = any(not name.startswith("_") for name in attributes(item))
    return is_walked and (callable(item) or isinstance(item, Sized))
