"""Running work in order on a side thread, and waiting for storage with a timeout."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Serial:
    """A one-thread executor. Unlike ThreadPoolExecutor, it lets the process exit if work hangs."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._queue.put((work, future := Future[T]()))
        return future

    def finish(self, wait: bool = True) -> None:
        self._queue.put(None)
        if wait:
            self._thread.join()

    def _serve(self) -> None:
        while item := self._queue.get():
            work, future = item
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)


def result_within(seconds: float, future: Future[T], setting: str = "") -> T:
    """The future's result, or TimeoutError after `seconds`. Its message names `setting`.

    TimeoutError is an OSError, so callers handle it like any other trouble with storage.
    """
    if not wait([future], seconds).done:
        raise TimeoutError(no_answer(seconds, setting))
    return future.result()


def within(seconds: float, work: Callable[[], T], setting: str = "") -> T:
    """Run `work` on a new thread, and leave it behind there if it takes over `seconds`."""
    thread = Serial("elastic-storage")
    future = thread.submit(work)
    try:
        return result_within(seconds, future, setting)
    finally:
        thread.finish(wait=future.done())


def no_answer(seconds: float, setting: str) -> str:
    return f"storage did not answer within {seconds:g} s" + (f" ({setting})" if setting else "")
