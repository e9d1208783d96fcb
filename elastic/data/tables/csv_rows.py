"""CSV and TSV files: cells are parked as text, and typed once all of them have been seen."""

import re
from collections import deque
from collections.abc import Iterator
from typing import TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from elastic.data.tables.csv_layout import Layout, Record, find_layout, records
from elastic.data.tables.csv_plain import plain_blocks
from elastic.data.tables.csv_types import Evidence, convert
from elastic.data.tables.files import File
from elastic.data.tables.names import Columns
from elastic.data.tables.options import TYPES, Options
from elastic.data.tables.stage import ARROW_ERRORS, Stage
from elastic.data.tables.text import open_text
from elastic.errors import DataError

_CHUNK_BYTES = 16 << 20
_CELL_BYTES = 64
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)


class CsvReader:
    def __init__(self, options: Options, stage: Stage) -> None:
        self._options, self._stage = options, stage
        self._columns = Columns(options.columns)
        self._evidence: list[Evidence] = []
        self._missing = pa.array(["", *options.missing], pa.string())
        self._delimiters: set[str] = set()

    def add(self, file: File, path: str) -> None:
        with open_text(path, file.name, self._options.encoding) as text:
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
                self._park(lines, [columns[index] for index in at], file.name)

    def finish(self, where: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        if not self._evidence:
            return pa.schema([]), iter(())
        asked = self._options.types_of(self._columns.names, where)
        kinds = {column.name: column.kind(asked.get(column.name)) for column in self._evidence}
        numbers = [
            column for column in self._evidence if kinds[column.name] not in ("text", "bool")
        ]
        proven = {sign for column in numbers if (sign := column.proven_decimal)}
        usual = None if ";" in self._delimiters else "."
        decimals = dict.fromkeys(kinds, ".")
        for column in numbers:
            decimals[column.name] = column.decimal(self._options.decimal, proven, usual)
            kinds[column.name] = column.number_kind(kinds[column.name], decimals[column.name])
        schema = pa.schema([(name, TYPES[kind]) for name, kind in kinds.items()])

        def batches() -> Iterator[pa.RecordBatch]:
            for batch in self._stage.batches():
                try:
                    columns = [convert(batch[name], kinds[name], decimals[name]) for name in kinds]
                except ARROW_ERRORS as error:
                    raise DataError(f'{where}: {error}. Read that column as "float".') from None
                yield pa.RecordBatch.from_arrays(columns, schema=schema)

        return schema, batches()

    def _chunks(
        self, text: TextIO, layout: Layout, name: str
    ) -> Iterator[tuple[pa.Array, list[pa.Array]]]:
        """The rows of data as columns of text, with the lines that they start on."""
        line = layout.line
        if not self._options.names:
            line += 1 + "".join(layout.cells).count("\n")
        if not self._options.footer_rows:
            for batch in plain_blocks(text, layout, line):
                yield pa.array(np.arange(line, line + batch.num_rows)), batch.columns
                line += batch.num_rows
        rows = self._body(records(text, name, line, layout.delimiter, layout.quotes), layout, name)
        width = len(layout.names)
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

    def _body(self, rows: Iterator[Record], layout: Layout, name: str) -> Iterator[Record]:
        """Each row as wide as the header."""
        width = len(layout.names)
        # An unnamed first column holds the row labels that pandas and R write.
        unnamed = [index for index in range(1, width) if not layout.names[index]]
        for line, row in self._without_footer(rows, layout, name):
            if width > 1 and row == layout.cells:
                continue
            if len(row) != width:
                needed = max(index for index in range(width) if index not in unnamed) + 1
                if len(row) < needed or "".join(row[width:]).strip():
                    raise DataError(
                        f"{name}, line {line}: this row has {len(row)} cells, but the header on "
                        f"line {layout.line} has {width}, separated by {layout.delimiter!r}. Give "
                        "each row all its cells and quote those that hold the separator, or pass "
                        "delimiter=, header_line= or footer_rows=."
                    )
                row = row[:width] + [""] * (width - len(row))
            for index in unnamed:
                if row[index].strip() and self._options.columns is None:
                    raise DataError(
                        f"{name}, line {line}: column {index + 1} holds {row[index][:40]!r} but "
                        f"has no name in the header on line {layout.line}. Name it, or pass "
                        "columns=[...] or header_line=."
                    )
            yield line, row

    def _without_footer(
        self, rows: Iterator[Record], layout: Layout, name: str
    ) -> Iterator[Record]:
        footer_rows = self._options.footer_rows
        held: deque[Record] = deque()
        previous = None
        for record in rows:
            held.append(record)
            if len(held) > (1 if footer_rows is None else footer_rows):
                yield (previous := held.popleft())
        if footer_rows is None and held:
            line, row = held[0]
            if _looks_like_footer(held[0], previous or (line, [])):
                raise DataError(
                    f"{name}, line {line}: the last row, {layout.delimiter.join(row)[:60]!r}, "
                    "looks like a total or a note. Pass footer_rows=1 to leave it out, or "
                    "footer_rows=0 if it is data."
                )
            yield line, row

    def _park(self, lines: pa.Array, columns: list[pa.Array], name: str) -> None:
        cleaned = []
        for evidence, cells in zip(self._evidence, columns, strict=True):
            # Indentation is part of a text of several lines.
            cells = pc.if_else(
                pc.match_substring(cells, "\n"), cells, pc.utf8_trim_whitespace(cells)
            )
            cleaned.append(pc.if_else(pc.is_in(cells, self._missing), None, cells))
            evidence.add(cleaned[-1], lines, name)
        self._stage.add(pa.RecordBatch.from_arrays(cleaned, self._columns.names))


def _looks_like_footer(last: Record, previous: Record) -> bool:
    line, row = last
    filled = [cell.strip() for cell in row if cell.strip()]
    if len(row) > 1 and _TOTAL.fullmatch(filled[0]) and filled[0] not in previous[1]:
        return True
    after_gap = line > previous[0] + 1 + "".join(previous[1]).count("\n")
    return len(filled) == 1 and len(row) > 2 and after_gap and " " in row[0].strip()
