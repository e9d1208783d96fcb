"""What the worker that reads a dataset offers to it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elastic.rundir.storage import Folder

logger = logging.getLogger(__name__)


@dataclass
class Host:
    """A loader's child replaces the functions, so look them up at each call."""

    storage: Callable[[], Folder] | None = None
    """Opens `run.storage_path`, which may take a request, and which most data never needs."""
    warn: Callable[[str], None] = logger.warning
    """Adds a warning to the run's events. The message has no full stop at its end."""
    tick: Callable[[], None] = lambda: None
    """Says that long work goes on, so that it is not taken for a hang. Not for other threads."""

    @cached_property
    def index_store(self) -> Folder | None:
        """Where all nodes and runs share the indexes of `Shards`. No run's name has that dot."""
        return self.storage() / ".shard-indexes" if self.storage else None

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Be the `current_host` during the block."""
        token = current_host.set(self)
        try:
            yield
        finally:
            current_host.reset(token)


current_host: ContextVar[Host | None] = ContextVar("current_host", default=None)
"""Set while a worker calls `Task.setup()` or `Task.dataset()`, and opens the result."""
