"""Reading a stream in a child process, while the worker trains."""

import multiprocessing
import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, wait
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from elastic.data.children import fork
from elastic.data.host import Host
from elastic.data.reader import GlobalBatch
from elastic.data.stream_sampler import Reader
from elastic.data.streams import Cursor
from elastic.ray_backend import pickling

_MOST_STEPS = 1024
_MOST_BYTES = 256 << 20
"""How far to read ahead: far enough that training goes on while a window is filled."""
_POLL_S = 0.5
_reader: Reader  # set in the child


class ReadAhead:
    """Stands in for `reader`, which has read nothing yet, and takes over if the child dies."""

    def __init__(self, reader: Reader, host: Host, on_loss: Callable[[], None] | None) -> None:
        context = multiprocessing.get_context("fork")
        self._reader = reader
        self._host = host
        self._on_loss = on_loss
        self._ticks = context.RawValue("q", 0)
        self._warnings = context.SimpleQueue()
        self._pending: deque[Future[bytes]] = deque()
        self._depth = 2
        self._step = 0
        self._cursor: Cursor | None = None
        self._is_lost = False
        self.pool = fork(1, partial(_start, reader, host, self._ticks, self._warnings))

    def is_ready(self) -> bool:
        first = self._pending[0] if self._pending else None
        return bool(first and first.done() and first.exception() is None)

    def seek(self, step: int, cursor: Cursor) -> None:
        self._cancel()
        self._depth = 2
        self._step = step
        self._cursor = cursor
        if self._is_lost:
            return self._reader.seek(step, cursor)
        try:
            self._result(self.pool.submit(_seek, step, pickling.dumps(cursor)))
        except BrokenProcessPool:
            self._take_over()

    def read(self) -> GlobalBatch | None:
        if self._is_lost:
            return self._reader.read()
        try:
            self._ask_ahead()
            pickled = self._result(self._pending.popleft())
        except BrokenProcessPool:
            self._take_over()
            return self._reader.read()
        # It grows step by step, so that a worker which is about to seek has read little in vain.
        self._depth = max(2, min(self._depth + 4, _MOST_STEPS, _MOST_BYTES // len(pickled)))
        if batch := pickle.loads(pickled):
            self._step += 1
            self._cursor = batch.end.cursor
        return batch

    def _ask_ahead(self) -> None:
        try:
            while len(self._pending) < self._depth:
                self._pending.append(self.pool.submit(_read))
        except BrokenProcessPool:
            if not self._pending:  # else those come first: a ready one must not bring a wait
                raise

    def _cancel(self) -> None:
        while self._pending:
            self._pending.pop().cancel()

    def _result(self, future: Future[Any]) -> Any:
        """Wait for it, and pass on the child's signs of life and its warnings meanwhile."""
        ticks = self._ticks.value
        while True:
            is_done = future.done() or wait([future], _POLL_S).done
            while not self._warnings.empty():
                self._host.warn(self._warnings.get())
            if is_done:
                return future.result()
            if ticks != (ticks := self._ticks.value):
                self._host.tick()

    def _take_over(self) -> None:
        if self._on_loss is None:
            raise
        self._on_loss()
        self._is_lost = True
        self._pending.clear()
        if self._cursor:
            self._reader.seek(self._step, self._cursor)


def _start(reader: Reader, host: Host, ticks: Any, warnings: Any) -> None:
    global _reader
    _reader = reader

    def tick() -> None:
        ticks.value += 1

    host.tick = tick
    host.warn = warnings.put


def _seek(step: int, cursor: bytes) -> None:
    _reader.seek(step, pickle.loads(cursor))


def _read() -> bytes:
    return pickling.dumps(_reader.read())
