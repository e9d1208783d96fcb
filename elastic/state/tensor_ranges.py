"""Fetching from a store only those bytes of a safetensors file that a worker needs."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

from safetensors import safe_open

from elastic.rundir.storage import Folder

Region = tuple[slice, ...]
_LONGEST_HEADER = 100_000_000  # the format's limit


@contextlib.contextmanager
def open_regions(
    folder: Folder, name: str, region_of: Callable[[str], Region | None]
) -> Iterator[safe_open]:
    """Open a file in which each tensor is right within `region_of(key)`, or wholly for None.

    A region is given in the whole tensor's coordinates, also where the file holds only a shard.
    """
    with folder.reading_ranges(name) as (path, fetch):
        if not folder.local:
            fetch([(0, 8)])
            with open(path, "rb", buffering=0) as copy:
                length = min(int.from_bytes(copy.read(8), "little"), _LONGEST_HEADER)
            fetch([(8, 8 + length)])
            with safe_open(path, "pt"), open(path, "rb") as copy:  # the first checks the header
                header = json.loads(copy.read(8 + length)[8:])
            parts = json.loads((header.pop("__metadata__", None) or {}).get("parts", "{}"))
            spans = [_span(entry, parts.get(key), region_of(key)) for key, entry in header.items()]
            fetch([(8 + length + start, 8 + length + stop) for start, stop in spans])
        with safe_open(path, "pt") as file:
            yield file


def _span(
    entry: dict[str, Any], part: dict[str, Any] | None, wanted: Region | None
) -> tuple[int, int]:
    """The bytes of a stored tensor's rows that reach into the region, from the header's end."""
    start, stop = entry["data_offsets"]
    shape = entry["shape"]
    if not wanted or not shape or start == stop:
        return start, stop
    corner = part["offset"] if part else [0] * len(shape)
    overlap = [
        range(max(cut.start - at, 0), min(cut.stop - at, length))
        for cut, at, length in zip(wanted, corner, shape, strict=False)
    ]
    if not all(overlap):
        return start, start
    row, rest = divmod(stop - start, shape[0])
    if rest:  # its elements are smaller than a byte
        return start, stop
    return start + overlap[0].start * row, start + overlap[0].stop * row
