"""Blocks of Parquet files: one row group, or several small ones. In the cache they are Arrow."""

import contextlib
import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from elastic.data.shards import extensions, schema
from elastic.data.shards.index import Block, Columns, FileIndex
from elastic.data.shards.source import Changed, Source
from elastic.errors import DataError

_MAGIC = b"PAR1"
_TAIL = 4096
_SMALL_GAP = 4096
_PROBED_COLUMNS = 4
_PROBED_BYTES = 2048
_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_WIDTHS = {"INT64": 8, "DOUBLE": 8, "INT96": 8, "BOOLEAN": 1}


def build_index(source: Source, columns: Columns, block_size: int, probes: bool) -> FileIndex:
    """Reads the footer, and if it `probes`, a few KB of data."""
    footer = _find_footer(source)
    with _damage(source, "its footer"):
        metadata = _metadata(footer)
        stored = metadata.schema.to_arrow_schema()
    if not metadata.num_rows:
        source.check()
        return FileIndex("", [], [])
    fields = schema.chosen(source.file, stored, columns)
    names = [field.name for field in fields]
    leaves = _leaves(metadata, names)
    blocks: list[Block] = []
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        size = sum(_unpacked_size(group.column(leaf)) for leaf in leaves)
        if blocks and blocks[-1].size + size <= block_size:
            last = blocks[-1]
            blocks[-1] = Block(last.start, number + 1, last.rows + group.num_rows, last.size + size)
        elif group.num_rows:
            blocks.append(Block(number, number + 1, group.num_rows, size))
    probe = _probe(source, metadata.row_group(blocks[0].start), leaves) if probes else ""
    source.check()
    kinds = [kind for field in fields for kind in schema.kinds(field, repr(field.name))]
    return FileIndex(xxhash.xxh3_128_hexdigest(footer), blocks, names, len(footer), kinds, probe)


def read_footer(source: Source, size: int, content: str) -> bytes:
    footer = source.read(source.file.size - size, source.file.size)
    if xxhash.xxh3_128_hexdigest(footer) != content:
        raise Changed(source.file, "its footer is another")
    return footer


def read_block(source: Source, footer: bytes, block: Block, columns: Sequence[str]) -> pa.Table:
    metadata = _metadata(footer)
    groups = range(block.start, block.stop)
    leaves = _leaves(metadata, columns)
    chunks = [metadata.row_group(group).column(leaf) for group in groups for leaf in leaves]
    fetched = _Fetched(source, sorted(map(_byte_range, chunks)))
    source.check()
    place = f"row group {groups[0]}" + (f" to {groups[-1]}" if len(groups) > 1 else "")
    with _damage(source, place):
        reader = pq.ParquetFile(
            fetched, metadata=metadata, pre_buffer=False, page_checksum_verification=True
        )
        try:
            table = reader.read_row_groups(groups, columns, use_threads=False)
        except pa.ArrowException:  # pyarrow cannot always join the groups' nested categories
            table = pa.concat_tables(reader.read_row_group(n, columns, False) for n in groups)
        table = table.select(columns)
        table.validate(full=True)
        if table.num_rows != block.rows:
            raise ValueError(f"it has {table.num_rows} rows, and its footer says {block.rows}")
    if table.nbytes > 2 * block.size:  # repeated strings, which the footer counts once
        for number, field in enumerate(table.schema):
            if field.type in _STRINGS:
                table = table.set_column(number, field.name, table[number].dictionary_encode())
    return table.replace_schema_metadata()


def write_table(table: pa.Table, sink: Any) -> None:
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)


def written_size(table: pa.Table) -> int:
    counter = pa.MockOutputStream()
    write_table(table, counter)
    return counter.size()


def row_reader(data: Any) -> Callable[[int], dict[str, Any]]:
    table = pa.ipc.open_stream(pa.py_buffer(data)).read_all()
    cells = [(field.name, _cell_reader(field, table[n])) for n, field in enumerate(table.schema)]
    return lambda row: {name: cell(row) for name, cell in cells}


def _cell_reader(field: pa.Field, chunks: pa.ChunkedArray) -> Callable[[int], Any]:
    if decode := extensions.decoder(field):
        return lambda row: decode(chunks[row])
    if chunks.num_chunks != 1:
        return lambda row: chunks[row].as_py()
    column = chunks.chunk(0)
    if isinstance(column, pa.ListArray | pa.LargeListArray) and not column.null_count:
        values = column.values
        if pa.types.is_integer(values.type) and not values.null_count:
            # Token ids. Arrow would make a scalar of each.
            tokens = values.to_numpy()
            bounds = column.offsets.to_numpy()
            return lambda row: tokens[bounds[row] : bounds[row + 1]].tolist()
    return lambda row: column[row].as_py()


def _metadata(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(extensions.hidden(footer)))


def _probe(source: Source, group: pq.RowGroupMetaData, leaves: list[int]) -> str:
    """New labels can leave the footer as it was. Large columns seldom keep their size."""
    # A constant column is smaller still, and its statistics say all of it.
    chunks = sorted(
        map(group.column, leaves), key=lambda each: (_is_constant(each), each.total_compressed_size)
    )
    probe = xxhash.xxh3_128()
    for start, stop in map(_byte_range, chunks[:_PROBED_COLUMNS]):
        probe.update(source.read(start, min(stop, start + _PROBED_BYTES, source.file.size)))
    return probe.hexdigest()


def _is_constant(chunk: pq.ColumnChunkMetaData) -> bool:
    known = chunk.statistics
    return known is not None and known.has_min_max and known.min_raw == known.max_raw


def _find_footer(source: Source) -> bytes:
    file = source.file
    tail = source.read(max(0, file.size - _TAIL), file.size)
    size = int.from_bytes(tail[-8:-4], "little") + 8
    if not tail.endswith(_MAGIC) or size > file.size:
        raise DataError(
            f"{file.name} does not end with a Parquet footer. It is cut short, still being "
            "written, encrypted, compressed as a whole, or no Parquet file."
        )
    return (source.read(file.size - size, file.size - len(tail)) + tail)[-size:]


def _leaves(metadata: pq.FileMetaData, columns: Sequence[str]) -> list[int]:
    """The numbers of the stored columns: a nested column has several."""
    prefixes = tuple(f"{column}." for column in columns)
    paths = [f"{metadata.schema.column(leaf).path}." for leaf in range(metadata.num_columns)]
    return [leaf for leaf, path in enumerate(paths) if path.startswith(prefixes)]


def _unpacked_size(chunk: pq.ColumnChunkMetaData) -> int:
    fixed = chunk.num_values * _WIDTHS.get(chunk.physical_type, 4)
    if chunk.physical_type.endswith("BYTE_ARRAY"):
        return fixed + chunk.total_uncompressed_size
    return fixed


def _byte_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(filter(None, [chunk.dictionary_page_offset, chunk.data_page_offset]), default=0)
    return start, start + chunk.total_compressed_size


@contextlib.contextmanager
def _damage(source: Source, place: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise DataError(f"{source.file.name} is damaged in {place}: {error}".strip()) from None


class _Fetched(io.RawIOBase):
    """A file of which some ranges were read beforehand, adjacent ones in one request."""

    def __init__(self, source: Source, ranges: list[tuple[int, int]]) -> None:
        joined: list[list[int]] = []
        for start, stop in ranges:
            if joined and start - joined[-1][1] <= _SMALL_GAP:
                joined[-1][1] = max(stop, joined[-1][1])
            else:
                joined.append([start, stop])
        self._source = source
        self._size = source.file.size
        self._parts = [(start, source.read(start, min(stop, self._size))) for start, stop in joined]
        self._at = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        start = self._at
        stop = self._at = min(start + size, self._size)
        for first, data in self._parts:
            if first <= start and stop <= first + len(data):
                return memoryview(data)[start - first : stop - first]
        return self._source.read(start, stop)  # pyarrow reads past the chunks of some old writers
