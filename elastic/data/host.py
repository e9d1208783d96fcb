"""What the worker that reads a dataset offers to it."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from elastic.rundir.storage import Folder

logger = logging.getLogger(__name__)


@dataclass
class Host:
    """A loader's child replaces the functions, so look them up at each call."""

    index_store: Folder | None = None
    """A folder that all nodes share and that outlasts the run, for the indexes of `Shards`."""
    warn: Callable[[str], None] = logger.warning
    """Adds a warning to the run's events. The message has no full stop at its end."""
    tick: Callable[[], None] = lambda: None
    """Says that long work goes on, so that it is not taken for a hang. Not for other threads."""


current_host: ContextVar[Host | None] = ContextVar("current_host", default=None)
"""Set while a worker calls `Task.dataset()` and opens the result."""
