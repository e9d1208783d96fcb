"""Finds a delimited file's separator and header from its first rows."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TextIO

from elastic.data.tables.names import tidy
from elastic.data.tables.options import Options
from elastic.errors import DataError

MAX_CELL = 64 << 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_HEAD_ROWS, _HEAD_CHARACTERS = 200, 4 << 20
_NUMBER = re.compile(r"[-+]?[.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?")

Record = tuple[int, list[str]]


@dataclass(frozen=True)
class Layout:
    delimiter: str
    line: int
    """Of the header, or of the first row if `names` stand in for it."""
    names: list[str]
    """Empty where a column has none."""


def records(text: TextIO, delimiter: str, name: str, first_line: int = 1) -> Iterator[Record]:
    """Each row that is not blank, with the line that it starts on."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    text.seek(0)
    lines: Iterable[str] = itertools.islice(text, first_line - 1, None)
    lines = (line.replace("\x00", "").strip("\ufeff\x1a") for line in lines)
    if delimiter not in " \t":
        # Strict parsing, which catches stray quotes, would also refuse padding after a quote.
        padding = re.compile(rf'(?<=[^"]")[ \t]+(?={re.escape(delimiter)}(?: *"|[^"]*$)|$)')
        lines = (padding.sub("", line) if '" ' in line else line for line in lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first_line
    try:
        for row in reader:
            if row and (row[0].strip() or "".join(row).strip()):
                yield line, row
            line = first_line + reader.line_num
    except csv.Error as error:
        raise DataError(
            f"{name}, line {line}: a quote in this row does not close where its cell ends "
            f'({error}). Inside a quoted cell, write a quote as "".'
        ) from None


def find_layout(text: TextIO, name: str, options: Options) -> Layout | None:
    """None for a file with nothing in it."""
    start, delimiters = options.header_line or 1, options.delimiter or _DELIMITERS
    if hint := re.fullmatch(r'\ufeff?"?sep=(.)"?[,;\t]*\s*', text.readline(100)):
        start, delimiters = max(start, 2), options.delimiter or hint[1]
    heads = {delimiter: _head(text, delimiter, name, start) for delimiter in delimiters}
    ranks = {d: _rank(head, options) for d, head in heads.items() if _width(head) > 1}
    if ranks:
        delimiter, *others = sorted(ranks, key=lambda d: ranks[d])
        if others and ranks[others[0]] == ranks[delimiter]:
            raise DataError(
                f"{name}, line {heads[delimiter][0][0]}: both {delimiter!r} and {others[0]!r} "
                "could separate the columns. Pass delimiter=."
            )
    else:
        delimiter = delimiters[0]
    head = heads[delimiter]
    if not head:
        # Raises if the very first row is broken.
        next(records(text, delimiter, name, start), None)
        return None
    if not options.delimiter and _is_one_column_of_numbers(text, name, start):
        delimiter, head = _NO_DELIMITER, _head(text, _NO_DELIMITER, name, start)
    if options.names:
        return Layout(delimiter, head[0][0], list(options.names))
    line, cells = head[0 if options.header_line else _header_index(head)]
    names = [tidy(cell) for cell in cells]
    if not options.header_line:
        _check_header(names, f"{name}, line {line}", line)
    return Layout(delimiter, line, names)


def _head(text: TextIO, delimiter: str, name: str, start: int) -> list[Record]:
    head: list[Record] = []
    size = 0
    try:
        for record in itertools.islice(records(text, delimiter, name, start), _HEAD_ROWS):
            head.append(record)
            if (size := size + sum(map(len, record[1]))) > _HEAD_CHARACTERS:
                break
    except DataError:
        # With the wrong delimiter quotes seem misplaced. With the right one, this comes up again.
        pass
    return head


def _width(head: list[Record]) -> int:
    """How many cells most rows have."""
    counts = Counter(len(cells) for _, cells in head)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _header_index(head: list[Record]) -> int:
    """Passes over titles: rows that fill too few of the table's columns, and comments."""
    width = _width(head)
    used = max(_filled(cells) for _, cells in head if len(cells) == width)
    for index, (_, cells) in enumerate(head[:-1]):
        below = head[index + 1][1]
        words_below = not any(_NUMBER.fullmatch(cell.strip()) for cell in below)
        comment = cells[0].startswith(("# ", "// ")) and words_below
        row_labels = len(cells) == width == 2 and not cells[0].strip() and not words_below
        if not comment and (row_labels or _filled(cells) > used // 2):
            return index
    return len(head) - 1


def _rank(head: list[Record], options: Options) -> tuple[int, int, int]:
    """Lower is better: rows as wide as the header, no numbers in it, and few rows above it."""
    index = 0 if options.header_line or options.names else _header_index(head)
    line, header = head[index]
    rows = [cells for _, cells in head[index + 1 :]]
    fitting = sum(len(cells) == len(header) for cells in rows)
    numbers = not options.names and any(_NUMBER.fullmatch(cell.strip()) for cell in header)
    return int(len(header) < 2 or fitting <= len(rows) // 2), int(numbers), line


def _is_one_column_of_numbers(text: TextIO, name: str, start: int) -> bool:
    """A name above numbers such as 1,5 is not a title above two columns."""
    first, *rest = [cells[0].strip() for _, cells in _head(text, _NO_DELIMITER, name, start)] or [
        ""
    ]
    numbers = all(_NUMBER.fullmatch(cell) and cell.count(",") < 2 for cell in rest)
    return bool(rest) and numbers and not set(first) & set(_DELIMITERS)


def _check_header(names: list[str], where: str, line: int) -> None:
    numbers = [name for name in names if _NUMBER.fullmatch(name)]
    # Columns 0, 1, 2, or a run of years, are names all the same.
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
