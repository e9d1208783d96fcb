"""File operations on a folder, whether it is a local path or a URI that pyarrow opens.

On a URI, every operation waits out the store's passing errors, as `retries` describes.
"""

from __future__ import annotations

import contextlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from pyarrow import fs

from elastic.errors import CheckpointError
from elastic.rundir.download import BLOCK, Ranges, download, is_replaced
from elastic.rundir.retries import is_passing, retrying
from elastic.rundir.scratch import scratch_file
from elastic.rundir.upload import upload
from elastic.util.credentials import without_credentials

T = TypeVar("T")
_LARGEST_S3_COPY = 5 << 30
_GCS_RETRY_S = 10  # its client's default is 15 minutes


def is_uri(location: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", location) is not None


def unsupported_store(folder: Folder) -> str:
    """A warning if a crash can leave a part of a file in the folder's store, or else ""."""
    kind = folder.filesystem.type_name
    if kind in ("local", "s3", "gcs"):
        return ""
    why = (
        "pyarrow empties a blob on Azure before it writes it"
        if kind == "abfs"
        else "Its writes are not known to be atomic"
    )
    return (
        f"{folder} is not on a supported store. {why}, so a crash can leave a file empty or cut "
        "short, and a passing error can fail a save. Set run.storage_path to a path that all "
        "nodes share, or to an s3:// or gs:// URI."
    )


@dataclass(frozen=True)
class Folder:
    filesystem: fs.FileSystem
    path: str
    """The folder's path within `filesystem`."""
    location: str
    """For people and for `Folder.at`: an absolute path, or a URI without its credentials."""

    @staticmethod
    def at(location: str | os.PathLike[str]) -> Folder:
        location = os.fspath(location)
        if not is_uri(location):
            path = os.path.abspath(os.path.expanduser(location))
            return Folder(fs.LocalFileSystem(), path, path)
        shown = without_credentials(location)
        if location.startswith(("gs://", "gcs://")) and "retry_limit_seconds=" not in location:
            location += f"{'&' if '?' in location else '?'}retry_limit_seconds={_GCS_RETRY_S}"
        try:
            filesystem, path = retrying(partial(fs.FileSystem.from_uri, location))
        except (OSError, ValueError, ImportError, NotImplementedError) as error:
            reason = without_credentials(str(error))
            raise CheckpointError(f"Cannot open {shown}: {reason}") from None
        if isinstance(filesystem, fs.LocalFileSystem):
            return Folder.at(path)
        return Folder(filesystem, path.rstrip("/"), shown)

    def __str__(self) -> str:
        return self.location

    def __truediv__(self, name: str) -> Folder:
        base, mark, query = (self.location, "", "") if self.local else self.location.partition("?")
        return Folder(self.filesystem, self._of(name), f"{base.rstrip('/')}/{name}{mark}{query}")

    @property
    def local(self) -> bool:
        return isinstance(self.filesystem, fs.LocalFileSystem)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def parent(self) -> Folder:
        base, mark, query = (self.location, "", "") if self.local else self.location.partition("?")
        location = base.rstrip("/").rpartition("/")[0] + mark + query
        return Folder(self.filesystem, self.path.rpartition("/")[0], location)

    def exists(self, name: str) -> bool:
        return self._ask(self.filesystem.get_file_info, self._of(name)).type != fs.FileType.NotFound

    def names(self) -> list[str]:
        """What the folder holds, sorted; nothing if it does not exist."""
        selector = fs.FileSelector(self.path, allow_not_found=True)
        return sorted(info.base_name for info in self._ask(self.filesystem.get_file_info, selector))

    def blocks(self, name: str) -> Iterator[bytes]:
        """The file's content. If a store's file is replaced meanwhile, it ends with an OSError."""
        if self.local:
            yield from _local_blocks(self._of(name))
        else:
            yield from download(self.filesystem, self._of(name)).blocks()

    def read(self, name: str) -> bytes:
        """The whole old file or the whole new one, even while it is being replaced."""
        return retrying(lambda: b"".join(self.blocks(name)), is_replaced)

    def write(self, name: str, data: bytes) -> None:
        if self.local:
            with self.writing(name) as path, open(path, "wb") as file:
                file.write(data)
        else:
            starts = range(0, len(data), BLOCK)
            upload(self.filesystem, self._of(name), lambda: (data[i : i + BLOCK] for i in starts))

    def copy(self, name: str, source: Folder) -> None:
        """Copy a file that never changes, the cheapest way, from a folder of the same store."""
        original = source._of(name)
        if self.local:
            with self.writing(name) as draft:
                try:
                    os.link(original, draft)
                except OSError:
                    self.filesystem.copy_file(original, draft)
            return
        size = self._ask(self.filesystem.get_file_info, original).size or 0
        if size <= _LARGEST_S3_COPY or self.filesystem.type_name != "s3":
            try:
                return retrying(partial(self.filesystem.copy_file, original, self._of(name)))
            except OSError as error:
                if is_passing(error):  # else the store may have a lower limit, or no such request
                    raise
        # pyarrow cannot have the store copy in parts, so they pass through this process.
        upload(self.filesystem, self._of(name), partial(source.blocks, name))

    def copying(self, name: str, source: Folder) -> Iterator[bytes]:
        """Copy that file of `source`, yielding its blocks. It is in place once all are taken."""
        with self.writing(name) as path, open(path, "wb") as file:
            for block in source.blocks(name):
                file.write(block)
                yield block

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[str]:
        """Yield a local path to fill, which becomes the file `name` when the block ends.

        Readers see the old file or the whole new one, never a part.
        """
        if not self.local:
            with scratch_file() as draft:
                yield draft
                upload(self.filesystem, self._of(name), partial(_local_blocks, draft))
            return
        os.makedirs(self.path, exist_ok=True)
        draft = os.path.join(self.path, f".{name}.{uuid.uuid4().hex[:8]}")
        try:
            yield draft
            _sync(draft)
            os.replace(draft, self._of(name))
            _sync(self.path)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[str]:
        """Yield a local path with the file's content: a temporary copy, for a URI."""
        if self.local:
            yield self._of(name)
            return

        def fetch(path: str) -> None:
            with open(path, "wb") as copy:
                copy.writelines(self.blocks(name))

        with scratch_file() as path:
            retrying(partial(fetch, path), is_replaced)
            yield path

    @contextlib.contextmanager
    def reading_ranges(self, name: str) -> Iterator[tuple[str, Callable[[Ranges], None]]]:
        """Yield a local path, and a function that makes ranges of it hold the file's content.

        For a URI the path is a sparse temporary file, and only those ranges are downloaded.
        """
        if self.local:
            yield self._of(name), lambda ranges: None
            return
        source = download(self.filesystem, self._of(name))
        with scratch_file() as path:
            with open(path, "wb") as copy:
                copy.truncate(source.size)
            yield path, partial(source.fetch, path)
            source.check()

    def delete(self, name: str) -> None:
        """Remove a file or a whole subfolder, if it is there."""
        self._ask(self._delete, self._of(name))

    def _delete(self, path: str) -> None:
        kind = self.filesystem.get_file_info(path).type
        try:
            if kind == fs.FileType.Directory:
                self.filesystem.delete_dir(path)
            elif kind == fs.FileType.File:
                self.filesystem.delete_file(path)
        except FileNotFoundError:  # as on GCS, for a folder that has no marker object
            if self.filesystem.get_file_info(path).type != fs.FileType.NotFound:
                raise

    def _ask(self, operation: Callable[[Any], T], argument: Any) -> T:
        return operation(argument) if self.local else retrying(partial(operation, argument))

    def _of(self, name: str) -> str:
        return f"{self.path}/{name}"


def _local_blocks(path: str) -> Iterator[bytes]:
    with fs.LocalFileSystem().open_input_stream(path, compression=None) as stream:
        yield from iter(partial(stream.read, BLOCK), b"")


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
