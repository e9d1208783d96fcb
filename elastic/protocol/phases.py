"""What a worker is doing, and since when: the evidence for telling hung from waiting."""

import time
from collections.abc import Callable

from elastic.protocol.states import Phase

_LONG_S = 3.0


class PhaseTracker:
    """Only the training thread enters phases. Any thread may `read`."""

    def __init__(self) -> None:
        self._current: tuple[Phase, float] = ("boot", time.monotonic())
        self._entered = self._current[1]
        self._listeners: list[Callable[[Phase], None]] = []

    def listen(self, listener: Callable[[Phase], None]) -> None:
        self._listeners.append(listener)

    def enter(self, phase: Phase) -> None:
        """Entering the current phase again restarts its clock."""
        self._entered = time.monotonic()
        self._current = (phase, self._entered)
        for listener in self._listeners:
            listener(phase)

    def restart_clock(self) -> None:
        """Long work calls it as it gets on. Listeners do not hear of it."""
        self._current = (self._current[0], time.monotonic())

    def is_long_work(self) -> bool:
        """Whether this phase has gone on for some time, and has shown progress."""
        return self._current[1] - self._entered > _LONG_S

    def read(self) -> tuple[Phase, float]:
        """The phase, and the seconds spent in it."""
        phase, since = self._current
        return phase, time.monotonic() - since
