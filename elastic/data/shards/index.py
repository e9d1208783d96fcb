"""What is known of a file without reading it again, and how that is stored."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import xxhash

VERSION = 2
"""Of the stored form, and of the rules that cut blocks. It is a part of every index's name."""
Columns = tuple[str, ...] | None


class Block(NamedTuple):
    start: int
    stop: int
    """With `start`, a range of the file's row groups, or else of its bytes."""
    rows: int
    size: int
    """Its bytes in the cache. For Parquet, an estimate."""
    checksum: int = 0
    """Of its records. Parquet has none."""


class FileIndex(NamedTuple):
    content: str
    """A digest of all records, or of a Parquet file's footer."""
    blocks: list[Block]
    columns: list[str]
    """Those of a Parquet file that are read."""
    footer_size: int = 0
    kinds: Sequence[Sequence[str]] = ()
    """Each of those columns and their parts, with what it holds."""
    probe: str = ""
    """A digest of a little of a Parquet file's data, in some files."""


def digest(*values: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


def encode(indexes: Sequence[FileIndex]) -> bytes:
    body = json.dumps(indexes, separators=(",", ":")).encode()
    return _header(body) + b"\n" + body


def decode(data: bytes) -> list[FileIndex] | None:
    """None if the data is damaged, or of another version."""
    header, _, body = data.partition(b"\n")
    if header != _header(body):
        return None
    return [
        FileIndex(content, [Block(*block) for block in blocks], *others)
        for content, blocks, *others in json.loads(body)
    ]


def _header(body: bytes) -> bytes:
    return f"elastic shard index {VERSION} {xxhash.xxh3_64_hexdigest(body)}".encode()
