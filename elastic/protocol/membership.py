"""What the coordinator's state machine hears and says. The supervisor relays all of it.

A `WorkerStatus` and an `Assignment` each say all that currently holds, not what changed. So a
message that is lost, late or repeated does no harm: the next one puts things right.
"""

import math
import pickle
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from elastic.events import Kind
from elastic.protocol.copies import Loan, Recovery, ShardCopy
from elastic.protocol.disputes import LOOK_BACK_CHECKS, Dispute, Hearing, Testimony
from elastic.protocol.pings import Ping, PingResult
from elastic.protocol.records import CheckpointId
from elastic.protocol.states import Directive, LifecycleState, Phase


@dataclass(frozen=True)
class Member:
    """A worker, as its peers need to know it."""

    id: int
    """A worker with a lower id is older."""
    node: str
    address: str
    port: int
    """The port of the store that the worker hosts."""


@dataclass(frozen=True)
class Replica:
    """Workers that hold one copy of the model between them. It ends if any of them goes."""

    id: int
    members: tuple[Member, ...]

    def position(self, worker: int) -> int:
        return [member.id for member in self.members].index(worker)


@dataclass(frozen=True)
class Plan:
    """The membership of one generation."""

    generation: int
    replicas: tuple[Replica, ...]
    """In rank order."""
    holders: frozenset[int]
    """The ids of the replicas that have the state. If none has, the first restores it."""
    lineage: int
    """The generation that last restored the state. Steps of an older lineage are void."""
    train: bool
    """False with too few workers: the members only bring the state up to date, and save it."""
    checkpoint: str | None = None
    """What to restore from, or None for the seed."""
    recovery: Recovery | None = None
    """Copies in memory to restore from, in place of either."""
    hearing: Hearing | None = None
    verifies: bool = True
    """False once `faults.verify_every_steps` has proved useless."""

    @property
    def members(self) -> list[Member]:
        return [member for replica in self.replicas for member in replica.members]

    def is_current(self, replica: Replica, status: "WorkerStatus") -> bool:
        """Whether this member has the plan's state. After sitting out a plan, it has not."""
        kept = replica.id in self.holders and status.holds is not None
        return kept or status.holds == self.generation

    def __reduce__(self) -> tuple[Any, ...]:
        """Every member gets the same plan, so it is pickled once and not once for each."""
        return _unpack_plan, (self._packed,)

    @cached_property
    def _packed(self) -> bytes:
        return pickle.dumps([getattr(self, each.name) for each in fields(self)])


def _unpack_plan(packed: bytes) -> Plan:
    return Plan(*pickle.loads(packed))


@dataclass(frozen=True)
class Assignment:
    """All that the coordinator wants of one worker."""

    number: int = 0
    """Rises with each assignment to this worker, which ignores a lower one."""
    replica: Replica | None = None
    plan: Plan | None = None
    """The last plan of which the replica was a member."""
    directive: Directive = Directive.RUN
    ending: bool = False
    """The run has failed. The worker leaves all its groups, and says if its state is `intact`."""
    save_as: int = 0
    """While `ending`: save that state, alone, as a checkpoint of this generation."""
    loans: tuple[Loan, ...] = ()
    """The last copies that the worker was asked to send. It sends each once."""

    def is_in(self, replica_id: int) -> bool:
        return self.replica is not None and self.replica.id == replica_id

    @property
    def aborts(self) -> bool:
        """Whether the worker must leave its generation at once."""
        return self.plan is None or self.directive == Directive.ABORT


@dataclass(frozen=True)
class WorkerStatus:
    """All that the coordinator needs to know of one worker, as that worker sees it."""

    worker: int
    node: str = ""
    address: str = ""
    port: int | None = None
    """The port of the worker's store, which it opens as the last step of booting."""
    pid: int = 0
    ping_port: int | None = None
    """A port that the worker holds from its start, and at which its kernel refuses connections."""

    # Its place in the run
    assignment: int = 0
    """The number of the last assignment that the worker got."""
    built: int | None = None
    """The replica whose part of the model the worker has built."""
    holds: int | None = None
    """The generation in which the worker got the training state, or None if it has none."""
    left: int = 0
    """The last generation that the worker has left. Its state stands still until the next."""
    step: int = 0
    """The last finished step."""
    scored: tuple[int, int] = (0, 0)
    """In an evaluation alone: how many micro-batches are scored, of how many."""
    share: float = 0.0
    """The replica's part of a step's micro-batches."""
    proven: bool = False
    """The worker has finished a step since it was last given the state."""
    saving: CheckpointId | None = None
    """The checkpoint that is being written, for which the worker must not be dismissed."""
    intact: bool | None = None
    """The answer to `Assignment.ending`: whether the state is exactly that of `step`."""
    synced: int = 0
    """The last value of `holds` that was not None."""
    copies: tuple[ShardCopy, ...] = ()
    testimony: Testimony | None = None

    # Evidence for the failure detector
    phase: Phase = "boot"
    phase_s: float = 0.0
    reading: bool = False
    """The worker is on a long way through its data, and gets on. Then `phase_s` restarts."""
    collectives: int = 0
    """How many collectives the worker has entered on its mesh."""
    unreachable: tuple[int, ...] = ()
    """Peers that the worker waits for, and cannot connect to."""
    stack: str = ""
    """The training thread's stack, once that has been in one phase for long."""

    # What went wrong
    broken: str = ""
    """Why the worker left generation `left` in the middle of a step."""
    orphaned: int | None = None
    """A replica in which the worker lost touch with a sibling."""
    orphaned_by: str = ""
    """The backend's error when that happened."""
    fatal: str = ""
    """A fault of the machine, after which the process is of no use."""
    error: tuple[str, str] | None = None
    """A fault of the user's: the name of an ElasticError, and its message."""


def lifecycle_state(
    assignment: Assignment, status: WorkerStatus | None, plan: Plan | None
) -> LifecycleState:
    """A worker's state, by its last assignment and status. `plan` is the current plan."""
    if status is None:
        return LifecycleState.PENDING
    if status.port is None:
        return LifecycleState.BOOTING
    if assignment.replica is None:
        return LifecycleState.UNASSIGNED
    if status.built != assignment.replica.id:
        return LifecycleState.BUILDING
    if not (plan and assignment.plan and assignment.plan.generation == plan.generation):
        return LifecycleState.READY
    if not plan.is_current(assignment.replica, status):
        return LifecycleState.SYNCING
    return LifecycleState.TRAINING


def is_stranded(assignment: Assignment, status: WorkerStatus | None) -> bool:
    """Whether a worker still holds on to a replica that has ended."""
    return status is not None and status.built is not None and not assignment.is_in(status.built)


@dataclass(frozen=True)
class Rules:
    """The part of the config by which the coordinator decides."""

    replica_size: int
    min_workers: int
    spares: int
    silence_timeout_s: float
    hang_timeout_s: float
    startup_timeout_s: float
    max_failures: int
    only_evaluates: bool = False
    """No state changes, so none is saved."""
    profiles: bool = False
    """Goes with `only_evaluates`: the workers do take steps, but nobody wants their state."""
    copies_to_memory: bool = False
    verify_every_steps: int = 0
    node_timeout_s: float = 1.0

    @property
    def look_back_steps(self) -> int:
        """How many steps before a dispute a faulty worker may have spoilt."""
        return LOOK_BACK_CHECKS * self.verify_every_steps

    @property
    def beat_s(self) -> float:
        """The longest time between two heartbeats of a worker."""
        return min(1.0, self.silence_timeout_s / 5)


@dataclass(frozen=True)
class Restore:
    """The newest whole checkpoint, or None if the run has never had one."""

    checkpoint: CheckpointId | None = None


@dataclass(frozen=True)
class End:
    """End the run. Without an error, it has stopped or finished.

    As an input, it asks the coordinator to have the last finished step saved first.
    """

    error: str | None = None
    """The name of an ElasticError."""
    message: str = ""
    starved: bool = False
    """The cause is a lack of workers."""


@dataclass
class CoordinatorState:
    """What the coordinator cannot learn from the workers. No field's value changes in place."""

    target: int
    """How many members the run aims at."""
    generation: int = 0
    plan: Plan | None = None
    last_plan: Plan | None = None
    """`plan`, which stays here while there is none, unless its state is not trusted."""
    directive: Directive = Directive.RUN
    next_worker: int = 0
    next_replica: int = 0
    next_ping: int = 0
    began: bool = False
    """Whether there has been a plan since the launch."""
    trained: bool = False
    """Whether a step has been finished since the launch."""
    veterans: frozenset[int] = frozenset()
    """The plan's replicas that have finished a step. Beside them, the others are joiners."""
    waiting_since: float | None = None
    """Since when there have been too few workers to train."""

    # Failures
    highest_step: int = 0
    most_scored: int = 0
    failures: int = 0
    """How many failures there were since `highest_step` or `most_scored` last rose."""
    failed_at: float = -math.inf
    cause: str = "a worker was lost"
    """What the last failure was, for the message with which the run gives up."""
    judged: int = 0
    """The last generation whose abort has been counted, or excused."""
    excused: frozenset[int] = frozenset()
    """The plan's replicas that have lost a drained worker, which counts as no failure."""
    retried: frozenset[int] = frozenset()
    """The joiners beside which the group has broken once, with nobody lost."""
    quarantines: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each node that was cut off, when its last quarantine ends, and how long that lasts."""

    # Newcomers that fail
    strikes: int = 0
    """How many waves of them were lost since one last became a veteran."""
    struck_at: float = -math.inf
    spawn_at: float = -math.inf
    """No worker is asked for before this time."""
    bans: dict[str, float] = field(default_factory=dict)
    """Until when each of these nodes gets no new worker."""
    warned: frozenset[str] = frozenset()
    """The kinds of loss that have had their warning, since `strikes` was last 0."""

    # Checkpoints
    restore: Restore | None = Restore()
    """What the next lineage starts from. None while that is not known."""
    finding: bool = False
    """It is being looked for."""
    saved_step: int = 0
    saved: int = 0
    """The last generation that ended with a whole checkpoint."""
    resave: int = 0
    """The last generation whose final checkpoint is to be tried again."""
    committing: int = 0
    """The step of the last `Committing`."""
    failed_recoveries: int = 0
    """Plans in a row that could not fetch their copies, though no worker was lost."""

    # Wrong numbers
    dispute: Dispute | None = None
    verifies: bool = True
    offences: dict[str, int] = field(default_factory=dict)
    """How many verdicts have gone against each node."""
    first_step: int = 0
    """The step from which the launch began."""
    trusted_step: int = 0
    """No verdict goes back beyond the newest checkpoint up to this step, which is kept."""
    distrusts_after: int | None = None
    """Checkpoints after this step are to be removed, and then the newest restored."""

    # Leaving and ending
    leaving: frozenset[int] = frozenset()
    """The workers that are being drained."""
    drained_nodes: frozenset[str] = frozenset()
    stopping: bool = False
    failure: End | None = None
    """Why the run must end, once its last finished step is saved."""


# The coordinator's inputs, beside WorkerStatus


@dataclass(frozen=True)
class Died:
    """The backend knows that this worker's process is gone."""

    worker: int
    reason: str


@dataclass(frozen=True)
class Unanswered:
    """A poll failed, though the worker may be alive."""

    worker: int


@dataclass(frozen=True)
class Overdue:
    """More than a beat has passed since this worker's last heartbeat."""

    worker: int


@dataclass(frozen=True)
class Refuse:
    """The supervisor found this worker unfit to join."""

    worker: int
    error: str
    """The name of the ElasticError to raise, if the run has not begun."""
    reason: str


@dataclass(frozen=True)
class Drain:
    """These workers, and all on these nodes, are to leave at a step boundary."""

    workers: frozenset[int] = frozenset()
    nodes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Scale:
    """Aim at this many members."""

    workers: int


@dataclass(frozen=True)
class Saved:
    """A checkpoint of this step is whole."""

    step: int
    ended: int = 0
    """The generation that ended with it, if one did."""


@dataclass(frozen=True)
class Committing:
    """The latest checkpoint that lacks only its manifest is of this step. 0 if there is none."""

    step: int


@dataclass(frozen=True)
class Resave:
    """The checkpoint with which this generation ended has failed, and is still wanted."""

    generation: int


@dataclass(frozen=True)
class Stop:
    """Save at the next step boundary, and end the run."""


AboutWorkers = WorkerStatus | Died | Unanswered | Overdue | PingResult | Refuse
Input = AboutWorkers | Drain | Scale | Saved | Committing | Resave | Restore | Stop | End


# The coordinator's commands, which the supervisor carries out


@dataclass(frozen=True)
class Spawn:
    workers: tuple[int, ...]
    avoid_nodes: frozenset[str]


@dataclass(frozen=True)
class Kill:
    worker: int


@dataclass(frozen=True)
class Tell:
    worker: int
    assignment: Assignment


@dataclass(frozen=True)
class SendPing:
    """Try it from the coordinator, and from these workers. Each may give a `PingResult`."""

    ping: Ping
    witnesses: tuple[int, ...]


@dataclass(frozen=True)
class Notice:
    """Add an event to the run's history."""

    kind: Kind
    message: str
    worker: int | None = None
    node: str | None = None
    workers: int | None = None
    step: int | None = None
    """The last finished step, where that may not be published yet."""


@dataclass(frozen=True)
class FindCheckpoint:
    """No worker has the state. The answer is a `Restore`."""

    up_to: int | None = None
    """First remove the checkpoints after this step."""
    may_restart: bool = False
    """If that leaves none, the seed will do."""


@dataclass(frozen=True)
class SaveNow:
    """Ask for a checkpoint at the next step boundary."""


Command = Spawn | Kill | Tell | SendPing | Notice | FindCheckpoint | SaveNow | End


@dataclass
class CoordinatorSnapshot:
    """All that a new coordinator starts from. It is part of the journal."""

    state: CoordinatorState
    assignments: dict[int, Assignment] = field(default_factory=dict)
    """The last assignment of each living worker."""
    statuses: dict[int, WorkerStatus] = field(default_factory=dict)

    def note(self, inputs: list[Input], commands: list[Command], state: CoordinatorState) -> None:
        """Take in a decision."""
        self.state = state
        for item in inputs:
            if isinstance(item, WorkerStatus) and item.worker in self.assignments:
                self.statuses[item.worker] = item
        for command in commands:
            if isinstance(command, Spawn):
                self.assignments |= dict.fromkeys(command.workers, Assignment())
            elif isinstance(command, Tell):
                self.assignments[command.worker] = command.assignment
            elif isinstance(command, Kill):
                del self.assignments[command.worker]
                self.statuses.pop(command.worker, None)
