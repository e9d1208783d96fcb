"""Reading the file of an offline W&B run, for which W&B has no call.

W&B buffers that file, so a killed process loses its end, and only the file tells which steps it
has. After a header it is a LevelDB log of protobuf records.
"""

import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

_FILE_HEADER = 7
_BLOCK = 32768
_FRAGMENT = struct.Struct("<4xHB")
"""A checksum, the length and the kind."""
_WHOLE, _FIRST, _LAST = 1, 2, 4


def records(path: Path) -> Iterator[Any]:
    """The file's whole records."""
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data = b""
    for kind, fragment in _fragments(path):
        data = fragment if kind in (_WHOLE, _FIRST) else data + fragment
        if kind in (_WHOLE, _LAST):
            yield Record.FromString(data)


def row_of(record: Any) -> dict[str, Any]:
    items = record.history.item
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def last_row(path: Path) -> dict[str, Any] | None:
    last = None
    for record in records(path):
        if record.HasField("history"):
            last = record
    return None if last is None else row_of(last)


def _fragments(path: Path) -> Iterator[tuple[int, bytes]]:
    start = _FILE_HEADER
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            while start + _FRAGMENT.size <= len(block):
                length, kind = _FRAGMENT.unpack_from(block, start)
                start += _FRAGMENT.size + length
                if start > len(block):
                    return
                yield kind, block[start - length : start]
            start = 0
