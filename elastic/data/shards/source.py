"""Reading the bytes of one shard file, wherever it is."""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from typing import Any

from pyarrow import ArrowException, fs

from elastic.data.shards.files import ShardFile, change_time
from elastic.errors import DataError
from elastic.rundir.download import BLOCK, Download, Replaced, download
from elastic.rundir.retries import retrying
from elastic.tables.files import open_location
from elastic.util.credentials import without_credentials

_filesystems: dict[tuple[int, str], fs.FileSystem] = {}
"""By process. A fork keeps its parent's unused, since closing them would end its connections."""


@functools.lru_cache(4096)
def _opened(filesystem: tuple[int, str], path: str, listed: object) -> Download:
    """An object of a store stays open, which holds no descriptor and saves a request a block."""
    return download(_filesystems[filesystem], path)


class ReadError(DataError):
    """The file cannot be had, whatever it holds."""


class Changed(ReadError):
    def __init__(self, file: ShardFile, how: str) -> None:
        super().__init__(
            f"{file.name} has changed since it was listed: {how}. The files of Shards must stay "
            "as they are during a run. Put it back, or start a new run on the new data."
        )


class Source:
    """An open file. It calls `progress` after each read, and waits out passing errors."""

    def __init__(self, file: ShardFile, progress: Callable[[], None]) -> None:
        self.file = file
        self._progress = progress
        key = (os.getpid(), file.location)
        with self._errors():
            if key not in _filesystems:
                _filesystems[key] = retrying(lambda: open_location(file.location))[0]
            self._filesystem = _filesystems[key]
            if isinstance(self._filesystem, fs.LocalFileSystem):
                self._download = download(self._filesystem, file.path)
            else:
                self._download = _opened(key, file.path, (file.size, file.version))
        if self._download.size != file.size:
            raise Changed(file, f"it had {file.size:,} bytes, and has {self._download.size:,}")

    def read(self, start: int, stop: int) -> bytes:
        parts = []
        for at in range(start, stop, BLOCK):
            with self._errors():
                parts.append(self._download.read(at, min(at + BLOCK, stop)))
            self._progress()
        return b"".join(parts)

    def stream(self, start: int, stop: int) -> io.BufferedReader:
        return io.BufferedReader(_Range(self, start, stop), max(1, min(BLOCK, stop - start)))

    def check(self) -> None:
        """Raises `Changed` unless what was read so far is of the version that was listed."""
        with self._errors():
            info = retrying(lambda: self._filesystem.get_file_info(self.file.path))
        if not info.is_file:
            raise Changed(self.file, "it is gone")
        changed = change_time(self._filesystem, info.mtime_ns)
        if (info.size, changed) != (self.file.size, self.file.version[0]):
            raise Changed(self.file, "it was written again")

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise Changed(self.file, "it is gone") from None
        except Replaced:
            raise Changed(self.file, "it was written again") from None
        except (OSError, ArrowException) as error:
            reason = without_credentials(str(error))
            raise ReadError(f"Cannot read {self.file.name}: {reason}") from None


class _Range(io.RawIOBase):
    def __init__(self, source: Source, start: int, stop: int) -> None:
        self._source = source
        self._at = start
        self._stop = stop

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._source.read(self._at, min(self._at + len(buffer), self._stop))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)
