"""What a run's first coordinator starts from, and what each leaves to the next."""

from dataclasses import dataclass, field
from typing import Any

from elastic.config import Config
from elastic.coordinator.compatibility import Compatibility
from elastic.events import Event
from elastic.membership.journal import Journal
from elastic.protocol.driver import Cursor, Driver
from elastic.protocol.inbox import CheckpointOutcome
from elastic.protocol.membership import (
    Assignment,
    CoordinatorSnapshot,
    CoordinatorState,
    End,
    Restore,
)
from elastic.protocol.records import CheckpointId, StepMark
from elastic.protocol.worker import CheckpointPart, ScoresFile, WorkerSpec
from elastic.rundir.lease import Claim


@dataclass(kw_only=True)
class RunRecord:
    """The journal's record. A successor learns all else from the workers and the folder."""

    snapshot: CoordinatorSnapshot
    now: float = 0.0
    """Seconds since the launch, without those in which no coordinator was running."""
    takeovers: int = 0
    """How many coordinators in a row have died young."""
    notes: dict[int, int] = field(default_factory=dict)
    """How many each worker has sent."""
    policy_overruled: bool = False
    end: End | None = None

    # The history
    published: int
    stored: StepMark
    """The workers keep the records of all later steps. Its lineage is the current one."""
    is_rewound: bool = False
    """Whether the folder holds no row of an older lineage after `stored`."""
    rows: list[dict[str, Any]] = field(default_factory=list)
    """Those after `stored` that lead up to a checkpoint, which may outlive all their workers."""
    span_step: int = 0
    """The step at which the lineage began."""
    is_distrusted: bool = False
    """The lineage is about to end because its numbers may be wrong."""
    warned: set[str] = field(default_factory=set)
    last_step: int = 0
    """The run's full length, once the workers have reached it."""
    stall_s: float = 0.0
    useful_s: float = 0.0

    # Events
    events: list[Event] = field(default_factory=list)
    """The launch's newest: those that the folder or the callbacks still lack."""
    first_event: int = 0
    """How many came before those."""
    stored_events: int = 0
    last_rewind: int = 0
    """How many events there were up to the last one after which steps may repeat."""

    # The driver
    driver: Driver
    has_driver: bool = True
    steered: int = 0
    served: Cursor
    evaluated: StepMark = field(default_factory=StepMark)
    """The last published step that has an evaluation."""
    released: StepMark = field(default_factory=StepMark)

    # Checkpoints
    newest: CheckpointId | None
    """The newest whole one."""
    stopped_at: int = 0
    """The last step of a run that lost it while it was stopping."""
    last_save: float = 0.0
    wants_save: bool = False
    final: CheckpointOutcome | None = None
    """The last outcome, if the workers stopped training with that checkpoint."""
    parts: dict[CheckpointId, dict[int, CheckpointPart]] = field(default_factory=dict)
    """Of each checkpoint that has no outcome yet, the parts that are in, by position."""

    # An evaluation alone
    scored: tuple[int, int] = (0, 0)
    """The members' newest `WorkerStatus.scored`."""
    scores: ScoresFile | None = None


RunJournal = Journal[RunRecord]


@dataclass(frozen=True, kw_only=True)
class Launch:
    """One start or resume of a run, as the driver has prepared it. It may outlive that driver."""

    spec: WorkerSpec
    recorded: Config
    """The config with its `task` section, for `config.yaml`."""
    compatibility: Compatibility
    driver: Driver
    resumed: CheckpointId | None
    """The driver has verified it."""
    damaged: frozenset[CheckpointId]
    """Newer ones that it found not to be whole."""
    last_generation: int
    events: list[Event]
    """What happened while the driver prepared the folder."""

    def claim(self, epoch: int, embedded: bool) -> Claim:
        driver = self.driver.process if embedded else None
        return Claim(self.spec.fit_id, epoch, driver, not embedded, self.spec.config.run.detached)

    def first_record(self) -> RunRecord:
        step = self.resumed.step if self.resumed else 0
        target = self.spec.config.max_workers
        workers = range(target + self.spec.rules.spares)
        state = CoordinatorState(
            target=target,
            generation=self.last_generation,
            highest_step=step,
            next_worker=len(workers),
            restore=Restore(self.resumed),
            saved_step=step,
            first_step=step,
            trusted_step=step,
        )
        return RunRecord(
            snapshot=CoordinatorSnapshot(state, dict.fromkeys(workers, Assignment())),
            published=step,
            stored=StepMark(0, step),
            events=list(self.events),
            warned={event.message for event in self.events if event.kind == "warning"},
            driver=self.driver,
            served=Cursor(0, step),
            newest=self.resumed,
        )
