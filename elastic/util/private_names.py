"""Using a private name of another library, so that its loss costs one feature and not the run."""

import contextlib
import warnings
from collections.abc import Iterator
from importlib import import_module

_warned: set[str] = set()


@contextlib.contextmanager
def if_still_there(library: str, loss: str) -> Iterator[None]:
    """Leaves the block with a warning if a name or a keyword that it uses has moved.

    `loss` says what then no longer works. Keep all other work out of the block, whose errors
    would be taken for a moved name.
    """
    try:
        yield
    except (ImportError, AttributeError, TypeError) as error:
        warn_of_move(library, loss, cause=str(error))


def warn_of_move(library: str, loss: str, cause: str) -> None:
    """Warns once in a process for each `loss`."""
    if loss in _warned:
        return
    _warned.add(loss)
    warnings.warn(
        f"{loss} A private part of {library} has changed in version "
        f"{import_module(library).__version__} ({cause}). Upgrade elastic-trainer, or install "
        f"an older {library}.",
        RuntimeWarning,
        stacklevel=1,
    )
