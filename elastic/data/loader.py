"""Loading micro-batches ahead, in child processes."""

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

from elastic import pickling
from elastic.data.feed import Feed, Place

_AHEAD_PER_PROCESS = 2
_feed: Feed  # set in each child


class Loader:
    """With no processes it loads on demand. Either way, a place gives the same batch."""

    def __init__(self, feed: Feed, processes: int) -> None:
        self.feed = feed
        self._depth = processes * _AHEAD_PER_PROCESS
        self._pending: dict[Place, Future[bytes]] = {}
        self._pool = None
        if processes:
            # Forked, as torch's loaders are, so that the open dataset is shared, not pickled.
            context = multiprocessing.get_context("fork")
            self._pool = ProcessPoolExecutor(processes, context, _adopt, (feed, os.getpid()))
            # Now, while there is no group whose sockets the children would keep open.
            self._pool.submit(int).result()

    def batches(self, places: list[Place], then: Iterable[Place] = ()) -> Iterator[tuple[Any, int]]:
        """Load `places` in order. `then` is a guess at what the next call will ask for."""
        if self._pool is None:
            yield from map(self.feed.load, places)
            return
        expected = places + list(itertools.islice(then, self._depth))
        for stale in self._pending.keys() - set(expected):
            self._pending.pop(stale).cancel()
        for index, place in enumerate(places):
            for ahead in expected[index : index + 1 + self._depth]:
                if ahead not in self._pending:
                    self._pending[ahead] = self._pool.submit(_load, ahead)
            yield pickle.loads(self._pending.pop(place).result())


def _adopt(feed: Feed, parent: int) -> None:
    global _feed
    _feed = feed
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()


def _follow(parent: int) -> None:
    """A killed worker cannot end its children, so they end themselves."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)


def _load(place: Place) -> bytes:
    _feed.announce(place.step, place.training)
    # Pickled here: multiprocessing would pass each tensor as a shared-memory descriptor.
    return pickling.dumps(_feed.load(place))
