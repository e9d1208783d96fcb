"""Which files the `paths` of Shards mean."""

import contextlib
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from pyarrow import fs

from elastic.data.shards import hazards
from elastic.errors import DataError
from elastic.rundir.storage import is_uri
from elastic.tables.files import (
    File,
    Listing,
    find_files,
    matching,
    open_location,
    suffix_of,
    unpacked_name,
)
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
_FEW = 8
"""So many names in braces are looked up one by one, which lists no folder beside them."""
_DESCRIPTION = re.compile(
    r"(?<![a-z])(infos?|meta(data)?|manifest|index|stats|state|schema|config|summary)\.json$"
)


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
    files = [_described(file, each) for each in map(_quoted, locations) for file in _find(each)]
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
        # No writer leaves one, and a download that failed does.
        if not file.size and (file.format != JSON_LINES or unpacked_name(file.path) != file.path):
            raise DataError(
                f"{file.name} has 0 bytes, so it was not written or copied to its end. Replace or "
                "remove it."
            )
    hazards.refuse_copies([file.name for file in files])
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


def _quoted(location: str) -> str:
    """In a URI's path, `#` is a letter, and `?` a wildcard unless options follow it."""
    if not is_uri(location):
        return location
    parts = re.match(r"(.*?://[^/?]*)(.*?)(\?\w+=.*)?$", location, re.DOTALL)
    assert parts is not None
    return parts[1] + parts[2].replace("?", "%3F").replace("#", "%23") + (parts[3] or "")


def _find(location: str) -> list[File]:
    if not _BRACES.search(location):
        return find_files(location, _shards_among, _check)
    locations = _expanded(location, without_credentials(location))
    listed = _listed_at_once(location) if len(locations) > _FEW else []
    if len(listed) != len(locations):
        listed = [[] for _ in locations]
    return [
        file
        for each, files in zip(locations, listed, strict=True)
        for file in files or find_files(each, _shards_among, _check)
    ]


def _listed_at_once(location: str) -> list[list[File]]:
    """Each name's files, from one listing. It leaves out folders, hidden names and all errors."""
    with contextlib.suppress(DataError):
        glob = re.sub(r"\*?\0[\0*]*", "*", _BRACES.sub("\0", location))
        found = {file.path: file for file in find_files(glob, _shards_among, _check)}
        path = open_location(location)[1]
        base = re.split(r"[*?\[{]", path)[0].rpartition("/")[0]

        def matches(name: str) -> list[str]:
            return [name] if name in found else matching(found, base, name[len(base) + 1 :])

        return [[found[each] for each in matches(name)] for name in _expanded(path, path)]
    return []


def _check(listing: Listing) -> None:
    hazards.refuse_tables(listing)
    hazards.refuse_broken_links(listing, list(_FORMATS))


def _expanded(path: str, shown: str) -> list[str]:
    """What a shell makes of `{000..099}` and `{a,b}`."""
    if not (braces := _BRACES.search(path)):
        return [path]
    first, last, choices = braces.groups()
    if choices is not None:
        parts = choices.split(",")
    elif int(first) > int(last):
        raise DataError(f"The range {braces[0]} in {shown} is empty. Put the lower number first.")
    else:
        parts = [str(number).zfill(len(first)) for number in range(int(first), int(last) + 1)]
    tails = _expanded(path[braces.end() :], shown)
    return [path[: braces.start()] + part + tail for part in parts for tail in tails]


def _shards_among(files: list[File], folder: str) -> list[File]:
    shards = [file for file in files if suffix_of(file.path) in _FORMATS]
    if not shards:
        raise DataError(f"The folder {folder} holds no shard by its name. {_READS}.")
    # Beside other shards, a .json file describes them. C4's own are called .json.gz.
    plain = [file for file in shards if file.path.lower().endswith(".json")]
    others = [file for file in shards if not file.path.lower().endswith(".json")]
    described = [file for file in plain if _DESCRIPTION.search(file.path.lower())]
    unknown = [file for file in plain if not _DESCRIPTION.search(file.path.lower())]
    if unknown and others and _FORMATS[suffix_of(others[0].path)] == JSON_LINES:
        raise _unclear(unknown[0], others[0], "*.json* or *.jsonl")
    if unknown and described and not others:
        raise _unclear(described[0], unknown[0], "part-*.json or *.json")
    return others or plain


def _unclear(file: File, shard: File, globs: str) -> DataError:
    return DataError(
        f"{file.name} may hold samples like {shard.name}, or describe them. "
        f"Choose the files with a glob, such as {globs}."
    )
