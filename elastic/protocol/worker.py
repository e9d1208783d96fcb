"""What passes between a worker and the driver, beside the coordinator's messages."""

from dataclasses import dataclass, field
from typing import Any

from elastic.config import Config
from elastic.events import Kind
from elastic.protocol.membership import Rules, WorkerStatus
from elastic.protocol.records import CheckpointId, StepMark, StepRecord


@dataclass(frozen=True)
class WorkerSpec:
    """All that a worker starts from."""

    task: bytes
    config: Config
    rules: Rules
    folder: str
    """The run's, with any credentials."""
    probe: str
    """Unique to this fit(): a file that the driver wrote there, which the worker must find."""
    use_gpu: bool
    wait_for_callbacks: bool
    directory: str
    import_path: tuple[str, ...]
    environment: dict[str, str | None] = field(default_factory=dict)
    """Variables to put back as the user had them."""
    resumes: bool = False


@dataclass(frozen=True)
class Requests:
    """The driver's standing requests."""

    number: int = 0
    stop: bool = False
    save: int = 0
    """The number of an open request for a checkpoint."""
    released: StepMark = field(default_factory=StepMark)
    """The last step that the callbacks have seen."""


@dataclass(frozen=True)
class Receipt:
    """What the driver has got so far. It comes with each poll."""

    published: StepMark = field(default_factory=StepMark)
    notes: int = 0


@dataclass(frozen=True)
class BuildSummary:
    """What a worker built. All must agree with each other, and with a checkpoint."""

    shape: dict[str, str]
    """Each parameter, buffer, optimizer and dataset, described."""
    hyperparameters: dict[str, float]
    total_steps: int
    hardware: str


@dataclass(frozen=True)
class CheckpointPart:
    """One worker's part of a checkpoint, or why there is none."""

    name: CheckpointId
    lineage: int
    position: int
    files: dict[str, dict[str, Any]]
    failure: str
    request: int
    pause_s: float
    ends_generation: bool
    ends_run: bool


@dataclass(frozen=True)
class WorkerEvent:
    kind: Kind
    message: str
    worker: int | None = None


@dataclass(frozen=True)
class StorageUnusable:
    """This worker cannot use the run's storage."""

    reason: str


Note = BuildSummary | CheckpointPart | WorkerEvent | StorageUnusable


@dataclass(frozen=True)
class Heartbeat:
    status: WorkerStatus
    urgent: bool
    requests: int
    """The number of the last Requests that it got."""
    lineage: int
    records: list[StepRecord]
    notes: list[Note]
