"""A converted table on disk, and the dataset that maps it."""

import bisect
import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from elastic.tables.dialect import notes_of
from elastic.tables.files import format_of, tables_among
from elastic.tables.fingerprint import Fingerprint
from elastic.tables.names import Row, position

# An open batch costs memory for each of its columns, so their total is bounded.
_OPEN_COLUMNS = 4096


def write_table(folder: str, schema: pa.Schema, batches: Iterable[pa.RecordBatch]) -> None:
    starts = [0]
    fingerprint = Fingerprint()
    with open(os.path.join(folder, "rows.arrow"), "wb") as file:
        with pa.ipc.new_file(file, schema) as writer:
            for batch in batches:
                if batch.num_rows:
                    writer.write_batch(batch)
                    fingerprint.add(batch)
                    starts.append(starts[-1] + batch.num_rows)
        file.flush()
        os.fsync(file.fileno())
    with open(os.path.join(folder, "index.json"), "w") as index:
        json.dump({"starts": starts, "fingerprint": fingerprint.text()}, index)
        index.flush()
        os.fsync(index.fileno())


class Table:
    """Rows as dicts, by index, from a memory-mapped file. A missing cell is None."""

    elastic_fingerprint: str
    """A hash of the rows and their order, which workers compare."""
    dialect: dict[str, Any]
    """How the text files were written, for `read_table(other, like=...)`. Plain values."""
    parsed_columns: list[str]
    """The columns that JSON, Parquet or Arrow held as text, and that became numbers or booleans."""

    def __init__(self, folder: str, reopen: Callable[[], "Table"] | None = None) -> None:
        with open(os.path.join(folder, "index.json")) as file:
            index = json.load(file)
        self._starts: list[int] = index["starts"]
        self.elastic_fingerprint = index["fingerprint"]
        # A buffer, not a file: it has no position or lock for forked loaders to share.
        with pa.memory_map(os.path.join(folder, "rows.arrow")) as mapped:
            buffer = mapped.read_buffer()
        self._reader = pa.ipc.open_file(buffer, options=pa.ipc.IpcReadOptions(use_threads=False))
        self._folder = folder
        self._reopen = reopen
        self._open: dict[int, pa.RecordBatch] = {}
        notes = notes_of(self._reader.schema)
        self.dialect = notes["dialect"]
        self.parsed_columns = notes["parsed"]
        self.schema: pa.Schema = self._reader.schema
        self.column_names: list[str] = self.schema.names

    @staticmethod
    def has_table_name(path: str) -> bool:
        """Whether a file's suffix is that of a table, compressed or not."""
        return format_of(path) is not None

    @staticmethod
    def files_among(paths: Iterable[str]) -> set[str]:
        """Those of a folder's files that hold rows, going by their names."""
        return tables_among(paths)

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        if len(indices) == 0:
            return []
        rows = pa.concat_batches([self._row(operator.index(index)) for index in indices])
        columns = [_python_values(column) for column in rows.columns]
        return [Row(zip(self.column_names, row, strict=True)) for row in zip(*columns, strict=True)]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for start in range(0, len(self), 1024):
            yield from self.__getitems__(range(start, min(start + 1024, len(self))))

    def column_name(self, name: str) -> str:
        """The table's own spelling of a column, whatever the letter case and spacing of `name`."""
        return self.column_names[position(name, self.column_names, "The table")]

    def batches(self) -> Iterator[pa.RecordBatch]:
        """All rows in order, as Arrow batches: the fast way to scan a column."""
        for number in range(len(self._starts) - 1):
            yield self._reader.get_batch(number)

    def __reduce__(self) -> tuple[Any, ...]:
        # The table may be unpickled on another node, which has a cache of its own.
        return (self._reopen, ()) if self._reopen else (Table, (self._folder,))

    def __repr__(self) -> str:
        return f"Table({len(self)} rows, columns {self.column_names})"

    def _row(self, index: int) -> pa.RecordBatch:
        if not -len(self) <= index < len(self):
            raise IndexError(f"Row {index} is outside a table of {len(self)} rows.")
        index %= len(self)
        number = bisect.bisect_right(self._starts, index) - 1
        if (batch := self._open.get(number)) is None:
            batch = self._reader.get_batch(number)
            if len(self._open) * len(self.column_names) < _OPEN_COLUMNS:
                self._open[number] = batch
        return batch.slice(index - self._starts[number], 1)


def _python_values(column: pa.Array) -> list[Any]:
    if isinstance(column, pa.FixedShapeTensorArray) and not column.null_count:
        return list(column.to_numpy_ndarray().copy())
    values = column.to_pylist()
    if isinstance(column, pa.ExtensionArray):
        # torch warns about arrays that cannot be written to.
        return [value.copy() if isinstance(value, np.ndarray) else value for value in values]
    return values
