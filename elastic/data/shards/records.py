"""Blocks of the formats that are a sequence of records: JSON Lines and tar.

In the cache, a block is its records end to end, and then the offsets of their bounds.
"""

import io
from array import array
from collections.abc import Callable, Iterator
from mmap import mmap
from typing import IO, Any

import xxhash
from pyarrow import ArrowException

from elastic.data.shards import json_lines, tar
from elastic.data.shards.files import JSON_LINES, TAR
from elastic.data.shards.index import Block, Columns, FileIndex
from elastic.data.shards.source import Changed, ReadError, Source
from elastic.errors import DataError
from elastic.tables.files import READ_ERRORS, refuse_long_window, unpacker

_FORMATS: dict[str, Any] = {JSON_LINES: json_lines, TAR: tar}
_BOUND = 8


def build_index(source: Source, columns: Columns, block_size: int) -> FileIndex:
    """Reads and checks every record. A compressed file cannot be entered, so it is one block."""
    stream, is_packed = _opened(source, 0, source.file.size)
    blocks = []
    content = xxhash.xxh3_128()
    checksum = xxhash.xxh3_64()
    start = end = rows = size = 0

    def block_until(stop: int) -> Block:
        return Block(start, stop, rows, size + _BOUND * (rows + 1), checksum.intdigest())

    for end, record in _records(source, stream, columns, check=True):
        content.update(record)
        checksum.update(record)
        rows += 1
        size += len(record)
        if end - start >= block_size and not is_packed:
            blocks.append(block_until(end))
            checksum.reset()
            start = end
            rows = size = 0
    if rows:
        blocks.append(block_until(source.file.size if is_packed else end))
    source.check()
    return FileIndex(content.hexdigest(), blocks, [])


def write_block(source: Source, block: Block, columns: Columns, sink: IO[bytes]) -> None:
    stream, _ = _opened(source, block.start, block.stop)
    checksum = xxhash.xxh3_64()
    bounds = array("q", [0])
    size = 0
    place = f"its bytes {block.start:,} to {block.stop:,} are not those that were indexed"
    try:
        for _, record in _records(source, stream, columns, check=False):
            size += len(record)
            if size > block.size:
                raise Changed(source.file, place)
            checksum.update(record)
            sink.write(record)
            bounds.append(size)
    except ReadError:
        raise
    except DataError:  # it was sound when it was indexed
        raise Changed(source.file, place) from None
    if (len(bounds) - 1, checksum.intdigest()) != (block.rows, block.checksum):
        raise Changed(source.file, place)
    sink.write(bounds)


def row_reader(
    data: mmap, block: Block, kind: str, columns: Columns
) -> Callable[[int], dict[str, Any]]:
    bounds = memoryview(data)[block.size - _BOUND * (block.rows + 1) : block.size].cast("q")
    to_row = _FORMATS[kind].to_row
    return lambda row: to_row(data[bounds[row] : bounds[row + 1]], columns)


def _opened(source: Source, start: int, stop: int) -> tuple[IO[bytes], bool]:
    """The plain content, and whether the file is compressed, whatever its name says."""
    stream = source.stream(start, stop)
    head = b"" if start else stream.peek(16)[:16]
    if head.startswith(b"PK\x03\x04"):
        raise DataError(f"{source.file.name} is a zip archive. Unpack it, or use gzip or zstd.")
    if unpack := unpacker(head):
        return io.BufferedReader(unpack(stream), 1 << 18), True
    return stream, False


def _records(
    source: Source, stream: IO[bytes], columns: Columns, check: bool
) -> Iterator[tuple[int, bytes]]:
    file = source.file
    end = 0
    try:
        for end, record in _FORMATS[file.format].split(stream, file.name, columns, check):
            yield end, record
    except (*READ_ERRORS, ArrowException) as error:
        refuse_long_window(file.name, error)
        raise DataError(
            f"{file.name} is damaged or cut short after {end:,} unpacked bytes: {error}"
        ) from None
