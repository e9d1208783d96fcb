"""The samples of a WebDataset tar file: adjacent members whose names differ only after a dot.

Headers are read here, since `tarfile` takes longer for one than all else that a sample needs, and
takes a file that is cut between two members for a whole one.
"""

import marshal
import re
from collections.abc import Iterator
from typing import IO, Any

from elastic.data.shards.index import Columns
from elastic.errors import DataError

_UNIT = 512
_END = bytes(_UNIT)
_RECORD = 20 * _UNIT
_FILE = b"0\x007"
_UNREADABLE = {ord("1"): "a hard link", ord("2"): "a symbolic link", ord("S"): "a sparse file"}
_METADATA = re.compile(r"(\./)?__[^/]*__($|/)")
_MARSHAL = 2  # later versions give bytes that depend on reference counts


def split(
    stream: IO[bytes], name: str, columns: Columns, check: bool
) -> Iterator[tuple[int, bytes]]:
    """Each sample, with the offset of its end. `check` is for a whole file."""
    seen: dict[str, str] = {}
    for end, sample in _samples(stream, name, check):
        key = sample["__key__"]
        # Two samples may share a key, but then they share their kinds of members too.
        if check and seen.setdefault(key, list(sample)[1]) not in sample:
            raise DataError(
                f"{name}: the members of the sample {key!r} are not next to each other. Write the "
                "file with tar --sort=name."
            )
        if columns is not None:
            if missing := [column for column in columns if column not in sample]:
                raise DataError(
                    f"{name}: the sample {key!r} has no column {missing[0]!r}, only "
                    f"{list(sample)[1:]}."
                )
            sample = {column: sample[column] for column in ("__key__", *columns)}
        yield end, marshal.dumps(sample, _MARSHAL)


def to_row(record: bytes, columns: Columns) -> dict[str, Any]:
    return marshal.loads(record)


def _samples(stream: IO[bytes], name: str, check: bool) -> Iterator[tuple[int, dict[str, Any]]]:
    sample: dict[str, Any] = {}
    sample_end = 0
    for end, path, kind, data in _members(stream, name, check):
        folder, slash, base = path.rpartition("/")
        stem, dot, extension = base.partition(".")
        if not stem or not dot or _METADATA.match(path):  # macOS's ._ members have no stem
            continue
        if kind in _UNREADABLE:
            raise DataError(
                f"{name}: the member {path!r} is {_UNREADABLE[kind]}. Write the file with tar "
                "--dereference --hard-dereference, and without --sparse."
            )
        if kind not in _FILE:
            continue
        key = folder + slash + stem
        if key != sample.get("__key__"):
            if sample:
                yield sample_end, sample
            sample = {"__key__": key}
        if extension.lower() in sample:
            raise DataError(f"{name}: the sample {key!r} has the member {path!r} twice.")
        sample[extension.lower()] = data
        sample_end = end
    if sample:
        yield sample_end, sample


def _members(stream: IO[bytes], name: str, check: bool) -> Iterator[tuple[int, str, int, bytes]]:
    """Each member's end, path, type flag and content."""
    at = start = zeros = 0
    extended: dict[bytes, bytes] = {}
    while header := stream.read(_UNIT):
        if header == _END:  # read on: another archive may be appended
            at += _UNIT
            zeros += _UNIT
            continue
        if zeros and check:
            _check_end(name, start, at - zeros, at)
            start = at
        zeros = 0
        try:
            if len(header) < _UNIT or not _is_sound(header):
                raise ValueError
            kind = header[156]
            size = int(extended[b"size"]) if b"size" in extended else _number(header[124:136])
            if size < 0:
                raise ValueError
            data = stream.read(size)
            path = extended.get(b"path") or _path(header)
            if len(data) + len(stream.read(-size % _UNIT)) < size + -size % _UNIT:
                member = path.decode(errors="replace")
                raise DataError(f"{name} is cut short in the member {member!r}, at byte {at:,}.")
            if kind in b"xX":
                extended |= _pax_fields(data)
        except ValueError:
            raise DataError(
                f"{name} has no tar header at byte {at:,}. It is damaged, cut short or no tar file."
            ) from None
        at += _UNIT + size + -size % _UNIT
        if kind == ord("L"):
            extended[b"path"] = data.rstrip(b"\0")
        elif kind not in b"xXgK":
            if b"GNU.sparse.name" in extended:
                path = extended[b"GNU.sparse.name"]
                kind = ord("S")
            yield at, path.decode(errors="surrogateescape"), kind, data
            extended = {}
    if check and zeros > _UNIT:
        # `tar --concatenate` leaves the last archive's end before an end of its own.
        is_joined = (at - start) % _RECORD == 0 and zeros <= min(2 * (_UNIT + _RECORD), at - _UNIT)
        if not is_joined:
            _check_end(name, start, at - zeros, at)
    elif check and not zeros:
        raise DataError(f"{name} is cut short at byte {at:,}: it lacks a tar file's end mark.")


def _check_end(name: str, start: int, first: int, stop: int) -> None:
    """The archive from `start` ends with two units of zeros, at most padded to a whole record."""
    marked = first + 2 * _UNIT
    if stop not in (marked, marked + (start - marked) % _RECORD):
        raise DataError(
            f"{name} has only zeros from byte {first:,} to {stop:,}, unlike a tar file's end mark. "
            "If a download was interrupted, copy it again. If it was written with tar "
            "--blocking-factor, write it without."
        )


def _is_sound(header: bytes) -> bool:
    return _number(header[148:156]) == sum(header) - sum(header[148:156]) + 8 * 32


def _number(field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for what octal digits cannot hold
        return int.from_bytes(field[1:], "big")
    return int(field.strip(b"\0 ") or b"0", 8)


def _path(header: bytes) -> bytes:
    path = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + path
    return path


def _pax_fields(data: bytes) -> dict[bytes, bytes]:
    """Each field is "LENGTH key=value\\n"."""
    fields = {}
    while data:
        length = data.partition(b" ")[0]
        if int(length) <= len(length):
            raise ValueError
        key, _, value = data[len(length) + 1 : int(length) - 1].partition(b"=")
        fields[key] = value
        data = data[int(length) :]
    return fields
