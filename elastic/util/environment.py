"""Environment variables that hold for one block."""

import contextlib
import os
from collections.abc import Iterator, Mapping


@contextlib.contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[dict[str, str | None]]:
    """Yields the values that the block's end restores, with None for a variable that was unset."""
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield before
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
