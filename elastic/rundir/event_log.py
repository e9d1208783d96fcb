"""`events.jsonl`: one event a line. A line that holds none is skipped, and stays in the file."""

import codecs
import json
import math
import os
from collections.abc import Sequence

from elastic.events import Event
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import Warnings, content, set_aside, size

FILE = "events.jsonl"
_TYPES: dict[str, tuple[type, ...]] = {
    "kind": (str,),  # any, since a later release may have more
    "step": (int,),
    "time": (int, float),
    "message": (str,),
    "worker": (int, type(None)),
    "node": (str, type(None)),
    "workers": (int, type(None)),
    "seconds": (int, float, type(None)),
}


def read_events(run: Folder) -> list[Event]:
    """The run's intact events."""
    return [event for event in _parsed(content(run, FILE) or b"") if event]


class EventLog:
    """Adds to the file. Only `History` uses it. A flush that failed can be repeated."""

    def __init__(self, run: Folder, warnings: Warnings) -> None:
        self._run = run
        self._warnings = warnings
        self._data = bytearray(content(run, FILE) or b"")
        """What the file is known to hold."""
        lines = _parsed(bytes(self._data))
        self.events = [event for event in lines if event]
        """Those that the file held at first."""
        self._stored = len(self.events)
        if bad := [str(number) for number, event in enumerate(lines, 1) if not event]:
            shown = ", ".join(bad[:5]) + (f" and {len(bad) - 5} more" if len(bad) > 5 else "")
            warnings.add(
                f"{run / FILE} has no whole event in line {shown}. The other lines are read as "
                "usual, and new events follow them."
            )

    def flush(self, events: Sequence[Event]) -> None:
        """`events` is all of them, the stored ones first."""
        new = b"".join(map(_line, events[self._stored :]))
        held = len(self._data)
        if size(self._run, FILE) != held:
            held = self._reconcile(new)
        addition = self._separated(new)
        if self._run.local and held >= len(self._data) and held > 0:
            self._append(addition[held - len(self._data) :])
        elif held < len(self._data) + len(addition):
            self._run.write(FILE, bytes(self._data) + addition)
        self._data += addition
        self._stored = len(events)

    def _separated(self, new: bytes) -> bytes:
        """`new`, on a line of its own although the last one is torn."""
        return b"\n" + new if new and self._data[-1:] not in (b"", b"\n") else new

    def _reconcile(self, new: bytes) -> int:
        """The file is not as it was left. Returns how many of its bytes can stay."""
        found = content(self._run, FILE) or b""
        if found and found.startswith(self._data):
            # The rest is what a failed flush got through, or else somebody else's lines.
            if not self._separated(new).startswith(found[len(self._data) :]):
                self._data = bytearray(found)
            return len(found)
        is_cut = self._data.startswith(found) and size(self._run, FILE) == len(found)
        self._warnings.lost(self._run / FILE, "" if is_cut else set_aside(self._run, FILE))
        return 0

    def _append(self, data: bytes) -> None:
        if data:
            with open((self._run / FILE).path, "ab") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())


def _line(event: Event) -> bytes:
    return json.dumps({k: v for k, v in vars(event).items() if v is not None}).encode() + b"\n"


def _parsed(data: bytes) -> list[Event | None]:
    return [_event(line) for line in data.removeprefix(codecs.BOM_UTF8).splitlines()]


def _event(line: bytes) -> Event | None:
    try:
        stored = json.loads(line.decode())
        fields = {name: stored.get(name) for name in _TYPES}
        if all(isinstance(fields[name], kinds) for name, kinds in _TYPES.items()):
            return Event(**fields) if math.isfinite(fields["time"]) else None
    except (ValueError, AttributeError, RecursionError, OverflowError):
        pass
    return None
