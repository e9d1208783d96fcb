"""Environment variables that hold for one block."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path


@contextlib.contextmanager
def environment(changes: Mapping[str, str]) -> Iterator[dict[str, str | None]]:
    """Set variables during the block. Yields their earlier values, with None for unset."""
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


def state_home() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
