"""Prefetching micro-batches in child processes."""

import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial
from typing import Any

from elastic.data.children import fork
from elastic.data.host import Host
from elastic.data.read_ahead import ReadAhead
from elastic.data.source import MicroBatchId, Source
from elastic.data.stream_sampler import StreamSampler
from elastic.ray_backend import pickling

_AHEAD_PER_PROCESS = 2
_source: Source  # set in each child


class Loader:
    """Loads micro-batches ahead in `processes` children, or on demand if that is 0.

    One more child reads a stream ahead. Either way, a `MicroBatchId` gives the same batch. If a
    child dies, `on_loss` is called, and loading goes on without it: it is too late to fork again.
    """

    def __init__(
        self, source: Source, processes: int, on_loss: Callable[[], None] | None = None
    ) -> None:
        self.source = source
        self._on_loss = on_loss
        self._depth = processes * _AHEAD_PER_PROCESS
        self._pending: dict[MicroBatchId, Future[bytes]] = {}
        self._pool: ProcessPoolExecutor | None = None
        self._pools: list[ProcessPoolExecutor] = []
        if processes:
            self._pool = fork(processes, partial(_start, source))
            self._pools.append(self._pool)
            if isinstance(sampler := source.sampler, StreamSampler):
                sampler.reader = ReadAhead(sampler.reader, source.host, on_loss)
                self._pools.append(sampler.reader.pool)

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

    def out_of_turn(self, batch_id: MicroBatchId) -> tuple[Any, int]:
        """Load one more micro-batch, and keep those that are being prefetched."""
        return next(self.batches([batch_id], then=list(self._pending)))

    def _prefetched(
        self, pool: ProcessPoolExecutor, batch_ids: list[MicroBatchId], then: Iterable[MicroBatchId]
    ) -> Iterator[tuple[Any, int]]:
        expected = batch_ids + list(itertools.islice(then, self._depth))
        for stale in self._pending.keys() - set(expected):
            self._pending.pop(stale).cancel()
        for index, batch_id in enumerate(batch_ids):
            for ahead in expected[index : index + 1 + self._depth]:
                if ahead not in self._pending:
                    epoch = self.source.sampler.epoch(ahead.step)
                    picks = pickling.dumps(self.source.picks(ahead))
                    self._pending[ahead] = pool.submit(_load, ahead, epoch, picks)
            yield pickle.loads(self._pending.pop(batch_id).result())

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(cancel_futures=True)


def _start(source: Source) -> None:
    global _source
    _source = source
    alone = Host()
    source.host.warn = alone.warn
    source.host.tick = alone.tick


def _load(batch_id: MicroBatchId, epoch: int, picks: bytes) -> bytes:
    _source.announce(batch_id.step, batch_id.training, epoch=epoch, dataset=batch_id.dataset)
    # Pickled here: multiprocessing would pass each tensor as a shared-memory descriptor.
    return pickling.dumps(_source.load(batch_id, picks=pickle.loads(picks)))
