"""A run's history as Parquet, and its events as JSON Lines."""

import json
from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from elastic.events import Event
from elastic.rundir.storage import Folder

COLUMNS = {
    "step": pa.int64(),
    "epoch": pa.int64(),
    "loss": pa.float64(),
    "grad_norm": pa.float64(),
    "lr": pa.float64(),
    "skipped": pa.bool_(),
    "workers": pa.int64(),
    "time": pa.float64(),
}
# Object stores cannot append, so the newest part is written again as it grows.
PART_STEPS = 20_000


def read_history(run: Folder) -> pa.Table:
    return _joined([_table([]), *_read_parts(run / "history")])


def read_events(run: Folder) -> list[Event]:
    if not run.exists("events.jsonl"):
        return []
    known = {field.name for field in fields(Event)}
    return [
        Event(**{key: value for key, value in json.loads(line).items() if key in known})
        for line in run.read("events.jsonl").splitlines()
    ]


class History:
    """Collects a run's rows and events in memory, after those that its folder already holds.

    `flush` stores them, and can be tried again if it fails. Not thread-safe: during a run, only the
    thread of `RunWriter` uses it.
    """

    def __init__(self, run: Folder) -> None:
        self._run = run
        parts = _read_parts(run / "history")
        self._table = _joined([_table([]), *parts])
        self._part_columns = {index: part.column_names for index, part in enumerate(parts)}
        self._rows: list[dict[str, Any]] = []
        self._stored = len(self._table)
        self._cut = False
        self.events = read_events(run)
        self._events_stored = len(self.events)

    def add(self, rows: Iterable[dict[str, Any]]) -> None:
        self._rows.extend(rows)

    def table(self) -> pa.Table:
        if self._rows:
            self._table = _joined([self._table, _table(self._rows)])
            self._rows = []
            if self._table["step"].num_chunks > 256:
                self._table = self._table.combine_chunks()
        return self._table

    def truncate(self, step: int) -> None:
        """Forget the rows after `step`."""
        table = self.table()
        # NumPy is kept away from an empty table, as in `_table`.
        self._table = table.slice(0, int((table["step"].to_numpy() <= step).sum()) if table else 0)
        if len(self._table) < self._stored:
            self._stored = len(self._table)
            self._cut = True

    def start_over(self, rows: pa.Table | None = None) -> None:
        """Forget all rows, and take these in their place."""
        self._table = rows or _table([])
        self._rows = []
        self._stored = 0
        self._cut = True

    def replace_evaluation(self, evaluation: dict[str, Any]) -> dict[str, Any] | None:
        """Replace the last row's `eval_*` columns, if it is of that `step`. Returns the new row."""
        table = self.table()
        if not table or table["step"][-1].as_py() != evaluation["step"]:
            return None
        before = table.slice(0, len(table) - 1)
        (last,) = table.slice(len(before)).to_pylist()
        # A training metric may have such a name too. It shows in rows without an evaluation.
        plain = table.filter(table["eval_loss"].is_null()) if "eval_loss" in last else table
        stale = [k for k in last if k.startswith("eval_") and plain[k].null_count == len(plain)]
        row = {k: v for k, v in last.items() if k not in stale} | evaluation
        unused = [k for k in last if k not in row and before[k].null_count == len(before)]
        self._table = _joined([before.drop_columns(unused), _table([row])])
        self._stored = min(self._stored, len(before))
        return row

    def flush(self) -> None:
        table = self.table()
        folder = self._run / "history"
        if self._cut:
            for name in reversed(_part_names(folder)[-(-self._stored // PART_STEPS) :]):
                folder.delete(name)
        changed = self._cut or self._stored < len(table)
        for index, start in enumerate(range(0, len(table), PART_STEPS)):
            # Readers of the folder take its columns from the first part, so all parts have all.
            other_columns = self._part_columns.get(index) != table.column_names
            if other_columns or (changed and start + PART_STEPS > self._stored):
                with folder.writing(f"part-{index:06d}.parquet") as path:
                    pq.write_table(table.slice(start, PART_STEPS), path)
                self._part_columns[index] = table.column_names
        self._stored = len(table)
        self._cut = False
        if self._events_stored < len(self.events):
            self._run.write("events.jsonl", "".join(map(_line, self.events)).encode())
            self._events_stored = len(self.events)


def _line(event: Event) -> str:
    return json.dumps({k: v for k, v in vars(event).items() if v is not None}) + "\n"


def _part_names(folder: Folder) -> list[str]:
    return [name for name in folder.names() if name.startswith("part-")]


def _read_parts(folder: Folder) -> list[pa.Table]:
    return [pq.read_table(pa.BufferReader(folder.read(name))) for name in _part_names(folder)]


def _table(rows: list[dict[str, Any]]) -> pa.Table:
    names = dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])
    schema = pa.schema([(name, COLUMNS.get(name, pa.float64())) for name in names])
    # Converting values makes pyarrow import pandas, which would delay a new run's first step.
    return pa.Table.from_pylist(rows, schema) if rows else pa.Table.from_batches([], schema)


def _joined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")
