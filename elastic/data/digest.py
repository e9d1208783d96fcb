"""Digests of a stream's records, by which workers know that they read the same.

Cursors in checkpoints hold them, so the bytes of a value must not change. An object's private
attributes are left out: they often hold a handle or a cache of the process's own.
"""

import array
import dataclasses
import datetime
import enum
import functools
import io
import numbers
import os
import re
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch.utils.data import Dataset

from elastic.comm.shards import digest_of

Update = Callable[[Any], None]
_DEPTH = 24
_OBJECT_COST = 10
"""Of that depth, for an object that is no dataclass: it may refer to its whole dataset."""
_PRIVATE_BYTES = 64 << 20
"""A larger private array is taken for the dataset, and never read."""
_PATH = re.compile(r"/[^/*\n][^\n]{0,4095}")
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_PRINTED = (numbers.Number, np.generic, type(None), range, uuid.UUID, enum.Enum, *_TIMES)


def digest(value: Any, for_changes: bool = False) -> str:
    """`for_changes` is for comparing a record with itself: with private arrays, and no dataset."""
    hashed = xxhash.xxh3_64()
    _Walk(hashed.update, hashed.update, for_changes).feed(value, _DEPTH)
    return hashed.hexdigest()


def is_opaque(value: Any) -> bool:
    """Whether its digest covers nothing but the keys of mappings."""
    hashed = xxhash.xxh3_64()
    _Walk(hashed.update, lambda _: None, False).feed(value, _DEPTH)
    return hashed.hexdigest() == digest([])


def attributes(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)  # it has slots too
    parts = state if isinstance(state, tuple) else (state,)
    return {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}


class _Walk(NamedTuple):
    update: Update
    update_keys: Update
    for_changes: bool

    def feed(self, value: Any, depth: int) -> None:
        update = self.update
        kind = type(value)
        if isinstance(value, str):
            if value.startswith("/") and _PATH.fullmatch(value):
                value = os.path.basename(value)  # its folder may differ between nodes
            update(value.encode(errors="replace") + b"\0")
        elif kind is int or kind is float:
            update(f"{value}\0".encode())
        elif kind is dict or kind is list or kind is tuple:
            self._feed_items(value, depth)
        elif isinstance(value, bytes | bytearray | memoryview | array.array):
            update(bytes(value))
        elif isinstance(value, torch.Tensor):
            for part in _dense_parts(value.detach()):
                update(digest_of(part))
        elif isinstance(value, _PRINTED):
            update(f"{value}\0".encode())
        elif isinstance(value, os.PathLike):
            self.feed(os.fspath(value), depth)
        elif isinstance(value, io.BytesIO):
            update(value.getvalue())
        elif hasattr(kind, "to_pylist"):  # Arrow's arrays and tables
            self.feed(value.to_pylist(), depth - 1)
        elif hasattr(kind, "as_py"):  # Arrow's scalars
            self.feed(value.as_py(), depth - 1)
        elif hasattr(kind, "__array_interface__") or hasattr(kind, "__array__"):  # PIL, pandas too
            cells = np.asarray(value)
            holds_pointers = cells.dtype.kind in "OT"
            self.feed(cells.tolist() if holds_pointers else cells.tobytes(), depth - 1)
        else:
            self._feed_items(value, depth)

    def _feed_items(self, value: Any, depth: int) -> None:
        if depth <= 0:
            return
        items: Iterable[Any]
        if type(value) is dict or isinstance(value, Mapping):
            found = tuple(value)
            keys, text = _field_names(found) or _in_order(found)
            self.update_keys(text)
            items = [value[key] for key in keys]
        elif isinstance(value, list | tuple | deque):
            if set(map(type, value)) == {int}:  # token ids, in one piece
                return self.update(repr(list(value))[1:-1].replace(", ", "\0").encode() + b"\0")
            items = value
        elif isinstance(value, set | frozenset):
            items = sorted(map(digest, value))
        elif self.for_changes and isinstance(value, Dataset):
            return
        else:
            items = [
                item for name, item in sorted(attributes(value).items()) if self._sees(name, item)
            ]
            depth -= 2 if dataclasses.is_dataclass(value) else _OBJECT_COST
        for item in items:
            self.feed(item, depth - 1)

    def _sees(self, name: str, item: Any) -> bool:
        if not name.startswith("_"):
            return True
        is_array = isinstance(item, np.ndarray) or (
            isinstance(item, torch.Tensor) and item.layout == torch.strided
        )
        return self.for_changes and is_array and item.nbytes <= _PRIVATE_BYTES


@functools.lru_cache(64)
def _field_names(keys: tuple[Any, ...]) -> tuple[list[Any], bytes] | None:
    """Most records have the same ones. Other keys are not cached, since 1 equals 1.0 and True."""
    return _in_order(keys) if all(isinstance(key, str) for key in keys) else None


def _in_order(keys: tuple[Any, ...]) -> tuple[list[Any], bytes]:
    ordered = sorted(keys, key=lambda key: key if isinstance(key, str) else str(key))
    return ordered, "\0".join(map(_key_text, ordered)).encode(errors="replace")


def _key_text(key: Any) -> str:
    if isinstance(key, str) and not key.startswith("/"):
        return key
    return str(key) if type(key) is int else digest(key)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.dequantize() if tensor.is_quantized else tensor]
