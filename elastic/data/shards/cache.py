"""A node's files for one dataset, within a limit. All of the node's processes share them.

A file is written as a draft of its full size, and then renamed. Whoever writes or maps it holds a
shared lock, and only an unlocked file is evicted, so no deleted file takes room. The oldest mtime
goes first. The file `used` has an upper bound of all sizes, so that few writers must list them.
Its mtime says when the dataset was last read.
"""

import contextlib
import mmap
import os
import time
import uuid
from collections.abc import Callable, Iterator
from typing import IO, Any

import xxhash

from elastic.data.shards import mapped
from elastic.data.shards.locks import locked, remove, turn
from elastic.errors import DataError
from elastic.tables.cache import cache_root

TAKE_OVER_S = 60.0
ROOM_TIMEOUT_S = 300.0
KEEP_UNUSED_S = 3600.0
_FINISHED_AGE_S = 600.0
_RENEW_S = 60.0
_POLL_S = 0.002
_CHECKSUM = 8
_PAGE = 4096

Content = tuple[int, Callable[[IO[bytes]], object]]
"""A file's size, and what writes it."""


def footprint(size: Any) -> Any:
    """The disk that content of this size takes, for a number or an array."""
    return -(-(size + _CHECKSUM) // _PAGE) * _PAGE


@contextlib.contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DataError(
            f"Cannot use the cache of Shards in {cache_root('shards')}: {error.strerror or error}. "
            "Set ELASTIC_CACHE_DIR to a local folder with room for cache_gb, or lower that."
        ) from None


class Cache:
    def __init__(self, name: str, limit: int) -> None:
        self.limit = limit
        self._folder = str(cache_root("shards") / "blocks" / name)
        self._verified: dict[str, bytes] = {}
        self._has_swept = False
        self._renew_at = 0.0
        self._stuck: set[str] = set()

    def path(self, name: str) -> str:
        return f"{self._folder}/{name}"

    def open(self, name: str, make: Callable[[], Content], tick: Callable[[], None]) -> mmap.mmap:
        """The file, with a checksum after its content. It is made if no other process does so."""
        path = self.path(name)
        since = time.monotonic()
        if since >= self._renew_at:
            self._renew_at = since + _RENEW_S
            self.mark_needed("used")
        with disk_errors():
            while (data := self._map(path)) is None:
                with self._turn(path) as is_mine:
                    # A holder that is stopped must not stop the others.
                    if is_mine or time.monotonic() - since > TAKE_OVER_S:
                        return self._map(path) or self._write(path, make(), tick)
                tick()
                time.sleep(_POLL_S)
        return data

    def fill(self, name: str, make: Callable[[], Content]) -> None:
        """Make the file, unless it is there or under way."""
        path = self.path(name)
        with disk_errors(), self._turn(path) as is_mine:
            if is_mine and not os.path.exists(path):
                self._write(path, make(), lambda: None)

    def mark_needed(self, name: str) -> bool:
        """Puts the file last in line for eviction, and says whether it is there."""
        return self._set_age(name, 0)

    def mark_finished(self, name: str) -> None:
        mapped.readers.pop(self.path(name), None)
        self._set_age(name, _FINISHED_AGE_S)

    def _set_age(self, name: str, age_s: float) -> bool:
        try:
            os.utime(self.path(name), (time.time() - age_s,) * 2)
        except OSError:
            return False
        return True

    def _turn(self, path: str) -> contextlib.AbstractContextManager[bool]:
        os.makedirs(self._folder, exist_ok=True)
        return turn(f"{path}.lock")

    def _map(self, path: str) -> mmap.mmap | None:
        with locked(path, shared=True) as descriptor:
            if descriptor is None:
                return None
            if os.fstat(descriptor).st_size >= _CHECKSUM:
                data = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)  # it keeps the lock
                checksum = data[-_CHECKSUM:]
                # Files are not synced, so a node's crash can leave one with holes.
                if self._verified.get(path) == checksum or _checksum(data) == checksum:
                    if len(self._verified) > 4096:
                        self._verified.clear()
                    self._verified[path] = checksum
                    return data
            remove(path)
            return None

    def _write(self, path: str, content: Content, tick: Callable[[], None]) -> mmap.mmap:
        size, write = content
        draft = f"{path}.{uuid.uuid4().hex[:8]}.draft"
        with contextlib.ExitStack() as stack:
            stack.callback(remove, draft)
            with self._room(footprint(size), tick):
                descriptor = stack.enter_context(locked(draft, shared=True, create=True))
                assert descriptor is not None, "only the holder of `used` evicts"
                os.ftruncate(descriptor, size + _CHECKSUM)
            with open(descriptor, "wb", buffering=1 << 18, closefd=False) as sink:
                write(sink)
            data = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
            self._verified[path] = _checksum(data)
            os.pwrite(descriptor, self._verified[path], size)
            os.rename(draft, path)
            return data

    @contextlib.contextmanager
    def _room(self, size: int, tick: Callable[[], None]) -> Iterator[None]:
        """Counts `size` more bytes. The caller makes a file of that size before the block ends."""
        if not self._has_swept:
            self._has_swept = True
            _empty_unused(*os.path.split(self._folder))
        since = time.monotonic()
        while (waited_s := time.monotonic() - since) < ROOM_TIMEOUT_S:
            with locked(self.path("used"), create=True) as counter:
                if counter is not None:
                    text = os.pread(counter, 20, 0)
                    used = int(text) if text.isdigit() else self.limit
                    if used + size > self.limit:
                        is_patient = waited_s < 4 * mapped.HOLD_S
                        used = _evict(self._folder, self.limit - size, is_patient, self._stuck)
                    if used + size <= self.limit:
                        os.pwrite(counter, b"%020d" % (used + size), 0)
                        yield
                        return
            tick()
            time.sleep(_POLL_S if counter is None else 5 * _POLL_S)
        raise DataError(
            f"Shards has waited {ROOM_TIMEOUT_S:g} s for {size:,} bytes of room in {self._folder}, "
            "whose files other processes hold. Raise cache_gb, or end a process that is stopped."
        )


def _checksum(data: mmap.mmap) -> bytes:
    return xxhash.xxh3_64_digest(memoryview(data)[:-_CHECKSUM])


def _evict(folder: str, most: int, is_patient: bool, stuck: set[str]) -> int:
    """Removes files until at most `most` bytes are left, if it can. Returns what is left.

    A patient caller stops at a mapped file, which is soon free, and so spares the needed ones.
    `stuck` has those that outlasted its patience, as a stopped process's do.
    """
    files = {}
    # Twice, since a draft that is renamed during a listing can be missed under both names.
    for name in {*os.listdir(folder), *os.listdir(folder)}:
        if name != "used" and not name.endswith(".lock"):
            for each in (name, name.partition(".")[0]):
                with contextlib.suppress(FileNotFoundError):
                    stat = os.stat(f"{folder}/{each}")
                    age = (not each.endswith(".draft"), stat.st_mtime)
                    files[stat.st_ino] = (age, each, footprint(stat.st_size - _CHECKSUM))
                    break
    used = sum(size for _, _, size in files.values())
    # In a large cache, free more than is asked for, so that the next writers need no listing.
    goal = most - (most // 50 if used > most and len(files) > 500 else 0)
    for _, name, size in sorted(files.values()):
        if used <= goal:
            break
        path = f"{folder}/{name}"
        mapped.readers.pop(path, None)
        with locked(path) as descriptor:
            if descriptor is not None:
                remove(path)
                used -= size
                stuck.discard(name)
            elif name not in stuck and not name.endswith(".draft"):
                if is_patient:
                    break
                stuck.add(name)
    return used


def _empty_unused(root: str, own: str) -> None:
    """Evicts the blocks of other datasets, if nobody has read one for a while."""
    for name in set(os.listdir(root)) - {own}:
        with contextlib.suppress(OSError):
            counter = f"{root}/{name}/used"
            if time.time() - os.stat(counter).st_mtime > KEEP_UNUSED_S:
                with locked(counter) as descriptor:
                    if descriptor is not None and not _evict(f"{root}/{name}", 0, False, set()):
                        remove(counter)  # the folder stays: a writer may be about to enter it
