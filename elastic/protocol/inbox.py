"""The messages that other threads of the coordinator put into the supervisor's inbox."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from elastic.errors import ElasticError
from elastic.protocol.driver import Request
from elastic.protocol.membership import Died, Drain, End, Restore, Unanswered
from elastic.protocol.pings import PingResult
from elastic.protocol.records import CheckpointId, StepMark
from elastic.protocol.worker import CheckpointPart, Heartbeat, MustLeave


@dataclass(frozen=True)
class Call:
    """From the driver or the control service."""

    request: Request
    answer: Future[Any]


@dataclass(frozen=True)
class Opened:
    """The coordinator has the folder's lease, and its control service is up."""


@dataclass(frozen=True)
class Stored:
    """From the run's writer: this much is in the folder. None where its files failed."""

    rows: StepMark | None
    events: int | None


@dataclass(frozen=True)
class CheckpointOutcome:
    """From the run's writer: a checkpoint is whole, or it has failed."""

    part: CheckpointPart
    """The first worker's part, which says why the checkpoint was taken."""
    failure: str
    name: CheckpointId
    """The checkpoint to use. If this one was not needed, that is the newest whole one."""


@dataclass(frozen=True)
class Trouble:
    """Something for a warning, which does not end the run."""

    message: str
    once: bool = False


@dataclass(frozen=True)
class Finish:
    """From the run's writer, behind its last `CheckpointOutcome`: the run can end like this."""

    end: End


@dataclass(frozen=True)
class Fail:
    """End the run with this error, after a save."""

    error: BaseException


@dataclass(frozen=True)
class FolderLost:
    """End the run at once: its folder is another's now, or cannot be had."""

    error: ElasticError


@dataclass(frozen=True)
class Halt:
    """Stop the supervisor as a kill would, where it shares its process with the driver."""


FromBackend = Heartbeat | Died | Unanswered | PingResult | Drain | MustLeave
FromWriter = Stored | CheckpointOutcome | Restore | Finish | FolderLost
Message = FromBackend | FromWriter | Call | Opened | Trouble | Fail | Halt

Post = Callable[[Message], None]
"""Puts a message into the supervisor's inbox, from any thread."""
