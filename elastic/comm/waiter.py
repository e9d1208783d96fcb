"""Blocking calls that the caller can abandon.

Gloo wakes a waiting thread when its peer dies or its connections are closed, unless a message was
half-way across: that wait lasts until its own timeout. A group that is still forming cannot be
interrupted either. So these waits happen on a side thread, which an abort leaves behind. The closed
connections write to no buffer, and the thread ends when its wait times out.
"""

import re
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, TypeVar

from elastic.comm.group import GroupBroken

T = TypeVar("T")


class Waiter:
    """Runs blocking calls on a side thread, for one caller at a time."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[Callable[[], Any] | None] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Any, str | None]] = SimpleQueue()
        self._abandoned = False
        self._started = False

    def run(self, call: Callable[[], T]) -> T:
        """The result of `call`. Raises `GroupBroken` if the call fails or is abandoned."""
        if self._abandoned:
            raise GroupBroken("the group was aborted")
        if not self._started:
            self._started = True
            threading.Thread(target=self._serve, name="elastic-waiter", daemon=True).start()
        self._calls.put(call)
        result, failure = self._answers.get()
        if failure is not None:
            raise GroupBroken(failure)
        return result

    def abandon(self) -> None:
        """From any thread: fail the call under way, and every later one."""
        self._abandoned = True
        self._calls.put(None)
        self._answers.put((None, "the group was aborted"))

    def _serve(self) -> None:
        while call := self._calls.get():
            try:
                self._answers.put((call(), None))
            except Exception as error:
                self._answers.put((None, brief(error)))
            del call  # an idle thread must not keep the caller's tensors alive


def brief(error: BaseException) -> str:
    """A backend's message without its source location and its advice."""
    first, *rest = str(error).partition("\nException raised from")[0].strip().split("\n")
    if "NCCL" in first:  # torch's words come first, and NCCL's own cause last
        first = re.sub(r" in: \S+", "", first)
        return " ".join(line for line in (first, *rest) if line and line != "Last error:")
    first = first or type(error).__name__
    return (first.partition("] ")[2] or first).partition(". This is typically")[0]
