"""Finds a delimited file's separator and header from its first rows."""

import contextlib
import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TextIO

from elastic.errors import DataError
from elastic.tables.csv_types import is_marker
from elastic.tables.names import tidy
from elastic.tables.options import Options

MAX_CELL = 64 << 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEAD_ROWS = 200
_HEAD_CHARACTERS = 4 << 20
_NUMBER = re.compile(r"[-+\uff0d]?[.,]?\d[\d.,\uff0e\uff0c]*([eE][-+]?\d+)?")

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    line: int
    """The header's line, or the first row's if `names=` replaces the header."""
    cells: list[str]
    """The header as it is written."""
    quotes: bool | None
    """Whether cells are quoted. None means yes, but a quote that seems to join rows is refused."""

    @cached_property
    def names(self) -> list[str]:
        """The column names, with "" for a column that has none."""
        return [tidy(cell) for cell in self.cells]

    @property
    def line_after_header(self) -> int:
        """A quoted name may span lines."""
        return self.line + 1 + "".join(self.cells).count("\n")


def records(
    text: TextIO, name: str, first_line: int, delimiter: str, quotes: bool | None
) -> Iterator[Record]:
    """Each row that is not blank, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    quotes = quotes is not False
    text.seek(0)
    lines: Iterable[str] = itertools.islice(text, first_line - 1, None)
    lines = (line.replace("\x00", "").strip("\ufeff\x1a") for line in lines)
    if quotes and delimiter not in " \t":
        # Strict parsing, which catches stray quotes, would also refuse padding after a quote.
        padding = re.compile(rf'(?<=[^"]")[ \t]+(?={re.escape(delimiter)}(?: *"|[^"]*$)|$)')
        lines = (padding.sub("", line) if '" ' in line else line for line in lines)
    quoting: Any = csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE
    reader = csv.reader(
        lines, delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    line = first_line
    try:
        for row in reader:
            if row and (row[0].strip() or "".join(row).strip()):
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: a quote in this row does not close where its cell ends "
            f'({error}). Inside a quoted cell, write a quote as "". If the file quotes no '
            "cells and its quotes are just text, pass quotes=False."
        ) from None


def find_layout(text: TextIO, name: str, options: Options) -> Layout | None:
    """The separator and header of `text`, or None if it has no rows."""
    start = options.header_line or 1
    delimiters = options.delimiter or _DELIMITERS
    if hint := re.fullmatch(r'\ufeff?"?sep=(.)"?[,;\t]*\s*', text.readline(100)):
        start = max(start, 2)
        delimiters = options.delimiter or hint[1]
    like = options.like

    def quotes(delimiter: str) -> bool | None:
        inherited = options.quotes is None and delimiter == like.delimiter
        return like.quotes if inherited else options.quotes

    def rows(delimiter: str) -> Iterator[Record]:
        return records(text, name, start, delimiter, quotes(delimiter))

    heads = {delimiter: _head(rows(delimiter)) for delimiter in delimiters}
    if like.delimiter and not options.delimiter and all(_width(h) < 2 for h in heads.values()):
        heads[like.delimiter] = _head(rows(like.delimiter))
    splitting = [d for d in heads if _width(heads[d]) > 1]
    ranks = {d: (*_rank(heads[d], options), d != like.delimiter) for d in splitting}
    delimiter, *others = sorted(ranks, key=lambda d: ranks[d]) or [delimiters[0]]
    if others and ranks[others[0]] == ranks[delimiter]:
        raise DataError(
            f"{name}, line {heads[delimiter][0][0]}: both {delimiter!r} and {others[0]!r} "
            "could separate the columns. Pass delimiter=."
        )
    head = heads[delimiter]
    if not options.delimiter:
        if _is_one_column_of_numbers(lines := _head(rows(_NO_DELIMITER))):
            delimiter = _NO_DELIMITER
            head = lines
        elif not ranks and _is_spaced(lines):
            raise DataError(
                f"{name}, line {lines[1][0]}: spaces seem to separate these numbers. Pass "
                'delimiter=" ", or delimiter="," if this is one column.'
            )
    if len(head) < 2:
        # Raises if the head is that short because a row is broken.
        list(itertools.islice(rows(delimiter), 2))
    if not head:
        return None
    if options.names:
        return Layout(delimiter, head[0][0], list(options.names), quotes(delimiter))
    line, cells = head[0 if options.header_line else _header_index(head)]
    layout = Layout(delimiter, line, cells, quotes(delimiter))
    if not options.header_line:
        _check_header(layout.names, f"{name}, line {line}", line)
    return layout


def _head(rows: Iterator[Record]) -> list[Record]:
    head: list[Record] = []
    size = 0
    # With the wrong delimiter quotes seem misplaced. With the right one, the error comes again.
    with contextlib.suppress(DataError):
        for record in itertools.islice(rows, _HEAD_ROWS):
            head.append(record)
            if (size := size + sum(map(len, record[1]))) > _HEAD_CHARACTERS:
                break
    return head


def _width(head: list[Record]) -> int:
    """How many cells most rows have."""
    counts = Counter(len(cells) for _, cells in head)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_index(head: list[Record]) -> int:
    """The header's index in `head`, past comments and titles (rows that fill too few columns)."""
    width = _width(head)
    used = max(_filled(cells) for _, cells in head if len(cells) == width)
    for index, (_, cells) in enumerate(head[:-1]):
        below = head[index + 1][1]
        words_below = not any(_NUMBER.fullmatch(cell.strip()) for cell in below)
        comment = cells[0].startswith(("# ", "// ")) and words_below
        row_labels = len(cells) == width == 2 and not cells[0].strip() and not words_below
        if comment or (words_below and _is_above_header(head[index:], width)):
            continue
        if row_labels or _filled(cells) > used // 2:
            return index
    return len(head) - 1


def _is_above_header(head: list[Record], width: int) -> bool:
    """Whether the first row stands apart from a second one that names columns of numbers."""
    if len(head) < 3:
        return False
    (title_line, title), (line, header), (first_line, _) = head[:3]
    narrow = _filled(title) != _filled(header) and len(title) != width
    apart = narrow or (line > title_line + 1 and first_line == line + 1)
    if not apart or len(header) != width or _filled(header) < width:
        return False
    columns = zip(*(cells for _, cells in head[2:] if len(cells) == width), strict=True)
    return any(
        not is_marker(name) and all(_NUMBER.fullmatch(cell.strip()) for cell in cells)
        for name, cells in zip(header, columns, strict=False)
    )


def _rank(head: list[Record], options: Options) -> tuple[int, ...]:
    """A separator's sort key. The best makes rows as wide as the header, with few above it."""
    index = 0 if options.header_line or options.names else _header_index(head)
    line, header = head[index]
    width = len(options.names or header)
    fits = [len(cells) == width for _, cells in head[0 if options.names else index + 1 :]]
    names = [] if options.names else header
    numbers = [at for at, cell in enumerate(names) if _NUMBER.fullmatch(cell.strip())]
    # A year that names a column has numbers below it. One in a title does not.
    below = [cell.strip() for cell in head[index + 1][1]] if numbers and fits[:1] == [True] else []
    title = bool(numbers) and not (
        below and all(_NUMBER.match(below[at] or "0") or is_marker(below[at]) for at in numbers)
    )
    if title and any(fits):
        line = head[index + 1 + fits.index(True)][0]
    # Of two ways to cut one line, that which leaves numbers whole is right: a;1,5;x.
    return width < 2 or sum(fits) <= len(fits) // 2, line, title, not numbers


def _is_one_column_of_numbers(lines: list[Record]) -> bool:
    """Whether this is a name above numbers such as 1,5, and not a title above two columns."""
    cells = [cells[0].strip() for _, cells in lines]
    numbers = all(_NUMBER.fullmatch(cell) and cell.count(",") < 2 for cell in cells[1:])
    return len(cells) > 1 and numbers and not set(cells[0]) & set(_DELIMITERS)


def _is_spaced(lines: list[Record]) -> bool:
    rows = [cells[0].split() for _, cells in lines]
    aligned = len(rows) > 1 and all(len(row) == len(rows[0]) > 1 for row in rows)
    return aligned and all(_NUMBER.fullmatch(cell) for row in rows[1:] for cell in row)


def _check_header(names: list[str], where: str, line: int) -> None:
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    # Consecutive numbers, such as 0, 1, 2 or a run of years, are plausible column names.
    counted = [int(name) for name in numbers if name.isdigit() and len(name) < 9]
    counting = len(counted) == len(numbers) > 2 and all(
        after == before + 1 for before, after in itertools.pairwise(counted)
    )
    if numbers and not counting:
        raise DataError(
            f"{where}: this should be the header, but it holds the number {numbers[0]}. If the "
            "file has no header, pass names=[...]. Otherwise pass the header's line, such as "
            f"header_line={line}."
        )
