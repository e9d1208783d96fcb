"""Digests of samples and batches, whatever they are made of."""

import numbers
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
import xxhash

from elastic.comm.shards import digest_of

_DEPTH = 8


def fingerprint(value: Any) -> str:
    hashed = xxhash.xxh3_64()
    for part in _parts(value, _DEPTH):
        hashed.update(part)
    return hashed.hexdigest()


def _parts(value: Any, depth: int) -> Iterator[bytes]:
    """Paths and unknown objects count only by their kind: they may differ between nodes."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.is_nested:
            yield b"tensor"
        else:
            yield digest_of(value.detach().resolve_conj())
    elif isinstance(value, str):
        yield b"path" if value.startswith("/") else value.encode(errors="replace") + b"\0"
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, numbers.Number | np.generic | None):
        yield f"{value}\0".encode()
    elif hasattr(type(value), "__array_interface__"):  # NumPy's arrays, and PIL's images
        array = np.asarray(value)
        yield from _parts(array.tolist(), depth - 1) if array.dtype == object else [array.tobytes()]
    elif depth > 0:
        if isinstance(value, Mapping):
            items = [value[key] for key in sorted(value, key=str)]
        elif isinstance(value, list | tuple):
            items = list(value)
        elif isinstance(value, set | frozenset):
            items = sorted(map(fingerprint, value))
        else:
            items = [v for k, v in getattr(value, "__dict__", {}).items() if not k.startswith("_")]
            depth -= _DEPTH // 2 - 1  # a sample may refer to its parent, and that to all others
        for item in items:
            yield from _parts(item, depth - 1)
