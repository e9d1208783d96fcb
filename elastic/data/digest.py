"""Digests of a stream's records, by which workers know that they read the same.

Cursors in checkpoints hold them, so the bytes of a value must not change. An object's private
attributes are left out: they often hold a handle or a cache of the process's own.
"""

import dataclasses
import datetime
import enum
import io
import numbers
import os
import re
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from elastic.comm.shards import digest_of

Update = Callable[[Any], None]
_DEPTH = 24
_OBJECT_COST = 10
"""Of that depth, for an object that is no dataclass: it may refer to its whole dataset."""
_PATH = re.compile(r"/[^/*\n][^\n]{0,4095}")
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_PRINTED = (numbers.Number, np.generic, type(None), uuid.UUID, enum.Enum, *_TIMES)


def digest(value: Any) -> str:
    hashed = xxhash.xxh3_64()
    _feed(value, _DEPTH, hashed.update)
    return hashed.hexdigest()


def public_attributes(value: Any) -> dict[str, Any]:
    state = object.__getstate__(value)  # it has slots too
    parts = state if isinstance(state, tuple) else (state,)
    found = {name: item for part in parts if isinstance(part, dict) for name, item in part.items()}
    return {name: item for name, item in found.items() if not name.startswith("_")}


def _feed(value: Any, depth: int, update: Update) -> None:
    kind = type(value)
    if isinstance(value, str):
        if value.startswith("/") and _PATH.fullmatch(value):
            value = os.path.basename(value)  # its folder may differ between nodes
        update(value.encode(errors="replace") + b"\0")
    elif kind is int or kind is float:
        update(f"{value}\0".encode())
    elif kind is dict or kind is list or kind is tuple:
        _feed_items(value, depth, update)
    elif isinstance(value, bytes | bytearray | memoryview):
        update(bytes(value))
    elif isinstance(value, torch.Tensor):
        for part in _dense_parts(value.detach()):
            update(digest_of(part))
    elif isinstance(value, _PRINTED):
        update(f"{value}\0".encode())
    elif isinstance(value, os.PathLike):
        _feed(os.fspath(value), depth, update)
    elif isinstance(value, io.BytesIO):
        update(value.getvalue())
    elif hasattr(kind, "to_pylist"):  # Arrow's arrays and tables
        _feed(value.to_pylist(), depth - 1, update)
    elif hasattr(kind, "__array_interface__") or hasattr(kind, "__array__"):  # NumPy, PIL, pandas
        array = np.asarray(value)
        _feed(array.tolist() if array.dtype == object else array.tobytes(), depth - 1, update)
    else:
        _feed_items(value, depth, update)


def _feed_items(value: Any, depth: int, update: Update) -> None:
    if depth <= 0:
        return
    if isinstance(value, list | tuple):
        if set(map(type, value)) == {int}:  # token ids, in one piece
            return update(repr(list(value))[1:-1].replace(", ", "\0").encode() + b"\0")
        items = value
    elif type(value) is dict or isinstance(value, Mapping):
        items = [value[key] for key in sorted(value, key=str)]
    elif isinstance(value, set | frozenset):
        items = sorted(map(digest, value))
    else:
        items = [item for _, item in sorted(public_attributes(value).items())]
        depth -= 2 if dataclasses.is_dataclass(value) else _OBJECT_COST
    for item in items:
        _feed(item, depth - 1, update)


def _dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    if tensor.is_nested:
        return list(tensor.unbind())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse_coo().coalesce()
        return [sparse.indices(), sparse.values()]
    return [tensor.dequantize() if tensor.is_quantized else tensor]
