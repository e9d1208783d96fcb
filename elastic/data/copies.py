"""Copies of a stream's records, which neither the source nor `collate` can change afterwards.

`copy.deepcopy` would take all the memory behind a tensor that is a view, a record's whole dataset
if it refers to that, and the native handles of a decoder.
"""

import copy
import dataclasses
import io
from collections import deque
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import Dataset

from elastic.data.digest import attributes

_DEPTH = 16
_OBJECT_COST = 4
_DATA = (dict, list, torch.Tensor, SimpleNamespace)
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
    if hasattr(kind, "__del__") and not isinstance(value, io.BytesIO | io.StringIO):
        return value  # a copy would free the original's handle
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
        if _holds_items_of(value, item) or not (name.startswith("_") or _is_shared(item)):
            object.__setattr__(clone, name, copied(item, depth - _OBJECT_COST))
    return clone


def _holds_items_of(value: Any, item: Any) -> bool:
    """A mapping that is no dict may be a file, so its copy gets its own store and no writes."""
    if not (isinstance(value, Mapping) and isinstance(item, dict)):
        return False
    return all(key in item and item[key] is value[key] for key in value)


def _is_shared(item: Any) -> bool:
    """Whether an attribute may be the dataset or the tool that the record came from."""
    is_data = isinstance(item, _DATA) or hasattr(type(item), "__array_interface__")
    if is_data or dataclasses.is_dataclass(item):
        return False
    return isinstance(item, Dataset) or any(not name.startswith("_") for name in attributes(item))
