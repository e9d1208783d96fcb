"""Finds the totals and notes below a CSV file's table."""

import re
from collections import deque
from collections.abc import Iterator

from elastic.errors import DataError
from elastic.tables.csv_layout import Record

_LAST_ROWS = 10
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?|summe|gesamt", re.IGNORECASE)
_NOTE = re.compile(r"(sources?|notes?|quelle) ?:", re.IGNORECASE)


def without_footer(
    rows: Iterator[Record], footer_rows: int | None, delimiter: str, name: str
) -> Iterator[Record]:
    """`rows` less the last `footer_rows`. If that is None, what looks like a footer is refused."""
    held: deque[Record] = deque()
    previous = None
    for record in rows:
        held.append(record)
        if len(held) > (_LAST_ROWS if footer_rows is None else footer_rows):
            yield (previous := held.popleft())
    while footer_rows is None and held:
        line, row = record = held.popleft()
        if _starts_footer(record, previous) and all(_is_aside(cells) for _, cells in held):
            count = len(held) + 1
            below = f"it and the {len(held)} below it" if held else "it"
            raise DataError(
                f"{name}, line {line}: {delimiter.join(row)[:60]!r} looks like a total or a note. "
                f"Pass footer_rows={count} to leave {below} out, or footer_rows=0 if it is data."
            )
        yield (previous := record)


def _filled(row: list[str]) -> list[str]:
    return [cell.strip() for cell in row if cell.strip()]


def _starts_footer(record: Record, previous: Record | None) -> bool:
    line, row = record
    line_above, above = previous or (line, [])
    filled = _filled(row)
    if len(row) > 1 and _TOTAL.fullmatch(filled[0]) and filled[0] not in above:
        return True
    after_gap = line > line_above + 1 + "".join(above).count("\n")
    labelled = bool(_NOTE.match(filled[0])) and len(_filled(above)) > 1
    wide = max(len(row), len(above)) > 2
    return len(filled) == 1 and wide and (after_gap or labelled) and " " in row[0].strip()


def _is_aside(row: list[str]) -> bool:
    filled = _filled(row)
    return len(filled) == 1 or bool(_TOTAL.fullmatch(filled[0]) or _NOTE.match(filled[0]))
