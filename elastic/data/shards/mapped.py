"""The blocks that this process has mapped.

A mapping locks its file against eviction. All are dropped several times a second, so that an idle
process takes no room from the others. One that is being read lasts until that read ends.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

HOLD_S = 0.25
_MOST = min(4096, os.sysconf("SC_OPEN_MAX") // 4)

RowReader = Callable[[int], dict[str, Any]]
readers: dict[str, RowReader] = {}
"""By the path of the block's file."""
_timer_is_set = False


def keep(path: str, reader: RowReader) -> None:
    global _timer_is_set
    if len(readers) >= _MOST:  # each holds a descriptor
        readers.clear()
    readers[path] = reader
    if not _timer_is_set:
        _timer_is_set = True
        timer = threading.Timer(HOLD_S, _drop_all)
        timer.daemon = True
        timer.start()


def _drop_all() -> None:
    global _timer_is_set
    _timer_is_set = False
    readers.clear()


os.register_at_fork(after_in_child=_drop_all)
