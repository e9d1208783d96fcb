"""Shared by the run's files that are not essential: noticing their loss, and keeping damaged ones.

Trouble with one such file is a warning. Only an OSError of the store itself is raised.
"""

from itertools import count

from pyarrow import fs

from elastic.rundir.retries import retrying
from elastic.rundir.storage import Folder


class Warnings:
    """Collects warnings, and hands out each text once."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._new: list[str] = []

    def add(self, text: str) -> None:
        if text not in self._seen:
            self._seen.add(text)
            self._new.append(text)

    def lost(self, file: Folder, kept_as: str = "") -> None:
        kept = f" What was found in its place is kept as {kept_as}." if kept_as else ""
        self.add(f"{file} was deleted or changed during the run, and is written again.{kept}")

    def take(self) -> list[str]:
        new, self._new = self._new, []
        return new


def size(folder: Folder, name: str) -> int:
    """The file's bytes: 0 if it is missing, and -1 if it is a folder."""
    return _size(retrying(lambda: folder.filesystem.get_file_info((folder / name).path)))


def sizes(folder: Folder) -> dict[str, int]:
    """The `size` of all that the folder holds, sorted by name, from one listing."""
    try:
        selector = fs.FileSelector(folder.path, allow_not_found=True)
        found = retrying(lambda: folder.filesystem.get_file_info(selector))
    except NotADirectoryError:
        return {}
    return dict(sorted((info.base_name, _size(info)) for info in found))


def _size(info: fs.FileInfo) -> int:
    return -1 if info.type == fs.FileType.Directory else info.size or 0


def content(folder: Folder, name: str) -> bytes | None:
    """The file's bytes, or None if it is missing. A folder or a forbidden file reads as empty."""
    try:
        return folder.read(name)
    except FileNotFoundError:
        return None
    except OSError as error:
        if isinstance(error, PermissionError) or size(folder, name) < 0:
            return b""
        raise


def set_aside(folder: Folder, name: str) -> str:
    """Rename a file to a free name that Parquet readers skip, and return that."""
    names = (f"_{name}" if number == 1 else f"_{number}-{name}" for number in count(1))
    free = next(each for each in names if not folder.exists(each))
    folder.filesystem.move((folder / name).path, (folder / free).path)
    return free


class WatchedFile:
    """A small file whose owner holds its content in memory, so that it can be written again."""

    def __init__(self, folder: Folder, name: str, warnings: Warnings) -> None:
        self._folder = folder
        self._name = name
        self._warnings = warnings
        self.size: int | None = None
        """As it was last read or written. None if that is not known."""

    def is_lost(self) -> bool:
        """Whether somebody else has changed it. Their version is then set aside, with a warning."""
        if self.size is None or (found := size(self._folder, self._name)) == self.size:
            return False
        kept_as = set_aside(self._folder, self._name) if found else ""
        self._warnings.lost(self._folder / self._name, kept_as)
        self.size = None
        return True

    def write(self, data: bytes) -> None:
        self.size = None  # a write that raises may have landed
        self._folder.write(self._name, data)
        self.size = len(data)
