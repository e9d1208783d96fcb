"""Prefetching micro-batches in child processes."""

import itertools
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from typing import Any

import torch

from elastic.data.source import IndexedSource, MicroBatchId
from elastic.ray_backend import pickling

_AHEAD_PER_PROCESS = 2
_source: IndexedSource  # set in each child


class Loader:
    """Loads micro-batches ahead in `processes` children, or on demand if that is 0.

    Either way, a `MicroBatchId` gives the same batch.
    """

    def __init__(self, source: IndexedSource, processes: int) -> None:
        self.source = source
        self._depth = processes * _AHEAD_PER_PROCESS
        self._pending: dict[MicroBatchId, Future[bytes]] = {}
        self._pool = None
        if processes:
            # Forked, as torch's loaders are, so that the open dataset is shared, not pickled.
            context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(
                processes, context, _start_child, (source, os.getpid())
            )
            # Fork now, before there is a group whose sockets the children would keep open.
            self._pool.submit(int).result()

    def batches(
        self, batch_ids: list[MicroBatchId], then: Iterable[MicroBatchId] = ()
    ) -> Iterator[tuple[Any, int]]:
        """Yield (batch, number of samples) for each of `batch_ids`, in order.

        `then` is a guess at what the next call will ask for, and is prefetched.
        """
        if self._pool is None:
            yield from map(self.source.load, batch_ids)
            return
        expected = batch_ids + list(itertools.islice(then, self._depth))
        for stale in self._pending.keys() - set(expected):
            self._pending.pop(stale).cancel()
        for index, batch_id in enumerate(batch_ids):
            for ahead in expected[index : index + 1 + self._depth]:
                if ahead not in self._pending:
                    self._pending[ahead] = self._pool.submit(_load, ahead)
            yield pickle.loads(self._pending.pop(batch_id).result())


def _start_child(source: IndexedSource, parent: int) -> None:
    global _source
    _source = source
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
