"""Work done in order on one side thread."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Serial:
    """Unlike a ThreadPoolExecutor, it does not keep the process alive if storage hangs."""

    def __init__(self, name: str) -> None:
        self._queue: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()

    def submit(self, work: Callable[[], T]) -> Future[T]:
        self._queue.put((work, future := Future[T]()))
        return future

    def finish(self) -> None:
        self._queue.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while item := self._queue.get():
            work, future = item
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)
