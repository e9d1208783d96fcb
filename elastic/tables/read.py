"""`read_table`: from files to a dataset of rows."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from elastic.errors import DataError
from elastic.rundir.storage import is_uri
from elastic.tables import cache
from elastic.tables.columnar import ColumnarReader
from elastic.tables.csv_rows import CsvReader
from elastic.tables.dialect import Dialect
from elastic.tables.files import File, find_files, local_copy
from elastic.tables.json_lines import JsonReader
from elastic.tables.options import Options
from elastic.tables.spool import BatchSpool
from elastic.tables.table import Table, write_table
from elastic.tables.text import detected_encoding
from elastic.util.credentials import without_credentials

# Raise this when the same file would be read differently, so that caches are made anew.
_RULES_VERSION = 3
_READERS: dict[str, Any] = {
    "csv": CsvReader,
    "jsonl": JsonReader,
    "parquet": ColumnarReader,
    "arrow": ColumnarReader,
}


def read_table(
    path_or_uri: str | os.PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    format: str | None = None,
    types: Mapping[str, str] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    missing: Sequence[str] = (),
    header_line: int | None = None,
    names: Sequence[str] | None = None,
    footer_rows: int | None = None,
    quotes: bool | None = None,
    numbers_in_text: bool = False,
    like: Mapping[str, Any] | None = None,
) -> Table:
    """A dataset of dict rows over Parquet, CSV, TSV, JSON Lines or Arrow files.

    The files are converted once on each node, and memory-mapped from then on. The keywords settle
    what a file leaves open; a `DataError` says when one is needed.

    Args:
        path_or_uri: A file, folder or glob, plain or compressed, local or on a pyarrow filesystem.
        columns: The columns to keep, in this order and spelling. By default all.
        format: "csv", "jsonl", "parquet" or "arrow", where name and content do not tell.
        types: "text", "int", "float" or "bool" for some columns.
        encoding: The codec of text files, if it is not Unicode or Windows-1252.
        delimiter: What separates cells.
        decimal: "." or ",".
        missing: Further cells that stand for no value. Numbers are matched by value.
        header_line: The line that the table starts on, from 1.
        names: Column names for a file with no header.
        footer_rows: How many rows to leave out at the end of each file.
        quotes: False if no cell is quoted, so that a quote is just text. True if cells are.
        numbers_in_text: Type the text columns of JSON, Parquet and Arrow as those of CSV are.
        like: An earlier table's `dialect`, which settles what these files leave open.
    """
    if not isinstance(path_or_uri, str | os.PathLike) or not os.fspath(path_or_uri):
        raise DataError(f"read_table takes one path, folder, glob or URI, not {path_or_uri!r}.")
    if not isinstance(types, Mapping | None):
        raise DataError(f'read_table: types must be like {{"zip": "text"}}, not {types!r}.')
    try:
        dialect = Dialect(**(like or {}))
    except TypeError:
        raise DataError(f"read_table: like must be a table's `dialect`, not {like!r}.") from None
    options = Options(
        columns=_listed(columns),
        format=format,
        types=dict(types or {}),
        encoding=encoding,
        delimiter="\t" if delimiter == "\\t" else delimiter,
        decimal=decimal,
        missing=[str(cell) for cell in _listed(missing) or ()],
        header_line=header_line,
        names=_listed(names),
        footer_rows=footer_rows,
        quotes=quotes,
        numbers_in_text=numbers_in_text,
        like=dialect,
    )
    location = os.fspath(path_or_uri)
    if not is_uri(location):
        location = os.path.abspath(os.path.expanduser(location))
    return _open(location, options)


def _listed(value: Any) -> Any:
    if value is None:
        return None
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _open(location: str, options: Options) -> Table:
    files = find_files(location)
    shown = without_credentials(location)

    def fill(folder: str, scratch: str) -> None:
        write_table(folder, *_read(files, options, scratch).finish(shown))
        if _versions(find_files(location)) != _versions(files):
            raise DataError(f"{shown} changed while it was being read. Let its writer finish.")

    slot = [shown, dataclasses.asdict(options)]
    with cache.entry(slot, [_RULES_VERSION, _versions(files)], fill) as folder:
        return Table(folder, functools.partial(_open, location, options))


def _versions(files: list[File]) -> list[Any]:
    return [file.version for file in files]


def _read(files: list[File], options: Options, scratch: str) -> Any:
    reader = None
    for file in files:
        with local_copy(file, scratch) as path:
            if not os.path.getsize(path) and file.format not in ("parquet", "arrow"):
                continue
            kind = _READERS[options.format or _format(file, path)]
            if reader is None:
                reader = kind(options, BatchSpool(scratch))
            elif not isinstance(reader, kind):
                raise DataError(
                    f"{file.name} has another format than the files before it. Choose files of "
                    "one format with a glob: *.csv."
                )
            reader.add(file, path)
    if reader is None:
        raise DataError(f"{files[0].name} is empty.")
    return reader


def _format(file: File, path: str) -> str:
    with open(path, "rb") as opened:
        head = opened.read(4096)
    if head.startswith(b"PAR1\x15"):
        return "parquet"
    if head.startswith((b"ARROW1\x00", b"\xff\xff\xff\xff")):
        return "arrow"
    if file.format:
        return file.format
    text = head.decode(detected_encoding(path) or "utf-8", errors="ignore")
    return "jsonl" if text.lstrip().startswith(("{", "[")) else "csv"
