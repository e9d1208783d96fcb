"""The rows and events that follow a driver's cursor, whichever coordinator published them."""

import math
from itertools import accumulate
from typing import Any

from elastic.coordinator.launch import RunRecord
from elastic.events import Event
from elastic.protocol.driver import Cursor, Item
from elastic.rundir.writer import RunWriter

_ROWS_AT_ONCE = 5000
_EVENTS_KEPT = 1000
"""For a driver that is away. The folder has all of them."""
_REWINDS = ("rollback", "resume")

Row = dict[str, Any]


class Feed:
    """Events come from the journal, the newest rows from memory, older ones from the history."""

    def __init__(self, record: RunRecord, writer: RunWriter) -> None:
        self._record = record
        self._writer = writer
        self._rows: list[Row] = []
        self._before = record.stored.step
        """The step before the first of `_rows`."""

    @property
    def end(self) -> Cursor:
        return Cursor(self.event_count, self._before + len(self._rows))

    @property
    def event_count(self) -> int:
        return self._record.first_event + len(self._record.events)

    def add_event(self, event: Event) -> None:
        self._record.events.append(event)

    def add_rows(self, rows: list[Row]) -> None:
        self._rows += rows

    def unstored(self) -> list[Row]:
        return self._rows[self._record.stored.step - self._before :]

    def rewind(self, step: int) -> None:
        del self._rows[max(0, step - self._before) :]
        if self.end.step != step:
            self._rows = []
            self._before = step

    def forget(self) -> None:
        """Drop what the folder has, as far as no callback is likely to want it."""
        record = self._record
        served = record.served if record.has_driver else self.end
        rows = max(0, min(record.stored.step, served.step) - self._before)
        del self._rows[:rows]
        self._before += rows
        wanted = record.served.events
        if not record.has_driver:
            wanted = max(wanted, self.event_count - _EVENTS_KEPT)
        events = max(0, min(record.stored_events, wanted) - record.first_event)
        del record.events[:events]
        record.first_event += events

    def after(self, cursor: Cursor) -> tuple[list[Item], bool]:
        """The next items, and whether they are all. Rows that were rolled back are left out."""
        record = self._record
        count = max(cursor.events, record.first_event)
        events = record.events[count - record.first_event :]
        limits = [event.step if event.kind in _REWINDS else math.inf for event in events]
        ceilings = [*accumulate(reversed([*limits, self.end.step]), min)][::-1]
        items: list[Item] = []
        step = cursor.step
        for event, ceiling in zip([*events, None], ceilings, strict=True):
            last = int(min(ceiling, event.step) if event else ceiling)
            while step < last:
                if len(items) >= _ROWS_AT_ONCE:
                    return items, False
                reach = min(last, step + _ROWS_AT_ONCE)
                if (rows := self._between(step, reach)) is None:
                    return items, False
                items += [Item(row, Cursor(count, row["step"])) for row in rows]
                step = reach
            if event:
                count += 1
                step = min(step, event.step) if event.kind in _REWINDS else step
                items.append(Item(event, Cursor(count, step)))
        return items, True

    def _between(self, after: int, last: int) -> list[Row] | None:
        """None while the history has not been read."""
        older = self._writer.rows(after, min(last, self._before)) if after < self._before else []
        newer = self._rows[max(0, after - self._before) : max(0, last - self._before)]
        return None if older is None else older + newer
