"""What passes between the driver and the coordinator.

The driver keeps one `Fetch` open. A `Report` says all that currently holds, and a `Cursor` where
the driver stands, so any call can be made again to a new coordinator.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from elastic.errors import ClusterError
from elastic.events import Event
from elastic.protocol.membership import Drain, End, Notice, Scale, Stop
from elastic.protocol.worker import ScoresFile
from elastic.status import RunStatus

if TYPE_CHECKING:
    from elastic.util.processes import ProcessId

Steering = Scale | Drain | Stop | Notice
EndState = Literal["finished", "stopped", "failed"]


class CoordinatorAway(Exception):
    """A call got no answer, since the coordinator has died or is starting again."""


class RunGone(ClusterError):
    """The launch has ended, and the cluster has nothing of it any more."""


@dataclass(frozen=True)
class Driver:
    """One `fit()` or `elastic attach`. A run has at most one at a time."""

    id: str
    process: ProcessId
    has_callbacks: bool
    gates: tuple[str, ...]
    """The callbacks that must see each evaluation, so that a detached run waits for them."""


@dataclass(frozen=True)
class Cursor:
    """A position among a launch's events and rows."""

    events: int = 0
    step: int = 0


@dataclass(frozen=True)
class Item:
    """An event or a row of the history, and the position after it."""

    content: Event | dict[str, Any]
    cursor: Cursor


# Calls


@dataclass(frozen=True)
class Attach:
    """Become the run's driver. The answer is a `Welcome`, or `Occupied`."""

    driver: Driver


@dataclass(frozen=True)
class Report:
    driver: str
    served: Cursor
    """How far the callbacks have got."""
    steering: tuple[tuple[int, Steering], ...] = ()
    """Numbered requests, which are repeated until an `Update` confirms them."""


@dataclass(frozen=True)
class Fetch:
    """A long poll for what follows `cursor`. The answer is an `Update`."""

    report: Report
    cursor: Cursor
    workers_version: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Save:
    """The answer is a `CheckpointId`, once that checkpoint is whole."""


@dataclass(frozen=True)
class Leave:
    """The driver of a detached run goes, and the run goes on."""

    report: Report


@dataclass(frozen=True)
class Close:
    """End the run now if it has not ended, and record how. The answer is `Closed`."""

    driver: str
    state: EndState
    event: Event | None = None
    """A last one, for an end that only the driver knows of."""


Request = Attach | Report | Fetch | Save | Leave | Close | Steering


# Answers. Any call may also be answered by an ElasticError, for the caller to raise.


@dataclass(frozen=True)
class Welcome:
    cursor: Cursor
    """How far the last driver's callbacks got."""
    status: RunStatus
    gates: tuple[str, ...]
    """Those of the last driver."""


@dataclass(frozen=True)
class Occupied:
    driver: Driver
    is_running: bool
    """That driver's process is seen to live. Else only time will tell."""
    is_ending: bool
    """The run is, so that a resume can soon follow."""


@dataclass(frozen=True)
class Update:
    items: list[Item]
    status: RunStatus
    """Without its workers, if the `Fetch` had this `workers_version`."""
    workers_version: tuple[int, int]
    steered: int
    """The number of the last request that is in the journal."""
    end: End | None
    """How the run has ended, once no item is left."""


@dataclass(frozen=True)
class Closed:
    history: Any
    """A `pyarrow.Table`. It comes from memory, since its files are not essential."""
    events: list[Event]
    checkpoint: str | None
    warnings: list[Event]
    """Those of `events` that arose in closing."""
    scores: ScoresFile | None = None
    """Of an evaluation alone, if it got to its end."""
