"""Keeping Python's cycle collector out of large imports, in a process that is not ours."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For a block that makes lasting objects: collecting among them takes a quarter of its time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            if not gc.get_freeze_count():
                # This moves all objects to the oldest generation, without a walk over them.
                gc.freeze()
                gc.unfreeze()
            gc.enable()
