"""Parquet columns of Arrow's extension types, such as Ray Data's tensors.

pyarrow would give them to whichever class this process has registered, so their values would depend
on its imports, and could be unpickled. So the schema's marks are hidden from it, and read here.
"""

import base64
import json
import re
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

_MARK = b"ARROW:extension:name"
_HIDDEN_MARK = b"shard:extension:name"  # as long, so that no offset moves
_SCHEMA = re.compile(rb"(ARROW:schema\x18[\x80-\xff]*[\x00-\x7f])([A-Za-z0-9+/=]+)")
_RAY_FIXED = (b"ray.data.arrow_tensor", b"ray.data.arrow_tensor_v2")
_RAY_VARIABLE = b"ray.data.arrow_variable_shaped_tensor"
_RAY_PICKLED = b"ray.data.arrow_pickled_object"
_ARROW_FIXED = b"arrow.fixed_shape_tensor"

Decoder = Callable[[pa.Scalar], Any]


def hidden(footer: bytes) -> bytes:
    def hide(match: re.Match[bytes]) -> bytes:
        return match[1] + base64.b64encode(base64.b64decode(match[2]).replace(_MARK, _HIDDEN_MARK))

    return _SCHEMA.sub(hide, footer)


def is_tensor(field: pa.Field) -> bool:
    return _name(field) in (*_RAY_FIXED, _RAY_VARIABLE, _ARROW_FIXED)


def decoder(field: pa.Field) -> Decoder | None:
    """None if `as_py` is right. A ValueError says what the field holds that is not read."""
    decode = _tensor_decoder(field) if is_tensor(field) else _nested_decoder(field)
    if decode is None:
        return None
    return lambda cell: decode(cell) if cell.is_valid else None


def _name(field: pa.Field) -> bytes | None:
    return (field.metadata or {}).get(_HIDDEN_MARK)


def _tensor_decoder(field: pa.Field) -> Decoder:
    if _name(field) == _RAY_VARIABLE:
        return lambda cell: _ray_array(cell["data"].values).reshape(cell["shape"].as_py())
    try:
        described = json.loads(field.metadata[b"ARROW:extension:metadata"])
    except (KeyError, ValueError):
        raise ValueError(
            "tensors whose shape is pickled, as by Ray 2.49 to 2.54. Write it with a later Ray"
        ) from None
    if _name(field) in _RAY_FIXED:
        return lambda cell: _ray_array(cell.values).reshape(described)
    shape, axes = described["shape"], described.get("permutation") or None
    return lambda cell: _array(cell.values).reshape(shape).transpose(axes)


def _nested_decoder(field: pa.Field) -> Decoder | None:
    if _name(field) == _RAY_PICKLED:
        raise ValueError("pickled objects, which could run code. Write it as bytes or arrays")
    kind = field.type
    children = [kind.field(number) for number in range(kind.num_fields)]
    decoders = [decoder(child) for child in children]
    if not any(decoders):
        return None
    reads = [each or (lambda cell: cell.as_py()) for each in decoders]
    if pa.types.is_struct(kind):
        named = list(zip(kind.names, reads, strict=True))
        return lambda cell: {name: read(cell[name]) for name, read in named}
    if pa.types.is_map(kind):
        return lambda cell: [tuple(reads[0](each).values()) for each in cell.values]
    return lambda cell: [reads[0](each) for each in cell.values]


def _array(values: pa.Array) -> np.ndarray:
    """A copy: a view would keep its block from being evicted."""
    return values.to_numpy(zero_copy_only=False, writable=True)


def _ray_array(values: pa.Array) -> np.ndarray:
    if pa.types.is_fixed_size_binary(values.type):  # numpy's strings, as they are in memory
        return np.frombuffer(
            bytearray().join(values.to_pylist()), f"<U{values.type.byte_width // 4}"
        )
    return _array(values)
