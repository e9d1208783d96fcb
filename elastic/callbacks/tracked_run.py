"""What a tracker is told about a run, and what the connection to a tracker must do."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from elastic.events import Event
from elastic.protocol.records import HAS_EVALUATION
from elastic.rundir.storage import Folder

Row = dict[str, Any]


@dataclass(frozen=True)
class TrackedRun:
    id: str
    """The same for every `fit()` of a run."""
    folder: Folder
    settings: dict[str, Any]
    """The sections of config.yaml, which has no secrets."""


@dataclass(frozen=True)
class Mark:
    """The last step that a tracker has, and that step's loss if it is known."""

    step: int = 0
    loss: float | None = None


class Connection(Protocol):
    """One `fit()`'s way to a tracker. Only the sender's thread calls it, so a call may hang."""

    def open(self, run: TrackedRun) -> Mark:
        """Find or make the tracked run. It is called again after any error."""

    def send(self, rows: list[Row]) -> None:
        """Add these rows, which follow the mark in order."""

    def close(self, state: str) -> None:
        """`state` is that of run.json: `running` if the run goes on without this driver."""


def run_id(name: str, events: Sequence[Event]) -> str:
    """A run's identity, from its folder's name and the event with which its steps began.

    A resume only adds events, whereas a fork, or a new run in the same place, has its own.
    """
    origin = events[0]
    for event in events:
        # A fork that never trained may have given way to another, or to a plain start.
        if event.kind == "fork" or (event.kind == "start" and origin.kind == "fork"):
            origin = event
    return digest(f"{name} {origin.time!r}", 16)


def digest(text: str, length: int) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:length]


def metrics_of(row: Row) -> dict[str, float | str]:
    """The row's values, without those that only say where it lies."""
    return {
        name: int(value) if isinstance(value, bool) else value
        for name, value in row.items()
        if value is not None and name not in ("step", "time", HAS_EVALUATION)
    }
