"""A run's history and events. Damage to their files costs only what was in the damaged piece."""

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from elastic.rundir.event_log import EventLog, read_events
from elastic.rundir.history_parts import Parts, part_of, read_parts
from elastic.rundir.origin import first_step
from elastic.rundir.rows import (
    COLUMNS,
    between,
    evaluation_columns,
    holes,
    in_order,
    joined,
    last_step,
    rows_of,
    table_of,
)
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import Warnings

__all__ = ["COLUMNS", "History", "read_events", "read_history"]
_HOLES_SHOWN = 5


def read_history(run: Folder) -> pa.Table:
    """The run's intact rows, sorted, with at most one for each step."""
    return read_parts(run / "history").table()


class History:
    """Collects a run's rows and events in memory, after those that its folder already holds.

    Only the flushes change the folder, and each can be tried again if it fails. Not thread-safe:
    during a run, only the thread of `RunWriter` uses it.
    """

    def __init__(self, run: Folder) -> None:
        self._run = run
        self._folder = run / "history"
        self._warnings = Warnings()
        found = read_parts(self._folder)
        self._table = found.table()
        self._rows: list[dict[str, Any]] = []
        self._parts = Parts(self._folder, found, self._warnings)
        self._accounted = 0
        """Each step up to this one has a row, or has been warned of."""
        self._warn_of_damage(found.damaged)
        self._event_log = EventLog(run, self._warnings)
        self.events = self._event_log.events

    def take_warnings(self) -> list[str]:
        """What has been found wrong with the files since the last call."""
        return self._warnings.take()

    def add(self, rows: Iterable[dict[str, Any]]) -> None:
        """A row takes the place of an earlier one of its step."""
        self._rows.extend(rows)

    def table(self) -> pa.Table:
        if self._rows:
            new = in_order(table_of(self._rows))
            first = new["step"][0].as_py()
            overlaps = first <= last_step(self._table)
            self._warn_of_holes(self._new_holes(new))
            self._table = joined([self._table, new])
            self._rows = []
            self._parts.changed_from(first)
            if overlaps:
                self._table = in_order(self._table)
            if self._table["step"].num_chunks > 256:
                self._table = self._table.combine_chunks()
        return self._table

    def truncate(self, step: int) -> None:
        """Forget the rows after `step`. The run goes on from there, so earlier ones are due."""
        table = self.table()
        if step > self._accounted:
            self._warn_of_holes(self._new_holes(table_of([{"step": step + 1}])))
        self._accounted = step
        if step < last_step(table):
            self._table = between(table, 0, step)
            self._parts.changed_from(step + 1)

    def start_over(self, rows: pa.Table | None = None) -> None:
        """Forget all rows, and take these in their place."""
        self._table = rows or table_of([])
        self._rows = []
        self._parts.changed_from(1)
        self._accounted = 0
        self._warn_of_holes(self._new_holes(self._table))

    def replace_evaluation(self, evaluation: dict[str, Any]) -> dict[str, Any] | None:
        """Replace the last row's `eval_*` columns, if it is of that `step`. Returns the new row."""
        table = self.table()
        if not table or last_step(table) != evaluation["step"]:
            return None
        before = table.slice(0, len(table) - 1)
        scores = evaluation_columns(table)
        (last,) = rows_of(table.slice(len(before)).drop_columns(scores))
        row = last | evaluation
        unused = [name for name in scores if before[name].null_count == len(before)]
        self._table = joined([before.drop_columns(unused), table_of([row])])
        self._parts.changed_from(row["step"])
        return row

    def flush(self) -> None:
        """Store the rows and the events. Each is tried, whatever happens to the other."""
        try:
            self.flush_rows()
        finally:
            self.flush_events()

    def flush_rows(self) -> None:
        self._parts.store(self.table())

    def flush_events(self) -> None:
        self._event_log.flush(self.events)

    def _new_holes(self, table: pa.Table) -> list[range]:
        """The steps before and among these rows that are not accounted for yet."""
        found = holes(table, self._accounted)
        if found and not self._accounted:
            found = holes(table, first_step(self._run) - 1)
        self._accounted = max(self._accounted, last_step(table))
        return found

    def _warn_of_damage(self, damaged: dict[str, range]) -> None:
        missing = self._new_holes(self._table)
        unexplained = missing
        for name, own in damaged.items():
            within = [range(max(h.start, own.start), min(h.stop, own.stop)) for h in missing]
            lost = [_steps(hole) for hole in within if hole]
            if own[-1] > self._accounted:
                lost.append(f"any steps from {max(own.start, self._accounted + 1)} on")
            unexplained = [h for h in unexplained if h[0] not in own or h[-1] not in own]
            self._warnings.add(
                f"{self._folder / name} is damaged, and is kept under a name that begins with _. "
                f"The history lacks {', '.join(lost) or 'no steps'} for that."
            )
        self._warn_of_holes(unexplained)

    def _warn_of_holes(self, missing: list[range]) -> None:
        if missing:
            shown = missing[:_HOLES_SHOWN]
            files = dict.fromkeys(part_of(step) for hole in shown for step in (hole[0], hole[-1]))
            more = " and more" if shown != missing else ""
            self._warnings.add(
                f"{self._folder} lacks {', '.join(map(_steps, shown))}{more} "
                f"({', '.join(files)}). The run goes on without those rows."
            )


def _steps(steps: range) -> str:
    return f"steps {steps[0]} to {steps[-1]}" if len(steps) > 1 else f"step {steps[0]}"
