"""Prefetching micro-batches in child processes."""

import contextlib
import fcntl
import itertools
import multiprocessing
import os
import pickle
import signal
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any

import torch

from elastic.data.source import IndexedSource, MicroBatchId
from elastic.ray_backend import pickling

_AHEAD_PER_PROCESS = 2
_DESCRIPTORS = "/proc/self/fd"
_source: IndexedSource  # set in each child


class Loader:
    """Loads micro-batches ahead in `processes` children, or on demand if that is 0.

    Either way, a `MicroBatchId` gives the same batch. If a child dies, `on_loss` is called, and
    loading goes on without children: it is too late to fork again.
    """

    def __init__(
        self, source: IndexedSource, processes: int, on_loss: Callable[[], None] | None = None
    ) -> None:
        self.source = source
        self._on_loss = on_loss
        self._depth = processes * _AHEAD_PER_PROCESS
        self._pending: dict[MicroBatchId, Future[bytes]] = {}
        self._pool: ProcessPoolExecutor | None = None
        if processes:
            # Forked, as torch's loaders are, so that the open dataset is shared, not pickled.
            context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(
                processes, context, _start_child, (source, os.getpid(), _read_offsets())
            )
            # Fork now, before there is a group whose sockets the children would keep open.
            self._pool.submit(int).result()

    def batches(
        self, batch_ids: list[MicroBatchId], then: Iterable[MicroBatchId] = ()
    ) -> Iterator[tuple[Any, int]]:
        """Yield (batch, number of samples) for each of `batch_ids`, in order.

        `then` is a guess at what the next call will ask for, and is prefetched.
        """
        done = 0
        try:
            for batch in self._prefetched(self._pool, batch_ids, then) if self._pool else ():
                done += 1
                yield batch
        except BrokenProcessPool:
            if self._on_loss is None:
                raise
            self._on_loss()
            self._pool = None
        yield from map(self.source.load, batch_ids[done:])

    def _prefetched(
        self, pool: ProcessPoolExecutor, batch_ids: list[MicroBatchId], then: Iterable[MicroBatchId]
    ) -> Iterator[tuple[Any, int]]:
        expected = batch_ids + list(itertools.islice(then, self._depth))
        for stale in self._pending.keys() - set(expected):
            self._pending.pop(stale).cancel()
        for index, batch_id in enumerate(batch_ids):
            for ahead in expected[index : index + 1 + self._depth]:
                if ahead not in self._pending:
                    self._pending[ahead] = pool.submit(_load, ahead)
            yield pickle.loads(self._pending.pop(batch_id).result())

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)


def _read_offsets() -> dict[int, int]:
    """Where each file that is open for reading stands, by descriptor. Only Linux lists them."""
    offsets = {}
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # such as that of the listing itself
            descriptor = int(name)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_log = descriptor <= 2 or flags & (os.O_WRONLY | os.O_APPEND)
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_log:
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def _reopen(offsets: dict[int, int]) -> None:
    """Give this child its own offset in each file. Forks share one, and would move each other's."""
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):  # it was closed before the fork
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", access)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)


def _start_child(source: IndexedSource, parent: int, offsets: dict[int, int]) -> None:
    global _source
    _source = source
    _reopen(offsets)
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """End this child once its worker is gone: a killed worker cannot end its children."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _load(batch_id: MicroBatchId) -> bytes:
    _source.announce(batch_id.step, batch_id.training)
    # Pickled here: multiprocessing would pass each tensor as a shared-memory descriptor.
    return pickling.dumps(_source.load(batch_id))
