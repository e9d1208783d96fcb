"""Which files a path, folder, glob or URI means, and an unpacked local copy of each."""

import bz2
import contextlib
import gzip
import io
import lzma
import os
import re
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
from fsspec.utils import glob_translate
from pyarrow import fs

from elastic.errors import DataError
from elastic.rundir.retries import retrying
from elastic.rundir.storage import is_uri
from elastic.util.credentials import without_credentials

_FORMATS = {
    **dict.fromkeys(["csv", "tsv", "tab"], "csv"),
    **dict.fromkeys(["jsonl", "ndjson", "json"], "jsonl"),
    **dict.fromkeys(["parquet", "pq"], "parquet"),
    **dict.fromkeys(["arrow", "feather", "ipc", "arrows"], "arrow"),
}
_PACKED = re.compile(r"\.(gz|gzip|bz2|xz|zst|zstd|lz4|zip)$", re.IGNORECASE)
_UNPACKERS: dict[bytes, Any] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": lambda source: _Streams(source, bz2.BZ2Decompressor),
    rb"\xfd7zXZ\x00": lambda source: _Streams(source, lzma.LZMADecompressor),
    # pzstd starts with a frame that is to be skipped.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda path: pa.input_stream(
        path, compression="zstd"
    ),
    rb"\x04\x22\x4d\x18": lambda path: pa.input_stream(path, compression="lz4"),
}
READ_ERRORS = (OSError, EOFError, RuntimeError, lzma.LZMAError, zlib.error, zipfile.BadZipFile)
# Names that are not data, such as _SUCCESS and editors' lock files, and how a glob asks for them.
_HIDDEN = {"/.": r"/\.", "/_": "/_", "/~$": r"/~[$*?\[]"}
_BLOCK = 1 << 20
_PACKED_BLOCK = 1 << 16


@dataclass(frozen=True)
class File:
    filesystem: fs.FileSystem
    path: str
    name: str
    """The path as messages show it, without credentials."""
    version: tuple[Any, ...]
    """A cache key that changes when the content does."""
    partitions: dict[str, str]
    """Columns from the folders called `key=value` below the one that was asked for."""

    @property
    def format(self) -> str | None:
        return format_of(self.path)


class Listing(NamedTuple):
    """What the search for a folder or a glob has seen."""

    filesystem: fs.FileSystem
    base: str
    pattern: str
    is_recursive: bool
    entries: list[fs.FileInfo]
    """All files and folders, also the hidden ones."""
    found: list[fs.FileInfo]


def format_of(path: str) -> str | None:
    return _FORMATS.get(suffix_of(path))


def tables_among(paths: Iterable[str]) -> set[str]:
    tables = set(filter(format_of, paths))
    # Beside other tables, a .json file describes them.
    return {path for path in tables if suffix_of(path) != "json"} or tables


def suffix_of(path: str) -> str:
    return os.path.splitext(unpacked_name(path))[1][1:].lower()


def unpacked_name(path: str) -> str:
    return _PACKED.sub("", path)


def find_files(
    location: str,
    in_folder: Callable[[list[File], str], list[File]] | None = None,
    check: Callable[[Listing], None] = lambda _: None,
) -> list[File]:
    """`in_folder(files, folder)` chooses among a folder's files. By default, its tables."""
    shown = without_credentials(location)
    try:
        filesystem, path = retrying(lambda: open_location(location))
        base, found = retrying(lambda: _expand(filesystem, path, check))
        is_folder = retrying(lambda: filesystem.get_file_info(path)).type == fs.FileType.Directory
    except (OSError, ValueError, ImportError, NotImplementedError) as error:
        raise DataError(f"Cannot open {shown}: {without_credentials(str(error))}") from None
    local = isinstance(filesystem, fs.LocalFileSystem)
    files = []
    for info in sorted(found, key=lambda info: info.path):
        name = info.path
        version = (info.path, info.size, info.mtime_ns)
        if local:
            # A copy over the file can keep its size and mtime, but not its ctime.
            version += (os.stat(info.path).st_ctime_ns,)  # type: ignore[assignment]
        else:
            name = f"{shown.partition('://')[0]}://{info.path}"
        folders = info.path[len(base) :].split("/")[:-1]
        partitions = dict(part.split("=", 1) for part in folders if re.match(r"\w+=", part))
        files.append(File(filesystem, info.path, name, version, partitions))
    if is_folder:
        files = (in_folder or _of_one_format)(files, shown)
    if not files:
        where = f" (looked for {path})" if local and path != location else ""
        raise DataError(f"No file matches {shown}{where}. Every node must be able to read it.")
    return files


def open_location(location: str) -> tuple[fs.FileSystem, str]:
    if not is_uri(location):
        return fs.LocalFileSystem(), os.path.abspath(os.path.expanduser(location))
    if location.lower().startswith(("http://", "https://")):
        raise ValueError("web addresses are not read. Download the file first.")
    # Brackets are not allowed in a URI, but are in a glob.
    scheme, _, rest = location.partition("://")
    host, slash, path = rest.partition("/")
    path = re.sub(r"[\[\]{} ]", lambda sign: f"%{ord(sign[0]):02X}", path)
    filesystem, path = fs.FileSystem.from_uri(f"{scheme}://{host}{slash}{path}")
    return filesystem, path.rstrip("/") or "/"


def _expand(
    filesystem: fs.FileSystem, path: str, check: Callable[[Listing], None]
) -> tuple[str, list[fs.FileInfo]]:
    """The folder that the search for `path` starts in, and the files that it finds."""
    info = filesystem.get_file_info(path)
    if info.type == fs.FileType.File:
        return path, [info]
    if info.type == fs.FileType.Directory:
        base = path
        pattern = "**"
    elif wildcard := re.search(r"[*?\[]", path):
        base = path[: wildcard.start()].rpartition("/")[0]
        pattern = path[len(base) + 1 :]
    else:
        return path, []
    # pyarrow lists: fsspec's walk skips unreadable folders, and asks a bucket once for each folder.
    selector = fs.FileSelector(base or "/", True, recursive="/" in pattern or pattern == "**")
    entries = filesystem.get_file_info(selector)
    files = {info.path: info for info in entries if info.is_file}
    found = [files[each] for each in matching(files, base, pattern)]
    check(Listing(filesystem, base, pattern, selector.recursive, entries, found))
    return base, found


def matching(paths: Iterable[str], base: str, pattern: str) -> list[str]:
    """The paths whose part below `base` fits. The pattern must spell a hidden name's first sign."""
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in pattern.split("/")]
    pattern = "/" + "/".join(parts)
    # fsspec would let a set such as [!a] match a slash.
    glob = re.compile(re.sub(r"\[\^(?!/])", "(?!/)[^", glob_translate(pattern)))
    asked = {mark: len(re.findall(asking, pattern)) for mark, asking in _HIDDEN.items()}
    tail = "/" if parts[-1] == "**" else ""  # a last ** may stand for nothing

    def fits(path: str) -> bool:
        return bool(glob.match(path + tail)) and all(path.count(m) <= asked[m] for m in asked)

    return [path for path in paths if fits(path[len(base) :])]


def _of_one_format(files: list[File], folder: str) -> list[File]:
    paths = tables_among(file.path for file in files)
    tables = [file for file in files if file.path in paths]
    formats = sorted({str(file.format) for file in tables})
    if len(formats) != 1:
        holds = f"both {' and '.join(formats)} files" if formats else "no table by its name"
        raise DataError(f"The folder {folder} holds {holds}. Choose files with a glob: *.csv.")
    return tables


@contextlib.contextmanager
def local_copy(file: File, scratch: str) -> Iterator[str]:
    """The path of the file's plain content: its own, if it is local and not compressed."""
    fetched = os.path.join(scratch, "fetched")
    unpacked = os.path.join(scratch, "unpacked")
    path = file.path
    try:
        try:
            if not isinstance(file.filesystem, fs.LocalFileSystem):
                path = _copy(file.filesystem.open_input_stream(path, compression=None), fetched)
            with open(path, "rb") as opened:
                head = opened.read(16)
            if head.startswith(b"PK\x03\x04"):
                with zipfile.ZipFile(path) as archive:
                    path = _copy(archive.open(_only_member(archive, file)), unpacked)
            if unpack := unpacker(head):
                path = _copy(unpack(path), unpacked)
            with open(path, "rb") as opened:
                if opened.read(265)[257:] in (b"ustar\x0000", b"ustar  \x00"):
                    raise DataError(
                        f"{file.name} is a tar archive. Unpack it, and read the file or folder."
                    )
        except READ_ERRORS as e:
            refuse_long_window(file.name, e)
            raise DataError(f"Cannot read {file.name}: {without_credentials(str(e))}") from None
        yield path
    finally:
        for copy in (fetched, unpacked):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(copy)


def unpacker(head: bytes) -> Any:
    """What opens a compressed path or stream that starts with these bytes, or None."""
    return next((unpack for magic, unpack in _UNPACKERS.items() if re.match(magic, head)), None)


def refuse_long_window(name: str, error: Exception) -> None:
    """pyarrow cannot raise zstd's limit, and such a file is not damaged."""
    if "Frame requires too much memory" in str(error):
        raise DataError(
            f"{name} was compressed with a zstd window above 128 MB, which is not read. Unpack it "
            "with zstd -d --long=31, and compress it without --long."
        ) from None


class _Streams(io.RawIOBase):
    """Streams end to end. `bz2.open` and `lzma.open` take a later, damaged one for the end."""

    def __init__(self, source: Any, start: Callable[[], Any]) -> None:
        self._file = open(source, "rb") if isinstance(source, str) else source  # noqa: SIM115
        self._start = start
        self._stream = start()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            packed = b""
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(b"\0")):  # padding
                    if not (packed := self._file.read(_PACKED_BLOCK)):
                        return 0
                self._stream = self._start()
            elif self._stream.needs_input and not (packed := self._file.read(_PACKED_BLOCK)):
                raise EOFError("it ends inside a compressed stream")
            if data := self._stream.decompress(packed, len(buffer)):
                buffer[: len(data)] = data
                return len(data)

    def close(self) -> None:
        self._file.close()
        super().close()


def _copy(source: Any, path: str) -> str:
    with source, open(path, "wb") as sink:
        shutil.copyfileobj(source, sink, _BLOCK)
    return path


def _only_member(archive: zipfile.ZipFile, file: File) -> str:
    names = [name for name in archive.namelist() if not re.search(r"/$|^__MACOSX|(^|/)\.", name)]
    if "[Content_Types].xml" in names or "mimetype" in names:
        raise DataError(f"{file.name} is a spreadsheet. Save its sheet as CSV.")
    if len(names) != 1:
        raise DataError(f"{file.name} holds {len(names)} files. Unpack it, and read the folder.")
    return names[0]
