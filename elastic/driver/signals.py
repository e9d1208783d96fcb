"""Ctrl-C and SIGTERM: the first ends the driver in good order, and the second at once."""

import contextlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import Any

from elastic.util.interrupts import forced

ECHO_S = 0.1
"""A repeat this soon is the same signal: `timeout` sends one to the driver and one to its group."""


def _exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)


@contextlib.contextmanager
def saving_on_signals(stop: Callable[[], str | None]) -> Iterator[Callable[[], None]]:
    """Call `stop` at the first signal. The block's end then raises what the signal would have.

    `stop` may return what to tell the user. Yields a function that takes the signals back from a
    library that installed its own handler.
    """
    received: list[tuple[int, float]] = []

    def handle(number: int, _: Any) -> None:
        if received and monotonic() - received[0][1] < ECHO_S:
            return
        if received:
            raise forced(_exit_for(number))
        received.append((number, monotonic()))
        message = stop() or "Saving before the exit. Signal again to exit at once."
        with contextlib.suppress(RuntimeError, OSError):  # it may have interrupted a write
            print(f"\n{message}", file=sys.stderr)

    in_main = threading.current_thread() is threading.main_thread()
    before = {n: signal.getsignal(n) for n in (signal.SIGINT, signal.SIGTERM) if in_main}

    def install() -> None:
        for number in before:
            signal.signal(number, handle)

    install()
    try:
        yield install
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
    if received:
        raise _exit_for(received[0][0])
