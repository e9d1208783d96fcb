"""Ctrl-C and SIGTERM: the first saves and ends the run, the second ends it at once."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def saving_on_signals(stop: Callable[[], None]) -> Iterator[None]:
    """After a signal, the block's end raises what the signal would have."""
    received: list[int] = []

    def handle(number: int, _: Any) -> None:
        received.append(number)
        if len(received) > 1:
            raise _exit_for(number)
        stop()
        with contextlib.suppress(RuntimeError, OSError):  # it may have interrupted a write
            print("\nSaving before the exit. Signal again to exit at once.", file=sys.stderr)

    numbers = (signal.SIGINT, signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # type: ignore[assignment]
    before = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        raise _exit_for(received[0])
