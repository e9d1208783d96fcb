"""Digests of samples and batches, whatever they are made of."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from elastic.comm.shards import digest_of

_DEPTH = 8


def fingerprint(value: Any) -> str:
    hashed = xxhash.xxh3_64()
    _feed(value, _DEPTH, hashed.update)
    return hashed.hexdigest()


def _feed(value: Any, depth: int, update: Callable[[bytes], None]) -> None:
    """Paths and unknown objects count only by their kind: they may differ between nodes.

    Every record of a stream comes through here, so the common types are tested first.
    """
    kind = type(value)
    if isinstance(value, str):
        update(b"path" if value.startswith("/") else value.encode(errors="replace") + b"\0")
    elif kind is int or kind is float:
        update(f"{value}\0".encode())
    elif kind is dict or kind is list or kind is tuple:
        _feed_items(value, depth, update)
    elif isinstance(value, bytes):
        update(value)
    elif isinstance(value, torch.Tensor):
        is_plain = value.layout == torch.strided and not (value.is_quantized or value.is_nested)
        update(digest_of(value.detach().resolve_conj()) if is_plain else b"tensor")
    elif isinstance(value, numbers.Number | np.generic | None):
        update(f"{value}\0".encode())
    elif hasattr(kind, "__array_interface__"):  # NumPy's arrays, and PIL's images
        array = np.asarray(value)
        if array.dtype == object:
            _feed(array.tolist(), depth - 1, update)
        else:
            update(array.tobytes())
    else:
        _feed_items(value, depth, update)


def _feed_items(value: Any, depth: int, update: Callable[[bytes], None]) -> None:
    if depth <= 0:
        return
    if isinstance(value, list | tuple):
        if set(map(type, value)) == {int}:  # token ids, in one piece
            return update(repr(list(value))[1:-1].replace(", ", "\0").encode() + b"\0")
        items = value
    elif type(value) is dict or isinstance(value, Mapping):
        items = [value[key] for key in sorted(value, key=str)]
    elif isinstance(value, set | frozenset):
        items = sorted(map(fingerprint, value))
    else:
        items = [v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")]
        depth -= _DEPTH // 2 - 1  # a sample may refer to its parent, and that to all others
    for item in items:
        _feed(item, depth - 1, update)
