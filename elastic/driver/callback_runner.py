"""Handing steps and events from the client's thread to callbacks on the thread of `fit()`."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from queue import Empty, SimpleQueue

from elastic import errors
from elastic.callbacks import Callback
from elastic.callbacks.tracker import Tracker
from elastic.driver.client import Delivery, Outgoing, Served
from elastic.events import Event
from elastic.protocol.driver import Item
from elastic.protocol.membership import End, Stop
from elastic.protocol.records import is_evaluated
from elastic.util.interrupts import is_forced
from elastic.util.printable import printable

logger = logging.getLogger("elastic.driver")
logger.addHandler(logging.NullHandler())  # silent until the user configures logging

_LEVELS = {"warning": logging.WARNING, "failure": logging.ERROR}
_TELL_S = 0.02
_CATCH_UP_S = 1.0
"""After a signal, callbacks that lag get this long for the steps that they have yet to see."""


def log_event(event: Event) -> None:
    level = _LEVELS.get(event.kind, logging.INFO)
    logger.log(level, "%s at step %d: %s", event.kind, event.step, printable(event.message))


def is_display(callback: Callback) -> bool:
    progress = sys.modules.get("elastic.report.progress")  # too slow to import for nothing
    return progress is not None and type(callback) is progress.ProgressDisplay


def gates(callbacks: Sequence[Callback]) -> tuple[str, ...]:
    """The names of those that may act on an evaluation."""
    passive = (Callback.on_step, Tracker.on_step)
    return tuple(
        type(each).__name__
        for each in callbacks
        if getattr(each.on_step, "__func__", None) not in passive and not is_display(each)
    )


class Left(Exception):
    """The driver of a detached run has been told to go."""


class CallbackRunner:
    def __init__(self, callbacks: Sequence[Callback], send: Callable[[Outgoing], None]) -> None:
        self.end: End | None = None
        """How the run has ended, once every item before that has been served."""
        self.is_detached = False
        self.warned: set[str] = set()
        """The messages of the warnings that have been served."""
        self._queue: SimpleQueue[Delivery | Left] = SimpleQueue()
        self._callbacks = callbacks
        self._send = send
        progress = sys.modules.get("elastic.report.progress")
        displayed = progress and any(isinstance(c, progress.ProgressDisplay) for c in callbacks)
        self._prints_warnings = not (displayed or _is_logged())
        self._ended = False
        self._leaving = False
        self._error: BaseException | None = None
        self._backlog_s = math.inf
        """How much more time steps may take."""
        self._passed_over = 0
        self._told_at = 0.0

    def deliver(self, item: Delivery) -> None:
        """From any thread. The log does not wait for slow callbacks."""
        if isinstance(item, Item) and isinstance(item.content, Event):
            log_event(item.content)
        self._queue.put(item)

    def hurry(self) -> None:
        """Safe in a signal handler, as is `leave`."""
        self._backlog_s = _CATCH_UP_S

    def leave(self) -> None:
        self._leaving = True
        self._queue.put(Left())

    def serve(self, timeout_s: float | None) -> None:
        """Serve all that is in the queue, after waiting this long for a first item."""
        while not self._ended:
            try:
                item = self._queue.get(timeout=timeout_s)
            except Empty:
                return
            self._serve(item)
            timeout_s = 0

    def serve_to_the_end(self) -> None:
        """Raises the first error: a callback's, or else the run's."""
        while not self._ended:
            # A signal handler of the user's may raise here. That ends only a detached run's driver.
            with contextlib.nullcontext() if self.is_detached else self._saving_first():
                self._serve(self._queue.get())
        if self._passed_over:
            self._print(f"the callbacks lagged, and did not see {self._passed_over} of the steps")
        if self._error:
            raise self._error

    def announce(self, event: Event) -> None:
        """For an event outside the feed, about which a callback can do nothing."""
        log_event(event)
        self._warn(event)
        for callback in self._callbacks:
            with contextlib.suppress(Exception):
                callback.on_event(event)

    def _serve(self, item: Delivery | Left) -> None:
        if self._leaving and not self._error:
            raise Left
        if isinstance(item, Item):
            self._call_back(item)
        elif isinstance(item, End):
            self._ended = True
            self.end = item
            self._error = self._error or (
                errors.named(item.error, item.message) if item.error else None
            )
        elif not isinstance(item, Left):
            self._ended = True
            self._error = self._error or item

    def _call_back(self, item: Item) -> None:
        content = item.content
        with self._saving_first():
            if isinstance(content, Event):
                self._warn(content)
                for callback in () if self._error else self._callbacks:
                    callback.on_event(content)
            elif self._backlog_s <= 0:
                self._passed_over += 1
            elif not self._error:
                began = time.monotonic()
                for callback in self._callbacks:
                    callback.on_step(dict(content))
                self._backlog_s -= time.monotonic() - began
        is_evaluation = not isinstance(content, Event) and is_evaluated(content)
        # Quick callbacks would else wake the client's thread at every step.
        if is_evaluation or self._queue.empty() or time.monotonic() - self._told_at > _TELL_S:
            self._told_at = time.monotonic()
            self._send(Served(item.cursor, urgent=is_evaluation))

    @contextlib.contextmanager
    def _saving_first(self) -> Iterator[None]:
        """Keep an error for the end: the steps so far are sound."""
        try:
            yield
        except BaseException as error:
            if is_forced(error) or isinstance(error, Left) or self._error:
                raise
            self._error = error
            self._send(Stop())

    def _warn(self, event: Event) -> None:
        if event.kind == "warning":
            self.warned.add(event.message)
            if self._prints_warnings:
                self._print(event.message)

    def _print(self, warning: str) -> None:
        with contextlib.suppress(OSError):  # a closed pipe must not end the run
            print(f"elastic: warning: {printable(warning)}", file=sys.stderr)


def _is_logged() -> bool:
    """Whether the user has given events a handler."""
    loggers = (logger, logging.getLogger("elastic"), logging.root)
    return any(type(h) is not logging.NullHandler for each in loggers for h in each.handlers)
