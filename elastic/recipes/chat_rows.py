"""The rows of chat files, each with its place, as written: no schema is forced on them."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import elastic.data
from elastic import DataError
from elastic.data import Table
from elastic.recipes.chat_formats import FIELDS
from elastic.recipes.documents import is_pattern
from elastic.recipes.text_files import text_files
from elastic.tables.csv_rows import numbered_cells
from elastic.tables.files import find_files, format_of, local_copy
from elastic.tables.json_lines import numbered_objects
from elastic.tables.names import fold
from elastic.util.credentials import without_credentials


def files_at(path: str) -> tuple[list[str], list[Path]]:
    """The tables at `path`, and the other files beside them."""
    if is_pattern(path):
        return [path], []
    files = text_files(path, also=lambda file: Table.has_table_name(file.name))
    tables = Table.files_among(map(str, files))
    # Beside other tables a .json file is taken to describe them, but Alpaca's chats come so too.
    tables |= set(filter(_begins_with_a_chat, set(map(str, files)) - tables))
    others = [file for file in files if str(file) not in tables]
    return [str(file) for file in files if str(file) in tables], others


def _begins_with_a_chat(file: str) -> bool:
    with contextlib.suppress(DataError):
        return is_local_json(file) and not next(rows([file]))[1].keys().isdisjoint(FIELDS)
    return False


def is_local_json(location: str) -> bool:
    return format_of(location) == "jsonl" and os.path.isfile(location)


def rows(locations: list[str]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields (file and line, row). Field names are in lower case, and null fields are left out."""
    is_empty = True
    for location in locations:
        for place, row in _rows_of(location):
            is_empty = False
            yield place, {fold(key): value for key, value in row.items() if value is not None}
    if is_empty and locations:
        raise DataError(f"{without_credentials(locations[0])} has no rows.")


def _rows_of(location: str) -> Iterator[tuple[str, dict[str, Any]]]:
    files = find_files(location)
    if all(file.format in ("jsonl", "csv") for file in files):
        for file in files:
            numbered = numbered_cells if file.format == "csv" else numbered_objects
            with tempfile.TemporaryDirectory() as scratch, local_copy(file, scratch) as path:
                for line, row in numbered(path, file.name):
                    yield f"{file.name}, line {line}", row
        return
    table = elastic.data.read_table(location)
    for number, row in enumerate(table, 1):
        yield f"{without_credentials(location)}, row {number}", _without_nulls(row)


def _without_nulls(value: Any) -> Any:
    """Arrow gives each object the keys of all others in its column, such as a tool's arguments."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
