"""Writing a command's `--output`, or its standard output instead."""

import contextlib
import csv
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TextIO

from elastic.errors import ElasticError
from elastic.report.cells import inert
from elastic.util import writable

WriteRow = Callable[[Iterable[Any]], object]
_ADVICE = "Choose another file with --output."


def require_writable(path: str) -> None:
    writable.require_writable(path, _ADVICE)


@contextlib.contextmanager
def writing(path: str | None) -> Iterator[None]:
    """Words the errors of a block that writes this file, or for None the standard output."""
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        # `| head` has seen enough. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except (OSError, UnicodeEncodeError) as error:
        raise ElasticError(f"Cannot write {path or 'the output'}: {error}. {_ADVICE}") from None


@contextlib.contextmanager
def csv_rows(path: str | None, raw: bool) -> Iterator[WriteRow]:
    with writing(path), contextlib.ExitStack() as stack:
        file = path and stack.enter_context(open(path, "w", encoding="utf-8", newline=""))
        yield row_writer(file or sys.stdout, raw)


def row_writer(file: TextIO, raw: bool) -> WriteRow:
    """Unless `raw`, it makes each text `inert`."""
    writer = csv.writer(_LineFeeds(file))
    return lambda cells: writer.writerow(
        inert(cell) if isinstance(cell, str) and not raw else cell for cell in cells
    )


class _LineFeeds:
    """Ends each row with LF. Told to do that itself, `csv` would not quote a cell with a CR."""

    def __init__(self, file: TextIO) -> None:
        self._file = file

    def write(self, row: str) -> None:
        self._file.write(row.removesuffix("\r\n") + "\n")
