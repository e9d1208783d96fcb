"""What a worker is doing, and since when: the evidence for telling hung from waiting."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from elastic.protocol.states import Phase


class PhaseTracker:
    """Only the training thread enters phases. Any thread may `read`."""

    def __init__(self) -> None:
        self._current: tuple[Phase, float] = ("boot", time.monotonic())
        self._listeners: list[Callable[[Phase], None]] = []
        self._new_range: Callable[[Phase], AbstractContextManager[Any]] | None = None
        self._range = ExitStack()

    def listen(self, listener: Callable[[Phase], None]) -> None:
        self._listeners.append(listener)

    def open_ranges_with(self, new_range: Callable[[Phase], AbstractContextManager[Any]]) -> None:
        """From the next phase on, each runs within a profiler's range from `new_range`."""
        self._new_range = new_range

    def end_range(self) -> None:
        """End this phase's range early.

        A range that is open while torch's profiler stops and starts again writes to freed memory.
        """
        self._range.close()

    def enter(self, phase: Phase) -> None:
        """Entering the current phase again restarts its clock."""
        self._current = (phase, time.monotonic())
        if self._new_range:
            self.end_range()
            self._range.enter_context(self._new_range(phase))
        for listener in self._listeners:
            listener(phase)

    def read(self) -> tuple[Phase, float]:
        """The phase, and the seconds spent in it."""
        phase, since = self._current
        return phase, time.monotonic() - since
