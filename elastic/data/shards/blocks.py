"""Reading rows through the node's cache, and fetching blocks into it, now or in the background."""

import logging
import os
import threading
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from elastic.data.host import Host
from elastic.data.shards import mapped, parquet, records
from elastic.data.shards.cache import Cache, Content, footprint
from elastic.data.shards.files import PARQUET
from elastic.data.shards.index import digest
from elastic.data.shards.manifest import Manifest
from elastic.data.shards.refetches import Refetches
from elastic.data.shards.source import Changed, Source
from elastic.errors import DataError
from elastic.rundir.retries import limited

logger = logging.getLogger(__name__)

_THREADS = 4
_BACKGROUND_RETRY_S = 5.0


class Blocks:
    def __init__(self, manifest: Manifest, limit: int, host: Host) -> None:
        self.manifest = manifest
        self.host = host
        # With the limit in its name, a small cache does not evict a large one's blocks.
        self.cache = Cache(digest(manifest.indexer.name, manifest.content, limit), limit)
        self.refetches = Refetches(len(manifest.sizes))
        self._bounds = manifest.bounds.data
        self._queue = _Queue(self._fill)
        largest = int(manifest.sizes.argmax())
        self._check_fit(largest, int(manifest.sizes[largest]))

    def rows(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        bounds = self._bounds
        folder = self.cache.path("")
        rows = []
        for index in indices:
            number = bisect_right(bounds, index) - 1
            read = mapped.readers.get(f"{folder}{number}") or self._open(number)
            rows.append(read(index - bounds[number]))
            del read  # it must not hold its block while the next one waits for room
        return rows

    def need(self, now: list[int], later: list[int]) -> None:
        """Keeps these blocks in the cache, and starts to fetch the missing ones."""
        now, later = (
            [number for number in numbers if not self.cache.mark_needed(str(number))]
            for numbers in (now, later)
        )
        if now or later:
            if self._queue.pid != os.getpid():
                self._queue = _Queue(self._fill)
            self._queue.add(now, later)

    def finish(self, numbers: Iterable[int]) -> None:
        """Lets these blocks be evicted first."""
        for number in numbers:
            if self._queue.pid == os.getpid():
                self._queue.discard(number)
            self.cache.mark_finished(str(number))

    def _open(self, number: int) -> mapped.RowReader:
        manifest = self.manifest
        file, block = manifest.block(number)
        try:
            data = self.cache.open(
                str(number), partial(self._content, number, self._tick), self._tick
            )
        except Changed:
            manifest.indexer.forget(file)
            raise
        if warning := self.refetches.take_warning(manifest.files[0].name):
            self.host.warn(warning)
        if manifest.format == PARQUET:
            reader = parquet.row_reader(data)
        else:
            reader = records.row_reader(data, block, manifest.format, manifest.columns)
        mapped.keep(self.cache.path(str(number)), reader)
        return reader

    def _tick(self) -> None:
        self.host.tick()

    def _fill(self, number: int) -> None:
        try:
            with limited(_BACKGROUND_RETRY_S):
                self.cache.fill(str(number), partial(self._content, number, lambda: None))
        except Exception as error:  # whoever reads the block tries again, and raises it
            logger.debug("Prefetching failed: %s", error)

    def _content(self, number: int, tick: Callable[[], None]) -> Content:
        manifest = self.manifest
        file, block = manifest.block(number)
        source = Source(manifest.files[file], tick)
        self.refetches.count(number)
        if manifest.format != PARQUET:
            return block.size, partial(records.write_block, source, block, manifest.columns)
        footer = self._footer(file, source, tick)
        table = parquet.read_block(source, footer, block, list(manifest.columns or ()))
        size = parquet.written_size(table)
        self._check_fit(number, size)
        return size, partial(parquet.write_table, table)

    def _footer(self, file: int, source: Source, tick: Callable[[], None]) -> bytes:
        """It is cached like a block, since all files' footers may not fit in memory."""
        size, content = self.manifest.footers[file]
        read = partial(parquet.read_footer, source, size, content)
        if footprint(size) > self.cache.limit // 16:
            return read()
        name = f"footer-{file}"
        self.cache.mark_needed(name)
        return self.cache.open(name, lambda: (size, lambda sink: sink.write(read())), tick)[:size]

    def _check_fit(self, number: int, size: int) -> None:
        if footprint(size) > self.cache.limit:
            file = self.manifest.files[self.manifest.block(number)[0]]
            smaller = "row groups" if file.format == PARQUET else "or uncompressed files"
            raise DataError(
                f"A block of {file.name} takes {footprint(size) / 1e9:.3g} GB unpacked, and "
                f"cache_gb is {self.cache.limit / 1e9:g}. Raise it, or write smaller {smaller}."
            )


class _Queue:
    """One process's blocks to fetch. Its threads end when it is empty, or the program ends."""

    def __init__(self, fetch: Callable[[int], None]) -> None:
        self.pid = os.getpid()
        self._fetch = fetch
        self._lock = threading.Lock()
        self._now: deque[int] = deque()
        self._later: deque[int] = deque()
        self._threads = 0

    def add(self, now: list[int], later: list[int]) -> None:
        with self._lock:
            self._now += [number for number in now if number not in self._now]
            self._later += [number for number in later if number not in self._later]
            while self._threads < min(_THREADS, len(self._now) + len(self._later)):
                # Not a daemon: one that is inside pyarrow at exit aborts the process.
                threading.Thread(target=self._work, name="elastic-prefetch", daemon=False).start()
                self._threads += 1

    def discard(self, number: int) -> None:
        with self._lock:
            for waiting in (self._now, self._later):
                if number in waiting:
                    waiting.remove(number)

    def _work(self) -> None:
        while True:
            with self._lock:
                waiting = self._now or self._later
                if not waiting or not threading.main_thread().is_alive():
                    self._threads -= 1
                    return
                number = waiting.popleft()
            self._fetch(number)
