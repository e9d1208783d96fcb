"""What the driver's other threads put into the supervisor's inbox."""

from dataclasses import dataclass

from elastic.protocol.records import CheckpointId
from elastic.protocol.worker import CheckpointPart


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
