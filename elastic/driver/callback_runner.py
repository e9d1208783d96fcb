"""Handing steps and events from the supervisor's thread to callbacks on the thread of `fit()`."""

import contextlib
import sys
from collections.abc import Sequence
from queue import Empty, SimpleQueue

from elastic.callbacks import Callback
from elastic.driver.publisher import PublishedStep, is_logged
from elastic.events import Event
from elastic.protocol.driver import CallbacksDone, Post
from elastic.protocol.membership import Stop
from elastic.report.text import printable

Item = PublishedStep | Event | BaseException | None


class CallbackRunner:
    def __init__(self, callbacks: Sequence[Callback], post: Post) -> None:
        self.queue: SimpleQueue[Item] = SimpleQueue()
        """The last item is None, or the error with which the supervisor ended."""
        self._callbacks = callbacks
        self._post = post
        progress = sys.modules.get("elastic.report.progress")  # too slow to import for nothing
        displayed = progress and any(isinstance(c, progress.ProgressDisplay) for c in callbacks)
        self._prints_warnings = not (displayed or is_logged())
        self._ended = False
        self._error: BaseException | None = None

    def serve(self, timeout_s: float) -> None:
        """Serve all that is in the queue, after waiting this long for a first item."""
        while not self._ended:
            try:
                item = self.queue.get(timeout=timeout_s)
            except Empty:
                return
            self._serve(item)
            timeout_s = 0

    def serve_to_the_end(self) -> None:
        """Raises the first error: a callback's, or else the supervisor's."""
        while not self._ended:
            self._serve(self.queue.get())
        if self._error:
            raise self._error

    def _serve(self, item: Item) -> None:
        if item is None or isinstance(item, BaseException):
            self._ended = True
            self._error = self._error or item
            return
        if self._prints_warnings and isinstance(item, Event) and item.kind == "warning":
            with contextlib.suppress(OSError):  # a closed pipe must not end the run
                print(f"elastic: warning: {printable(item.message)}", file=sys.stderr)
        try:
            for callback in () if self._error else self._callbacks:
                if isinstance(item, Event):
                    callback.on_event(item)
                else:
                    callback.on_step(dict(item.row))
        except Exception as error:
            self._error = error  # the steps so far are sound, so they are saved first
            self._post(Stop())
        if isinstance(item, PublishedStep) and "eval_loss" in item.row:
            self._post(CallbacksDone(item.mark))
