"""The public class."""

from __future__ import annotations

import copy
import math
import operator
import os
from collections.abc import Iterable, Iterator, Sequence
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from elastic.data.host import Host, current_host
from elastic.data.shards import layout
from elastic.data.shards.blocks import Blocks
from elastic.data.shards.cache import footprint
from elastic.data.shards.index import Columns, digest
from elastic.data.shards.manifest import Manifest
from elastic.errors import DataError
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials

if TYPE_CHECKING:
    from elastic.data.sampler import Permutation

Location = str | os.PathLike[str]


class Shards:
    """Parquet, JSON Lines or WebDataset tar files, read in blocks through a cache on each node.

    `paths` is a file, folder, glob or URI, or a list of them. A sample is a dict of `columns`, by
    default of all. The blocks take at most `cache_gb` of a node's disk. `lanes` and `window` set
    how they are shuffled. `shards[a:b]` is a Shards of those rows. It reads nothing until used.
    """

    def __init__(
        self,
        paths: Location | Sequence[Location],
        columns: Sequence[str] | None = None,
        cache_gb: float = 20,
        *,
        lanes: int | None = None,
        window: int | None = None,
    ) -> None:
        is_number = isinstance(cache_gb, Real) and not isinstance(cache_gb, bool)
        if not (is_number and 0 < cache_gb < math.inf):
            raise DataError(f"Shards: cache_gb is {cache_gb!r}. Give a number above 0.")
        self._files = _Files(_locations(paths), _columns(columns), round(cache_gb * 1e9))
        self._lanes = _count("lanes", lanes)
        self._window = _count("window", window)
        self._slices: tuple[slice, ...] = ()

    def __repr__(self) -> str:
        paths = [without_credentials(each) for each in self._files.locations]
        cuts = "".join(f"[{each.start}:{each.stop}]" for each in self._slices).replace("None", "")
        return f"Shards({paths[0] if len(paths) == 1 else paths!r}){cuts}"

    def __len__(self) -> int:
        return len(self._rows())

    @overload
    def __getitem__(self, index: int) -> dict[str, Any]: ...
    @overload
    def __getitem__(self, index: slice) -> Shards: ...
    def __getitem__(self, index: int | slice) -> dict[str, Any] | Shards:
        if not isinstance(index, slice):
            return self.__getitems__([index])[0]
        ends = (index.start, index.stop)
        if index.step not in (None, 1) or not all(isinstance(e, Integral | None) for e in ends):
            raise DataError(f"Shards takes adjacent rows, as in shards[1000:], not {index}.")
        part = copy.copy(self)
        part._slices = (*self._slices, index)
        return part

    def __getitems__(self, indices: Iterable[int]) -> list[dict[str, Any]]:
        rows = self._rows()
        try:
            chosen = [rows[operator.index(index)] for index in indices]
        except IndexError:
            raise IndexError(f"An index is outside the {len(rows)} rows of {self!r}.") from None
        return self._files.blocks().rows(chosen)

    @property
    def elastic_fingerprint(self) -> str:
        rows = self._rows()
        return digest(self._files.blocks().manifest.content, rows.start, len(rows))[:16]

    def build_index(self, storage_path: Location) -> None:
        """Index the files now, for the runs that have this `run.storage_path`."""
        problems: list[str] = []
        host = Host(lambda: Folder.at(storage_path), problems.append)
        Manifest(self._files.locations, self._files.columns, host)
        if problems:
            raise DataError(f"{problems[0]}.")

    def permutation(self, seed: int | None, batch: int) -> Permutation:
        """The order for global batches of that size. Without a seed, that of the files."""
        from elastic.data.shards.order import BlockOrder  # it imports torch

        rows = self._rows()
        if not rows:
            raise DataError(f"{self!r} has no rows.")
        blocks = self._files.blocks()
        bounds = blocks.manifest.bounds
        first = int(np.searchsorted(bounds, rows.start, side="right")) - 1
        stop = int(np.searchsorted(bounds, rows.stop, side="left"))
        sizes = footprint(blocks.manifest.sizes[first:stop])
        limit = blocks.cache.limit
        if seed is None:
            shape = layout.in_file_order(sizes, limit)
        else:
            shape = layout.shuffled(
                sizes, limit, batch, self._lanes, self._window, blocks.host.warn
            )
        own_bounds = np.clip(bounds[first : stop + 1], rows.start, rows.stop) - rows.start
        return BlockOrder(blocks, first, own_bounds, shape, seed, batch)

    def _rows(self) -> range:
        rows = range(self._files.blocks().manifest.bounds[-1])
        for each in self._slices:
            rows = rows[each]
        return rows


class _Files:
    """What a Shards and its slices share. It is opened once, and pickled unopened."""

    def __init__(self, locations: tuple[str, ...], columns: Columns, limit: int) -> None:
        self.locations = locations
        self.columns = columns
        self._limit = limit
        self._blocks: Blocks | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Files, (self.locations, self.columns, self._limit)

    def blocks(self) -> Blocks:
        host = current_host.get()
        if self._blocks is None:
            host = host or Host()
            self._blocks = Blocks(Manifest(self.locations, self.columns, host), self._limit, host)
        elif host is not None:  # the Task may have opened it before, in setup()
            self._blocks.host = host
        return self._blocks


def _locations(paths: Any) -> tuple[str, ...]:
    is_one = isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable)
    if isinstance(paths, set | frozenset | dict | Iterator):
        raise DataError(
            f"Shards: paths is a {type(paths).__name__}, whose order may differ between workers. "
            "Give a list: sorted(paths)."
        )
    locations = [paths] if is_one else list(paths)
    if not locations:
        raise DataError("Shards: paths is empty. Give a file, folder, glob or URI.")
    for each in locations:
        if not isinstance(each, str | os.PathLike) or not os.fspath(each):
            shown = repr(each) if each in ("", None) else f"a {type(each).__name__}"
            raise DataError(f"Shards: a path is {shown}. Give a file, folder, glob or URI.")
        if str(each).startswith("pipe:"):
            raise DataError("Shards does not run pipe: commands. Give the files' path or URI.")
    return tuple(map(os.fspath, locations))


def _columns(columns: Any) -> Columns:
    if columns is None:
        return None
    names = tuple(columns) if isinstance(columns, Sequence) and not isinstance(columns, str) else ()
    if not names or not all(isinstance(n, str) for n in names) or len(set(names)) < len(names):
        raise DataError(f"Shards: columns is {columns!r}. Give a list of different names, or None.")
    return names


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
        raise DataError(f"Shards: {name} is {value!r}. Give a whole number above 0, or None.")
    return int(value)
