"""The records of a JSON Lines file."""

import codecs
import json
from collections.abc import Iterator
from typing import IO, Any

from elastic.data.shards.index import Columns
from elastic.errors import DataError

_parse = json.JSONDecoder().decode


def split(
    stream: IO[bytes], name: str, columns: Columns, check: bool
) -> Iterator[tuple[int, bytes]]:
    """Each line that is not blank, with the offset of its end."""
    end = 0
    for number, line in enumerate(stream, 1):
        end += len(line)
        if record := line.removeprefix(codecs.BOM_UTF8).strip():
            if check and (problem := _problem(record, columns)):
                raise DataError(f"{name}, line {number}: {problem}.")
            yield end, record


def to_row(record: bytes, columns: Columns) -> dict[str, Any]:
    row = _parse(record.decode())
    return row if columns is None else {column: row[column] for column in columns}


def _problem(record: bytes, columns: Columns) -> str:
    advice = "JSON Lines has one whole object, {...}, on each line"
    try:
        row = _parse(record.decode())
    except UnicodeDecodeError as error:
        return f"byte {error.start + 1} is not UTF-8. Save the file as UTF-8"
    except (ValueError, RecursionError) as error:
        if b"\0" in record:
            return "it has zero bytes. The file is damaged, or is UTF-16 and must be saved as UTF-8"
        if b"}\r{" in record:
            return "its lines end with a bare carriage return. Save it with LF or CRLF"
        if isinstance(error, json.JSONDecodeError):
            return f"not valid JSON at character {error.pos + 1} ({error.msg}). {advice}"
        return f"not valid JSON ({error})"
    if not isinstance(row, dict):
        return f"it holds a {type(row).__name__}. {advice}"
    for column in columns or ():
        if column not in row:
            return f"it has no column {column!r}, only {list(row)}"
    return ""
