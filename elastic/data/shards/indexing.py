"""Getting each file's index: from the node, from the store that nodes share, or by reading it.

Workers start together, so they split the reading. A lock on the node, and a claim in the store,
say that a file is taken. Both are only hints: two who index one file write the same bytes.
"""

import contextlib
import copy
import os
import random
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait

from pyarrow import ArrowException

from elastic.data.host import Host
from elastic.data.shards import parquet, records
from elastic.data.shards.cache import disk_errors
from elastic.data.shards.files import PARQUET, ShardFile
from elastic.data.shards.index import VERSION, Columns, FileIndex, decode, digest, encode
from elastic.data.shards.locks import remove, turn
from elastic.data.shards.source import Source
from elastic.rundir.retries import limited
from elastic.rundir.storage import Folder
from elastic.tables.cache import cache_root
from elastic.util.credentials import without_credentials

ABANDONED_S = 20.0
"""A file is taken over from an indexer that has shown no progress for so long."""
_PROBED_FILES = 16
_RENEW_S = 4.0
_STORE_RETRY_S = 10.0
_STORE_ERRORS = (OSError, ArrowException)


class _Cancelled(Exception):
    pass


class Indexer:
    def __init__(self, files: Sequence[ShardFile], columns: Columns, host: Host) -> None:
        self._files = files
        self._columns = columns
        self._host = host
        self._block_size = _block_size(sum(file.size for file in files))
        self._is_parquet = files[0].format == PARQUET
        self._probed = range(0, len(files) * self._is_parquet, -(-len(files) // _PROBED_FILES))
        rules = (VERSION, columns, self._block_size)
        self._names = [
            digest(rules, file.name, file.size, file.version, number in self._probed)
            for number, file in enumerate(files)
        ]
        self.name = digest(self._names)
        """Of all the indexes in one file, with which a joiner needs one request."""
        self._folder = str(cache_root("shards") / "indexes")
        self._store = host.index_store
        self._store_problem = ""
        self._signs: dict[str, tuple[object, float]] = {}
        """Each taken file's last sign of progress, and when it was first seen."""
        self._cancelled = threading.Event()

    def indexes(self) -> list[FileIndex]:
        with disk_errors():
            os.makedirs(self._folder, exist_ok=True)
            indexes = self._load(self.name, self._store)
            if indexes is None:
                indexes = self._gather()
                self._keep(self.name, encode(indexes))
        data = encode(indexes)
        # The node may have it from another run, or the store's copy may be damaged.
        if self._store is not None and _read(self._store, self.name) != data:
            self._share(lambda store: store.write(self.name, data))
        if self._store_problem:
            self._host.warn(
                f"Shards cannot keep its index in {self._store}, so each new node builds it again: "
                f"{self._store_problem.rstrip('.')}"
            )
        return indexes

    def forget(self, number: int) -> None:
        """Drops a file's index that has proved wrong, as after two writes within one second."""
        for name in (self.name, self._names[number]):
            with contextlib.suppress(*_STORE_ERRORS), limited(_STORE_RETRY_S):
                remove(f"{self._folder}/{name}")
                if self._store is not None:
                    copy.deepcopy(self._store).delete(name)  # a fork needs its own connections

    def _gather(self) -> list[FileIndex]:
        found: dict[int, FileIndex] = {}
        left = list(range(len(self._files)))
        random.SystemRandom().shuffle(left)  # so that nodes seldom claim one file at once
        pause_s = 0.01
        pool = ThreadPoolExecutor(16 if self._is_parquet else 4, "elastic-index")
        try:
            while True:
                futures = {pool.submit(self._attempt, number): number for number in left}
                running = set(futures)
                while running:
                    done, running = wait(running, 0.5, FIRST_EXCEPTION)
                    found |= {futures[f]: index for f in done if (index := f.result()) is not None}
                    self._host.tick()
                if not (left := [number for number in left if number not in found]):
                    return [found[number] for number in range(len(self._files))]
                time.sleep(pause_s := min(1.5 * pause_s, 1.0))
        finally:
            self._cancelled.set()
            pool.shutdown(cancel_futures=True)

    def _attempt(self, number: int) -> FileIndex | None:
        """None while another process is at it."""
        name = self._names[number]
        lock = f"{self._folder}/{name}.lock"
        claim = f"{name}.claim"
        # A footer is as quick to read as a stored index.
        store = None if self._is_parquet else self._store
        with turn(lock) as is_mine:
            if not is_mine and self._is_taken(lock, _mtime(lock)):
                return None
            renewed = time.monotonic()

            def progress() -> None:
                nonlocal renewed
                if self._cancelled.is_set():
                    raise _Cancelled
                if time.monotonic() - renewed > _RENEW_S:
                    renewed = time.monotonic()
                    with contextlib.suppress(OSError):
                        os.utime(lock)
                    if store is not None:
                        self._share(lambda store: store.write(claim, uuid.uuid4().bytes))

            # The claim is read first: it is deleted only after the index is stored.
            sign = _read(store, claim) if not os.path.exists(f"{self._folder}/{name}") else None
            if indexes := self._load(name, store):
                return indexes[0]
            if sign is not None and self._is_taken(claim, sign):
                return None
            try:
                if store is not None:
                    self._share(lambda store: store.write(claim, uuid.uuid4().bytes))
                index = self._build(number, progress)
                self._keep(name, encode([index]))
                if store is not None:
                    self._share(lambda store: store.write(name, encode([index])))
                return index
            finally:
                if store is not None:
                    self._share(lambda store: store.delete(claim))

    def _build(self, number: int, progress: Callable[[], None]) -> FileIndex:
        arguments = (Source(self._files[number], progress), self._columns, self._block_size)
        if self._is_parquet:
            return parquet.build_index(*arguments, probes=number in self._probed)
        return records.build_index(*arguments)

    def _is_taken(self, key: str, sign: object) -> bool:
        """Whether the sign has changed of late. Nodes' clocks are never compared."""
        if key not in self._signs or self._signs[key][0] != sign:
            self._signs[key] = (sign, time.monotonic())
        return time.monotonic() - self._signs[key][1] < ABANDONED_S

    def _load(self, name: str, store: Folder | None) -> list[FileIndex] | None:
        with contextlib.suppress(FileNotFoundError), open(f"{self._folder}/{name}", "rb") as file:
            if indexes := decode(file.read()):
                return indexes
        data = _read(store, name) or b""
        if indexes := decode(data):
            self._keep(name, data)
        return indexes

    def _keep(self, name: str, data: bytes) -> None:
        draft = f"{self._folder}/{name}.{uuid.uuid4().hex[:8]}.draft"
        with open(draft, "wb") as file:
            file.write(data)
        os.rename(draft, f"{self._folder}/{name}")

    def _share(self, write: Callable[[Folder], object]) -> None:
        if self._store is not None and not self._store_problem:
            try:
                with limited(_STORE_RETRY_S):
                    write(self._store)
            except _STORE_ERRORS as error:
                self._store_problem = without_credentials(str(error))


def _block_size(total: int) -> int:
    """The power of two that makes about a thousand blocks, between 32 KB and 8 MB."""
    return 1 << min(23, max(15, (total // 1024).bit_length()))


def _read(store: Folder | None, name: str) -> bytes | None:
    with contextlib.suppress(*_STORE_ERRORS), limited(_STORE_RETRY_S):
        return None if store is None else store.read(name)
    return None


def _mtime(path: str) -> float | None:
    with contextlib.suppress(FileNotFoundError):
        return os.stat(path).st_mtime
    return None
