"""Reading one object of a store, so that two versions of it are never joined.

pyarrow asks for an object's size and then for ranges of it. If the object is replaced in between,
it returns a part of the new one, or bytes that are of neither.
"""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial

from pyarrow import NativeFile, fs

from elastic.rundir.retries import is_passing, retrying

Ranges = Iterable[tuple[int, int]]
"""Each range's first byte, and the one after its last."""
_Version = tuple[int, object]
"""An object's size, and something that changes when it is replaced."""

BLOCK = 8 << 20
_READERS = 8
_SMALL_GAP = 32 << 10  # reading through it is cheaper than another request


class Replaced(OSError):
    """The object was replaced while it was read, so what was read may be of both versions."""


def is_replaced(error: Exception) -> bool:
    return isinstance(error, Replaced)


class Download:
    """One version of an object. What was read of it is right only once `check` has passed.

    It has no `close`, which would pull the file from under the threads of a failed `fetch`.
    """

    def __init__(self, filesystem: fs.FileSystem, path: str) -> None:
        self._filesystem = filesystem
        self._path = path
        self._file, self._version = retrying(self._look)
        self.size = self._version[0]

    def read(self, start: int, stop: int) -> bytes:
        """Several threads may call it at once."""

        def attempt() -> bytes:
            try:
                data = self._read_once(start, stop)
                if len(data) != stop - start:
                    raise ConnectionError(f"The store's answer for {self._path} was cut short")
            except Exception:
                self._check()  # a range that is refused or short may belong to another version
                raise
            return data

        return retrying(attempt)

    def blocks(self, first: int = 0) -> Iterator[bytes]:
        """The object from its byte `first` on. The last block comes only after `check`."""
        for start in range(first, self.size, BLOCK):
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
        if self._look()[1] != self._version:
            raise Replaced(f"{self._path} was replaced while it was read")

    def _look(self) -> tuple[NativeFile, _Version]:
        file = self._filesystem.open_input_file(self._path)
        marks = map(file.metadata().get, ("ETag", "Last-Modified", "VersionId"))
        return file, (file.size(), tuple(marks))

    def _read_once(self, start: int, stop: int) -> bytes:
        return self._file.read_at(stop - start, start)


class _GcsDownload(Download):
    """It opens the object for ranges only where it must.

    The first use of such a file makes a request with the GIL held, and reports its failure as a
    closed file. A plain stream does neither, and keeps to one version by itself.
    """

    def blocks(self, first: int = 0) -> Iterator[bytes]:
        if not first:
            opened = partial(self._filesystem.open_input_stream, self._path, compression=None)
            stream = retrying(opened)
            try:
                for block in iter(partial(stream.read, BLOCK), b""):
                    first += len(block)
                    yield block
                return
            except Exception as error:
                if not is_passing(error):
                    raise
            self.check()
        yield from super().blocks(first)

    def _look(self) -> tuple[None, _Version]:
        info = self._filesystem.get_file_info(self._path)
        if not info.is_file:
            raise FileNotFoundError(f"Path does not exist '{self._path}'")
        return None, (info.size, info.mtime_ns)

    def _read_once(self, start: int, stop: int) -> bytes:
        file = self._file
        if file is None:
            file = self._filesystem.open_input_file(self._path)
            if file.closed:
                raise ConnectionError(f"The store does not serve {self._path}")
            self._file = file
        return file.read_at(stop - start, start)


def download(filesystem: fs.FileSystem, path: str) -> Download:
    return (_GcsDownload if filesystem.type_name == "gcs" else Download)(filesystem, path)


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
