"""Which files the `paths` of Shards mean."""

import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyarrow import fs

from elastic.errors import DataError
from elastic.tables.files import File, find_files, open_location, suffix_of
from elastic.util.credentials import without_credentials

PARQUET = "Parquet"
JSON_LINES = "JSON Lines"
TAR = "tar"
_FORMATS = {
    **dict.fromkeys(["parquet", "pq"], PARQUET),
    **dict.fromkeys(["jsonl", "ndjson", "json"], JSON_LINES),
    **dict.fromkeys(["tar", "tgz", "tbz2", "txz"], TAR),
}
_READS = "Shards reads .parquet, .jsonl and .tar files, the last two also compressed"
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}/]*,[^{}/]*))\}")


@dataclass(frozen=True)
class ShardFile:
    location: str = field(repr=False)
    """A path or URI that opens the file's filesystem. It may hold credentials."""
    path: str
    name: str
    """The path as messages show it."""
    format: str
    size: int
    version: tuple[int, ...]
    """The time of the last change, then for a local file its ctime."""


def list_files(locations: Sequence[str]) -> list[ShardFile]:
    """In the order of `locations`, and within each by name."""
    files = [_described(file, each) for each in locations for file in _find(each)]
    for name, count in Counter(file.name for file in files).items():
        if count > 1:
            raise DataError(
                f"The paths of Shards name {name} {count} times. List each file once, and use a "
                "Mixture to give some more weight."
            )
    for file in files:
        if file.format != files[0].format:
            raise DataError(
                f"{files[0].name} is {files[0].format}, but {file.name} is {file.format}. Choose "
                "one format with a glob such as *.parquet, or make a Mixture of several Shards."
            )
    return files


def change_time(filesystem: fs.FileSystem, mtime_ns: int | None) -> int:
    """In seconds on a store, whose listings can be more precise than its other answers."""
    return (mtime_ns or 0) // (1 if isinstance(filesystem, fs.LocalFileSystem) else 10**9)


def _described(file: File, location: str) -> ShardFile:
    kind = _FORMATS.get(suffix_of(file.path))
    if kind is None:
        raise DataError(
            f"{file.name} has no known format by its name. {_READS}. Choose them with a glob, or "
            "use read_table for CSV and Arrow files."
        )
    _, size, mtime_ns, *ctime_ns = file.version
    version = (change_time(file.filesystem, mtime_ns), *ctime_ns)
    return ShardFile(location, file.path, file.name, kind, size, version)


def _find(location: str) -> list[File]:
    if not _BRACES.search(location):
        return find_files(location, _shards_among)
    # One listing, in place of a request for each name.
    listed = find_files(re.sub(r"\*?\0[\0*]*", "*", _BRACES.sub("\0", location)))
    found = {file.path: file for file in listed}
    files = []
    for path in _expanded(open_location(location)[1]):
        matches = [path] if path in found else fnmatch.filter(found, path)
        if not matches:
            raise DataError(f"{without_credentials(location)} names {path}, which does not exist.")
        files += [found[match] for match in matches]
    return files


def _expanded(path: str) -> list[str]:
    """What a shell makes of `{000..099}` and `{a,b}`."""
    if not (braces := _BRACES.search(path)):
        return [path]
    first, last, choices = braces.groups()
    if choices is not None:
        parts = choices.split(",")
    elif int(first) > int(last):
        raise DataError(f"The range {braces[0]} in {path} is empty. Put the lower number first.")
    else:
        parts = [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    tails = _expanded(path[braces.end() :])
    return [path[: braces.start()] + part + tail for part in parts for tail in tails]


def _shards_among(files: list[File], folder: str) -> list[File]:
    shards = [file for file in files if suffix_of(file.path) in _FORMATS]
    if not shards:
        raise DataError(f"The folder {folder} holds no shard by its name. {_READS}.")
    # Beside other shards, a .json file describes them. C4's own are called .json.gz.
    return [file for file in shards if not file.path.lower().endswith(".json")] or shards
