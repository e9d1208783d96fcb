"""What passes between a worker and the supervisor, beside the state machine's messages.

The supervisor keeps one poll open to each worker. It carries a `Receipt`, and is answered by a
`Heartbeat`. Whatever a receipt has not confirmed is sent again.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from elastic.events import Kind
from elastic.protocol.membership import Rules, WorkerStatus
from elastic.protocol.pings import PingResult
from elastic.protocol.records import CheckpointId, StepMark, StepRecord

if TYPE_CHECKING:
    from elastic.config import Config


# From the supervisor


@dataclass(frozen=True, kw_only=True)
class EvaluationSpec:
    """The weights that an evaluation alone scores. The driver has copied them into its folder."""

    origin: str
    """Where they came from, without credentials."""
    file: str | None
    """The name of a lone safetensors file. None for a checkpoint."""
    manifest: dict[str, Any] | None
    """None for a safetensors file."""


@dataclass(frozen=True, kw_only=True)
class ProfileSpec:
    """The workers take `warmup` steps, record the next `steps`, and end the launch."""

    warmup: int
    steps: int


@dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    """All that a worker starts from."""

    task: bytes
    """The pickled Task."""
    config: Config
    rules: Rules
    folder: str
    """The run's folder, with any credentials."""
    fit_id: str
    """Unique to the launch. The driver has written a file of that name for workers to find."""
    use_gpu: bool
    wait_for_callbacks: bool
    """Whether training waits after each evaluation until the callbacks have seen it."""
    resumes: bool
    directory: str
    """The driver's working directory."""
    import_path: tuple[str, ...]
    environment: dict[str, str | None]
    """Variables to put back as the user had them. None unsets one."""
    log_levels: dict[str, int]
    """The levels that the user has set in the driver, by logger."""
    evaluation: EvaluationSpec | None = None
    """With this, the workers only evaluate, and `folder` is one to throw away."""
    profile: ProfileSpec | None = None
    """With this, they take only a few steps, also in a folder to throw away."""

    @property
    def is_thrown_away(self) -> bool:
        return bool(self.evaluation or self.profile)

    @property
    def build_seed(self) -> int:
        """The seed under which the Task is set up, opens its data and makes its model."""
        manifest = self.evaluation and self.evaluation.manifest
        return int(manifest["settings"]["run.seed"]) if manifest else self.config.run.seed


@dataclass(frozen=True)
class Requests:
    """All that the supervisor currently asks of the workers, to be met at a step boundary."""

    number: int = 0
    """Rises with each change. A worker ignores a lower one."""
    stop: bool = False
    save: int = 0
    """The number of the open request for a checkpoint, or 0."""
    released: StepMark = field(default_factory=StepMark)
    """The last evaluated step that the callbacks have seen."""


@dataclass(frozen=True)
class Receipt:
    """What the supervisor has got so far."""

    published: StepMark = field(default_factory=StepMark)
    """The worker need not send these steps again, unless a new coordinator asks for them."""
    stored: StepMark = field(default_factory=StepMark)
    """These are in the run's folder, so the worker may forget them."""
    notes: int = 0
    """How many of this worker's notes are in the journal."""
    cursor: bytes = b""
    """For a worker that does not train: the newest `Heartbeat.cursor` of any other."""


# From a worker


@dataclass(frozen=True)
class BuildSummary:
    """What a worker has built. It must agree with the other workers', and with a checkpoint."""

    shape: dict[str, str]
    """A description of each parameter, buffer, optimizer and dataset."""
    hyperparameters: dict[str, float]
    total_steps: int
    """0 if it is not known."""
    hardware: str
    digests: dict[str, str] = field(default_factory=dict)
    """Of a sample of each dataset, of the initial weights, and of one loss and gradient."""
    knows_length: bool = True
    """False if a stream decides where the run ends, whatever `total_steps` says."""
    exporter: str = ""
    """The `export_model` that applies. Empty if neither the Task nor its model has a format."""


@dataclass(frozen=True, kw_only=True)
class CheckpointPart:
    """The files that one worker has written for a checkpoint, or why it could not."""

    name: CheckpointId
    lineage: int
    position: int
    """The worker's position in its replica."""
    request: int
    """The `Requests.save` that this checkpoint meets."""
    ends_generation: bool
    """No step follows in this generation: the run ends, or has too few workers."""
    ends_run: bool
    is_last_step: bool = False
    """The run has reached its full length, which for a stream nobody knew beforehand."""
    salvaged: bool = False
    """The run has failed, so this checkpoint replaces no older one."""
    owes_evaluation: bool = False
    """Its step's evaluation was due, and a resume makes up for it."""
    progress: dict[str, int | None] = field(default_factory=dict)
    """The fields of its step's `Progress` that follow from the data, for a later evaluation."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each file's size and checksum."""
    failure: str = ""
    pause_s: float = 0.0
    """How long training stood still for the checkpoint."""


@dataclass(frozen=True)
class WorkerEvent:
    """An event for the run's history, which only a worker could see."""

    kind: Kind
    message: str
    worker: int | None = None
    step: int | None = None
    """The sender's last finished step, where the history's may be another by then."""


@dataclass(frozen=True)
class StorageUnusable:
    """The sender cannot use the run's folder."""

    reason: str


@dataclass(frozen=True)
class MustLeave:
    """The sender asks to be drained."""

    reason: str
    with_node: bool = False


@dataclass(frozen=True)
class ScoresFile:
    """An evaluation alone or a profile is over, and this file of its folder has the result."""

    name: str
    sha256: str


Note = (
    BuildSummary
    | CheckpointPart
    | WorkerEvent
    | StorageUnusable
    | MustLeave
    | ScoresFile
    | PingResult
)
"""A message that the supervisor must get exactly once."""


@dataclass(frozen=True)
class Heartbeat:
    """A worker's answer to a poll."""

    status: WorkerStatus
    urgent: bool
    """The status has news that the coordinator should get at once."""
    requests: int
    """The number of the last `Requests` that the worker got."""
    lineage: int
    """The lineage of `records`."""
    records: list[StepRecord]
    notes: list[Note]
    cursor: bytes = b""
    """A recent step and the data's cursor after it, pickled, if the sender has a new one."""
