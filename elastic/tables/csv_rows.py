"""The reader of CSV and TSV files. Cells are spooled as text, and typed once all are read."""

from collections.abc import Iterator
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from elastic.errors import DataError
from elastic.tables.csv_footer import without_footer
from elastic.tables.csv_layout import Layout, Record, find_layout, records
from elastic.tables.csv_plain import plain_blocks
from elastic.tables.csv_types import Evidence, Readings
from elastic.tables.dialect import Dialect, noted
from elastic.tables.files import File
from elastic.tables.names import Columns
from elastic.tables.options import AS_FOUND, TYPES, Options
from elastic.tables.spool import BatchSpool
from elastic.tables.text import open_text

_CHUNK_BYTES = 16 << 20
_CELL_BYTES = 64


class CsvReader:
    def __init__(self, options: Options, spool: BatchSpool) -> None:
        self._options = options
        self._spool = spool
        self._columns = Columns(options.columns)
        self._evidence: list[Evidence] = []
        self._missing = pa.array(["", *options.missing], pa.string())
        self._delimiters: set[str] = set()

    def add(self, file: File, path: str) -> None:
        with open_text(path, file.name, self._options) as text:
            layout = find_layout(text, file.name, self._options)
            if layout is None:
                return
            self._delimiters.add(layout.delimiter)
            extra = {k: value for k, value in file.partitions.items() if k not in layout.names}
            names = [*layout.names, *extra]
            named = [index for index, name in enumerate(names) if name]
            where = f"{file.name}, line {layout.line}"
            at = [named[i] for i in self._columns.positions([names[i] for i in named], where)]
            self._evidence = self._evidence or [Evidence(name) for name in self._columns.names]
            for lines, columns in self._chunks(text, layout, file.name):
                columns += [pa.repeat(value, len(lines)) for value in extra.values()]
                self._spool_cells(lines, [columns[index] for index in at], file.name)

    def finish(self, where: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        if not self._evidence:
            return pa.schema([]), iter(())
        asked = self._options.types_of(self._columns.names, where)
        options = self._options
        delimiter = ";" if ";" in self._delimiters else min(self._delimiters)
        readings = Readings(self._evidence, asked, options, delimiter, where)
        schema = pa.schema([(name, TYPES[kind]) for name, kind in readings.kinds.items()])

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in self._spool.batches():
                columns = [readings.convert(name, batch[name]) for name in schema.names]
                yield pa.RecordBatch.from_arrays(columns, schema=schema)

        dialect = Dialect(delimiter, readings.decimal, options.encoding, options.quotes)
        return noted(schema, dialect, []), batches()

    def _chunks(
        self, text: TextIO, layout: Layout, name: str
    ) -> Iterator[tuple[pa.Array, list[pa.Array]]]:
        """The rows of data as columns of text, with the lines that they start on."""
        line = layout.line if self._options.names else layout.line_after_header
        width = len(layout.names)
        model = None
        if not self._options.footer_rows:
            for batch in plain_blocks(text, layout, line):
                yield pa.array(np.arange(line, line + batch.num_rows)), batch.columns
                model = model or (line, width)
                line += batch.num_rows
        rows = records(text, name, line, layout.delimiter, layout.quotes)
        rows = without_footer(rows, self._options.footer_rows, layout.delimiter, name)
        rows = _body(rows, layout, name, model, self._options)
        while True:
            lines: list[int] = []
            cells: list[str] = []
            size = 0
            for line, row in rows:
                lines.append(line)
                cells += row
                if (size := size + len("".join(row)) + _CELL_BYTES * width) > _CHUNK_BYTES:
                    break
            if not lines:
                return
            flat = pa.array(cells, pa.string())
            yield pa.array(lines), [flat.take(np.arange(i, len(flat), width)) for i in range(width)]

    def _spool_cells(self, lines: pa.Array, columns: list[pa.Array], name: str) -> None:
        cleaned = []
        for evidence, cells in zip(self._evidence, columns, strict=True):
            # Indentation is part of a text of several lines.
            multiline = pc.match_substring(cells, "\n")
            cells = pc.if_else(multiline, cells, pc.utf8_trim_whitespace(cells))
            cleaned.append(pc.if_else(pc.is_in(cells, self._missing), None, cells))
            evidence.add(cleaned[-1], lines, name)
        self._spool.add(pa.RecordBatch.from_arrays(cleaned, self._columns.names))


def numbered_cells(path: str, name: str) -> Iterator[tuple[int, dict[str, str]]]:
    """A file's rows, each with its line. All cells are text, and empty ones are left out."""
    with open_text(path, name, AS_FOUND) as text:
        if (layout := find_layout(text, name, AS_FOUND)) is None:
            return
        names = list(filter(None, layout.names))
        Columns(None).positions(names, f"{name}, line {layout.line}")  # refuses a name given twice
        rows = records(text, name, layout.line_after_header, layout.delimiter, layout.quotes)
        for line, row in _body(rows, layout, name, None, AS_FOUND):
            cells = zip(layout.names, (c if "\n" in c else c.strip() for c in row), strict=True)
            yield line, {column: cell for column, cell in cells if column and cell}


def _body(
    rows: Iterator[Record],
    layout: Layout,
    name: str,
    model: tuple[int, int] | None,
    options: Options,
) -> Iterator[Record]:
    """Fits rows to the header's width. `model` is the line and length of an earlier row."""
    width = len(layout.names)
    # An unnamed first column holds the row labels that pandas and R write.
    unnamed = [index for index in range(1, width) if not layout.names[index]]
    needed = max(index for index in range(width) if index not in unnamed) + 1
    # Text that is rightly quoted often has as many commas on each line, but seldom tabs.
    doubt_quotes = layout.quotes is None and layout.delimiter in "\t|" and width > 1
    for line, row in rows:
        if width > 1 and row == layout.cells:
            continue
        if doubt_quotes and _joins_rows(row, layout):
            raise DataError(
                f"{name}, line {line}: a quote here joins lines that each look like a whole "
                "row. Pass quotes=False if quotes are just text, or quotes=True if this is "
                "one row."
            )
        length = len(row)
        if length != width:
            if length < needed or "".join(row[width:]).strip():
                raise _wrong_length(name, layout, (line, length), None)
            row = row[:width] + [""] * (width - length)
        # Unless every row has it, an empty cell too many was pushed out by a stray separator.
        model = model or (line, length)
        if length != model[1] and max(length, model[1]) > width:
            short, long = sorted([model, (line, length)], key=lambda pair: pair[1])
            raise _wrong_length(name, layout, long, short)
        for index in unnamed:
            if row[index].strip() and options.columns is None:
                raise DataError(
                    f"{name}, line {line}: column {index + 1} holds {row[index][:40]!r} but "
                    f"has no name in the header on line {layout.line}. Name it, or pass "
                    "columns=[...] or header_line=."
                )
        yield line, row


def _joins_rows(row: list[str], layout: Layout) -> bool:
    if "\n" not in (text := layout.delimiter.join(row)):
        return False
    widths = [line.count(layout.delimiter) + 1 for line in text.split("\n") if line]
    return len(widths) > 1 and set(widths) == {len(layout.names)}


def _wrong_length(
    name: str, layout: Layout, row: tuple[int, int], other: tuple[int, int] | None
) -> DataError:
    """The error for rows of unequal length, each as (line, cells). No `other` means the header."""
    line, length = other or (layout.line, len(layout.names))
    return DataError(
        f"{name}, line {row[0]}: this row has {row[1]} cells, but the "
        f"{'row' if other else 'header'} on line {line} has {length}, separated by "
        f"{layout.delimiter!r}. Give each row all its cells and quote those that hold the "
        "separator, or pass delimiter=, header_line= or footer_rows=."
    )
