"""Reading and writing one object of a store, so that neither side ever sees a part of it.

pyarrow alone promises neither. It reads by a HEAD and then ranged GETs, which may meet different
versions. And it cannot abort an upload: closing a stream, or just dropping it, puts whatever was
written so far in the object's place.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

from pyarrow import NativeFile, fs

from elastic.rundir.retries import Backoff, retrying

Ranges = Iterable[tuple[int, int]]
"""Each range's first byte, and the one after its last."""

BLOCK = 8 << 20
IN_FLIGHT = 80 << 20
"""The most that an upload queues: a part of 10 MiB for each of pyarrow's eight threads."""
_READERS = 8
_SMALL_GAP = 32 << 10  # reading through it is cheaper than another request

_unfinished: list[NativeFile] = []
"""Streams under way, and those that broke off and must never be closed."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unfinished))  # not even as the interpreter exits


class Replaced(OSError):
    """The object was replaced while it was read, so what was read may be of both versions."""


def is_replaced(error: Exception) -> bool:
    return isinstance(error, Replaced)


class Download:
    """One version of an object. What was read of it is right only once `check` has passed.

    It has no `close`, which would pull the file from under the threads of a failed `fetch`.
    """

    def __init__(self, filesystem: fs.FileSystem, path: str) -> None:
        self._path = path
        self._open = partial(filesystem.open_input_file, path)
        self._file = retrying(self._open)
        self._version = _version(self._file)
        self.size: int = self._file.size()

    def read(self, start: int, stop: int) -> bytes:
        """Several threads may call it at once."""

        def attempt() -> bytes:
            try:
                data = self._file.read_at(stop - start, start)
                if len(data) != stop - start:
                    raise ConnectionError(f"The store's answer for {self._path} was cut short")
            except Exception:
                self._check()  # a range that is refused or short may belong to another version
                raise
            return data

        return retrying(attempt)

    def blocks(self) -> Iterator[bytes]:
        """The whole object. The last block comes only after `check`."""
        for start in range(0, self.size, BLOCK):
            block = self.read(start, min(start + BLOCK, self.size))
            if start + BLOCK >= self.size:
                self.check()
            yield block

    def fetch(self, path: str, ranges: Ranges) -> None:
        """Write those ranges to their places in a local file, several at a time."""

        def fetch_block(start: int, stop: int) -> None:
            with open(path, "r+b") as copy:
                copy.seek(start)
                copy.write(self.read(start, stop))

        pool = ThreadPoolExecutor(_READERS, "elastic-download")
        try:
            requests = _requests(ranges, self.size)
            for future in [pool.submit(copy_context().run, fetch_block, a, b) for a, b in requests]:
                future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def check(self) -> None:
        """Raises `Replaced`, or FileNotFoundError if the object has been deleted."""
        retrying(self._check)

    def _check(self) -> None:
        with self._open() as now:
            if _version(now) != self._version:
                raise Replaced(f"{self._path} was replaced while it was read")


def _requests(ranges: Ranges, size: int) -> Iterator[tuple[int, int]]:
    """The ranges, joined where they are near each other, and cut into blocks."""
    joined: list[list[int]] = []
    for start, stop in sorted((start, min(stop, size)) for start, stop in ranges):
        if start >= stop:
            continue
        if joined and start - joined[-1][1] <= _SMALL_GAP:
            joined[-1][1] = max(joined[-1][1], stop)
        else:
            joined.append([start, stop])
    for start, stop in joined:
        for at in range(start, stop, BLOCK):
            yield at, min(at + BLOCK, stop)


def _version(file: NativeFile) -> tuple[object, ...]:
    metadata = file.metadata()
    return file.size(), *map(metadata.get, ("ETag", "Last-Modified", "VersionId", "generation"))


def upload(filesystem: fs.FileSystem, path: str, blocks: Callable[[], Iterable[bytes]]) -> None:
    """Make `blocks()` the object's content. Each attempt calls it anew."""
    backoff = Backoff()
    if filesystem.type_name in ("s3", "gcs"):
        backoff.run(lambda: _upload_whole(filesystem, path, blocks(), backoff.progressed))
    else:
        backoff.run(lambda: _upload_plainly(filesystem, path, blocks()))


def _upload_whole(
    filesystem: fs.FileSystem, path: str, blocks: Iterable[bytes], progressed: Callable[[], None]
) -> None:
    opening = map(partial(filesystem.open_output_stream, compression=None), [path])
    opened: list[NativeFile] = []
    try:
        opened.extend(opening)  # with an assignment, a signal's exception could drop the stream
    finally:
        _unfinished.extend(opened)
    (sink,) = opened
    try:
        queued = 0
        for block in blocks:
            sink.write(block)
            queued += len(block)
            if queued >= IN_FLIGHT:
                if filesystem.type_name == "s3":  # GCS queues nothing, and its flush hides errors
                    _await_parts(sink)
                queued = 0
                progressed()
        sink.close()
    finally:
        if sink.closed:
            _unfinished.remove(sink)


def _await_parts(sink: NativeFile) -> None:
    try:
        sink.flush()
    except OSError:
        with contextlib.suppress(OSError):
            sink.close()  # once a part has failed, this frees the stream and completes nothing
        raise


def _upload_plainly(filesystem: fs.FileSystem, path: str, blocks: Iterable[bytes]) -> None:
    with filesystem.open_output_stream(path, compression=None) as sink:
        for block in blocks:
            sink.write(block)
