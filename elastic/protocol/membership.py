"""What the coordinator hears and says. The driver relays all of it.

A `WorkerStatus` and an `Assignment` each say all that currently holds, not what changed. So a
message that is lost, late or repeated does no harm: the next one puts things right.
"""

import pickle
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any

from elastic.events import Kind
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
    """What to restore from, or None for the seed. The driver fills it in."""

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
    share: float = 0.0
    """The replica's part of a step's micro-batches."""
    saving: bool = False
    """A checkpoint is being written, so the worker must not be dismissed."""

    # Evidence for the failure detector
    phase: Phase = "boot"
    phase_s: float = 0.0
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

    @property
    def beat_s(self) -> float:
        """The longest time between two heartbeats of a worker."""
        return min(1.0, self.silence_timeout_s / 5)


@dataclass
class CoordinatorState:
    """What the coordinator cannot learn from the workers. The driver keeps a copy."""

    target: int
    """How many members the run aims at."""
    generation: int = 0
    began: bool = False
    """Whether there has been a plan in this `fit()`."""
    plan: Plan | None = None
    directive: Directive = Directive.RUN
    next_worker: int = 0
    next_replica: int = 0
    highest_step: int = 0
    failures: int = 0
    """How many failures there were since `highest_step` last rose."""
    saved: int = 0
    """The last generation that ended with a whole checkpoint."""
    resave: int = 0
    """The last generation whose final checkpoint is to be tried again."""
    stopping: bool = False
    leaving: frozenset[int] = frozenset()
    """The workers that are being drained."""
    drained_nodes: frozenset[str] = frozenset()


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
class Refuse:
    """The driver found this worker unfit to join."""

    worker: int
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
    """The checkpoint with which this generation ended is whole."""

    generation: int


@dataclass(frozen=True)
class Resave:
    """The checkpoint with which this generation ended has failed, and is still wanted."""

    generation: int


@dataclass(frozen=True)
class Stop:
    """Save at the next step boundary, and end the run."""


Input = WorkerStatus | Died | Unanswered | Refuse | Drain | Scale | Saved | Resave | Stop


# The coordinator's commands, which the driver carries out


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
class Notice:
    """Add an event to the run's history."""

    kind: Kind
    message: str
    worker: int | None = None
    node: str | None = None
    workers: int | None = None


@dataclass(frozen=True)
class End:
    """End the run. Without an error, a stop has found no state to save."""

    error: str | None = None
    """The name of an ElasticError."""
    message: str = ""
    starved: bool = False
    """The cause is a lack of workers."""


Command = Spawn | Kill | Tell | Notice | End


# Between the driver and the coordinator's host


@dataclass(frozen=True)
class Decision:
    """The coordinator's answer to one batch of inputs."""

    incarnation: int
    """Counts the coordinators, so that a replaced one's answer is ignored."""
    commands: list[Command]
    state: CoordinatorState


@dataclass(frozen=True)
class CoordinatorLost:
    incarnation: int
    reason: str


@dataclass
class CoordinatorSnapshot:
    """All that a new coordinator starts from. The driver keeps it."""

    state: CoordinatorState
    assignments: dict[int, Assignment] = field(default_factory=dict)
    """The last assignment of each living worker."""
    statuses: dict[int, WorkerStatus] = field(default_factory=dict)

    def note(self, inputs: list[Input], commands: list[Command], state: CoordinatorState) -> None:
        """Take in a decision. Only one that reached the driver counts; a lost one is made again."""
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
