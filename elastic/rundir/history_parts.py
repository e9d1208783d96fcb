"""The files of `history/`. Each part holds a fixed range of steps, and is named by the first.

Earlier releases numbered their parts by position. Those are read too, and are deleted only once
all their rows are in parts named by step. Where both hold a range, the part named by step counts,
so a crash at any point loses no row and doubles none.
"""

import contextlib
import re
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.parquet as pq

from elastic.rundir import rows
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import Warnings, content, set_aside, sizes

# Object stores cannot append, so the newest part is written again as it grows.
PART_STEPS = 20_000
_BY_STEP = re.compile(r"from-step-(\d{10,})\.parquet")
_BY_POSITION = re.compile(r"part-(\d{6})\.parquet")
_READS = 3
"""A live run may replace or delete a part while it is read."""


def part_of(step: int) -> str:
    return f"from-step-{(step - 1) // PART_STEPS * PART_STEPS + 1:010d}.parquet"


def range_of(name: str) -> range | None:
    """The steps that a part of this name is meant to hold. None if it is no part's name."""
    if (found := _BY_STEP.fullmatch(name)) and part_of(int(found[1])) == name:
        return range(int(found[1]), int(found[1]) + PART_STEPS)
    if found := _BY_POSITION.fullmatch(name):
        return range(int(found[1]) * PART_STEPS + 1, (int(found[1]) + 1) * PART_STEPS + 1)
    return None


@dataclass
class Found:
    """What `history/` holds."""

    sizes: dict[str, int]
    intact: dict[str, pa.Table] = field(default_factory=dict)
    damaged: dict[str, range] = field(default_factory=dict)

    def table(self) -> pa.Table:
        by_step = {name: part for name, part in self.intact.items() if _BY_STEP.fullmatch(name)}
        earlier = [part for name, part in self.intact.items() if name not in by_step]
        pieces = _split(rows.in_order(rows.joined(earlier))) if earlier else {}
        return rows.joined([rows.table_of([]), *dict(sorted((pieces | by_step).items())).values()])


def read_parts(folder: Folder) -> Found:
    """Changes nothing, so anybody may call it during a run."""
    intact: dict[str, pa.Table] = {}
    for _ in range(_READS):
        found = Found(sizes(folder))
        for name in found.sizes:
            if steps := range_of(name):
                part = intact[name] if name in intact else _decoded(name, content(folder, name))
                if part is None:
                    found.damaged[name] = steps
                else:
                    found.intact[name] = intact[name] = part
        if not found.damaged:
            break
    return found


class Parts:
    """Keeps the folder equal to a table. Only `History` uses it. `store` can be repeated."""

    def __init__(self, folder: Folder, found: Found, warnings: Warnings) -> None:
        self._folder = folder
        self._warnings = warnings
        self._sizes: dict[str, int | None] = {name: found.sizes[name] for name in found.intact}
        """The files that are ours to replace. None while a write or a deletion is in doubt."""
        self._schemas = {name: part.schema for name, part in found.intact.items()}
        """Those of the parts that need not be written again."""
        self._damaged = set(found.damaged)
        self._unmovable: set[str] = set()
        for name in self._foreign(found.sizes):
            self._warn_of_stray(name)

    def changed_from(self, step: int) -> None:
        self._schemas = {k: v for k, v in self._schemas.items() if k < part_of(step)}

    def store(self, table: pa.Table) -> None:
        self._inspect(sizes(self._folder))
        wanted = _split(table)
        unwanted = sorted(self._sizes.keys() - wanted.keys(), reverse=True)
        self._delete([name for name in unwanted if _BY_STEP.fullmatch(name)])
        for name, part in wanted.items():
            # Readers of the folder take its columns from the first part, so all parts have all.
            stored = self._schemas.get(name)
            if stored is None or not stored.equals(table.schema):
                self._write(name, part)
        self._delete([name for name in unwanted if _BY_POSITION.fullmatch(name)])

    def _inspect(self, listed: dict[str, int]) -> None:
        """Set aside all that is not as it was left, so that it is neither read nor overwritten."""
        for name, size in list(self._sizes.items()):
            if size is not None and listed.get(name) != size:
                kept_as = set_aside(self._folder, name) if listed.get(name) else ""
                self._warnings.lost(self._folder / name if listed else self._folder, kept_as)
                self._forget(name)
        for name in self._foreign(listed):
            self._warn_of_stray(name)
            try:
                set_aside(self._folder, name)
            except OSError:
                if range_of(name):
                    raise
                self._unmovable.add(name)  # it is in no part's way
            self._damaged.discard(name)

    def _foreign(self, listed: dict[str, int]) -> list[str]:
        known = self._sizes.keys() | self._unmovable
        return [name for name in listed if name not in known and not name.startswith(("_", "."))]

    def _warn_of_stray(self, name: str) -> None:
        if name not in self._damaged:
            self._warnings.add(
                f"{self._folder / name} is no part of this run's history. It is not read, and is "
                "kept under a name that begins with _, which Parquet readers skip."
            )

    def _forget(self, name: str) -> None:
        self._sizes[name] = None
        self._schemas.pop(name, None)

    def _write(self, name: str, part: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        pq.write_table(part, sink, write_page_checksum=True)
        data = sink.getvalue().to_pybytes()
        self._forget(name)
        self._folder.write(name, data)
        self._sizes[name] = len(data)
        self._schemas[name] = part.schema

    def _delete(self, names: list[str]) -> None:
        for name in names:
            self._forget(name)
            self._folder.delete(name)
            del self._sizes[name]


def _split(table: pa.Table) -> dict[str, pa.Table]:
    parts = {}
    while table:
        first = table["step"][0].as_py()
        end = -(-first // PART_STEPS) * PART_STEPS
        part = parts[part_of(first)] = rows.between(table, first - 1, end)
        table = table.slice(len(part))
    return parts


def _decoded(name: str, data: bytes | None) -> pa.Table | None:
    """The rows of the part `name`, unless it is damaged, or holds something else."""
    # The bytes are in memory, so here an OSError is one of the format, not of the store.
    with contextlib.suppress(OSError, ValueError, KeyError, pa.ArrowException):
        file = pq.ParquetFile(pa.BufferReader(data or b""), page_checksum_verification=True)
        part = rows.typed(file.read())
        part.validate(full=True)  # text that is not UTF-8 would fail whoever reads it
        if not part or part["step"].null_count:
            return None
        part = rows.in_order(part)
        ends = [part["step"][0].as_py(), rows.last_step(part)]
        if ends[0] > 0 and (_BY_POSITION.fullmatch(name) or set(map(part_of, ends)) == {name}):
            return part
    return None
