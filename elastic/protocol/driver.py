"""The messages that the driver's other threads put into the supervisor's inbox."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from elastic.errors import ElasticError
from elastic.protocol.membership import (
    CoordinatorLost,
    Decision,
    Died,
    Drain,
    Refuse,
    Scale,
    Stop,
    Unanswered,
)
from elastic.protocol.records import CheckpointId, StepMark
from elastic.protocol.worker import CheckpointPart, Heartbeat


@dataclass(frozen=True)
class SaveRequest:
    """From `trainer.checkpoint()`."""

    answer: Future[CheckpointId]


@dataclass(frozen=True)
class CallbacksDone:
    """From the thread of `fit()`: the callbacks have seen this step's evaluation."""

    mark: StepMark


@dataclass(frozen=True)
class CheckpointOutcome:
    """From the run's writer: a checkpoint is whole, or it has failed."""

    part: CheckpointPart
    """The first worker's part, which says why the checkpoint was taken."""
    failure: str
    name: CheckpointId
    """The checkpoint to use. If this one was not needed, that is the newest whole one."""


@dataclass(frozen=True)
class StorageWarning:
    """From the run's writer: trouble with storage that does not end the run."""

    message: str


@dataclass(frozen=True)
class Finish:
    """From the supervisor itself: a stop has found no worker with a state to save.

    It queues up behind the writer's last `CheckpointOutcome`, which may yet cover the last step.
    """


@dataclass(frozen=True)
class SaveAndFail:
    """Stop as `Stop` does, and raise this error once the state is saved."""

    error: ElasticError


@dataclass(frozen=True)
class Fail:
    """From any thread: raise this error at once, without saving."""

    error: BaseException


FromBackend = Heartbeat | Died | Unanswered | Decision | CoordinatorLost | Drain
FromUser = Scale | Drain | Stop | SaveRequest | CallbacksDone
FromWriter = CheckpointOutcome | StorageWarning
Message = FromBackend | FromUser | FromWriter | Refuse | Finish | SaveAndFail | Fail

Post = Callable[[Message], None]
"""Puts a message into the supervisor's inbox, from any thread."""
