"""What a command shows on the standard error, while its result is being made."""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from elastic.errors import ElasticError
from elastic.util.printable import printable

if TYPE_CHECKING:
    from elastic.status import RunStatus
    from elastic.trainer import ElasticTrainer

_PROGRESS_S = 5.0


@contextlib.contextmanager
def printing_to_stderr() -> Iterator[None]:
    """Whatever the Task, its libraries or Ray print stays out of the result."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        ctypes.CDLL(None).fflush(None)
        os.dup2(kept, 1)
        os.close(kept)


@contextlib.contextmanager
def showing_progress(
    trainer: "ElasticTrainer", describe: Callable[["RunStatus"], str]
) -> Iterator[None]:
    """Every few seconds, a line on stderr if anything has changed."""
    is_over = threading.Event()

    def show() -> None:
        last = ""
        while not is_over.wait(_PROGRESS_S):
            with contextlib.suppress(ElasticError, OSError):
                status = trainer.status()
                awaited = printable(status.waiting_for or "").removeprefix("Waiting: ")
                if (line := f"Waiting: {awaited}" if awaited else describe(status)) != last:
                    print(line, file=sys.stderr)
                last = line

    threading.Thread(target=show, name="elastic-progress", daemon=True).start()
    try:
        yield
    finally:
        is_over.set()
