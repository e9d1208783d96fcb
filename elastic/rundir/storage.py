"""File operations on a folder, whether it is a local path or a URI that pyarrow opens."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass

from pyarrow import fs

from elastic.errors import CheckpointError
from elastic.util.credentials import without_credentials

_BLOCK = 8 << 20


def is_uri(location: str) -> bool:
    return re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*://", location) is not None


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
        try:
            filesystem, path = fs.FileSystem.from_uri(location)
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
        return self.filesystem.get_file_info(self._of(name)).type != fs.FileType.NotFound

    def names(self) -> list[str]:
        """What the folder holds, sorted; nothing if it does not exist."""
        found = self.filesystem.get_file_info(fs.FileSelector(self.path, allow_not_found=True))
        return sorted(info.base_name for info in found)

    def blocks(self, name: str) -> Iterator[bytes]:
        with self.filesystem.open_input_stream(self._of(name), compression=None) as stream:
            while block := stream.read(_BLOCK):
                yield block

    def read(self, name: str) -> bytes:
        return b"".join(self.blocks(name))

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as path, open(path, "wb") as file:
            file.write(data)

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
        if self.local:
            os.makedirs(self.path, exist_ok=True)
        home = self.path if self.local else tempfile.gettempdir()
        draft = os.path.join(home, f".{name}.{uuid.uuid4().hex[:8]}")
        try:
            yield draft
            if self.local:
                _sync(draft)
                os.replace(draft, self._of(name))
                _sync(self.path)
            else:
                self._upload(draft, name)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(draft)

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[str]:
        """Yield a local path with the file's content: a temporary copy, for a URI."""
        if self.local:
            yield self._of(name)
            return
        with tempfile.NamedTemporaryFile() as copy:
            copy.writelines(self.blocks(name))
            copy.flush()
            yield copy.name

    def delete(self, name: str) -> None:
        """Remove a file or a whole subfolder, if it is there."""
        kind = self.filesystem.get_file_info(self._of(name)).type
        if kind == fs.FileType.Directory:
            self.filesystem.delete_dir(self._of(name))
        elif kind == fs.FileType.File:
            self.filesystem.delete_file(self._of(name))

    def _upload(self, draft: str, name: str) -> None:
        with (
            open(draft, "rb") as source,
            self.filesystem.open_output_stream(self._of(name), compression=None) as sink,
        ):
            shutil.copyfileobj(source, sink, _BLOCK)

    def _of(self, name: str) -> str:
        return f"{self.path}/{name}"


def _sync(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
