"""What workers, the coordinator and the driver tell each other.

A `WorkerStatus` and an `Assignment` each say all that currently holds, not what changed. So a
message that is lost, late or repeated does no harm: the next one puts things right.
"""

import pickle
from dataclasses import dataclass, field, fields
from enum import IntEnum
from functools import cached_property
from typing import Any

from elastic.events import Kind


@dataclass(frozen=True)
class Member:
    id: int
    """A lower one is older."""
    node: str
    address: str
    port: int
    """Of the store that it hosts."""


@dataclass(frozen=True)
class Replica:
    """Workers that hold one copy of the model between them. It ends with the first of them."""

    id: int
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Plan:
    generation: int
    replicas: tuple[Replica, ...]
    holders: frozenset[int]
    """The replicas that have the state. If none, the first restores it."""
    lineage: int
    """The generation that last restored the state. Steps of an older line are void."""
    train: bool
    """If false: bring the state up to date, save it, and wait."""
    checkpoint: str | None = None
    """What to restore from, or None for the seed. The driver fills it in."""

    @property
    def members(self) -> list[Member]:
        return [member for replica in self.replicas for member in replica.members]

    def is_current(self, replica: Replica, status: "WorkerStatus") -> bool:
        """Whether this member has the plan's state. One that sat out a plan has a stale one."""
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


class Directive(IntEnum):
    RUN = 0
    PAUSE = 1
    """End the generation at the next step boundary."""
    ABORT = 2
    """End it now."""


@dataclass(frozen=True)
class Assignment:
    number: int = 0
    """Rises with each order to this worker, which ignores a lower one."""
    replica: Replica | None = None
    plan: Plan | None = None
    directive: Directive = Directive.RUN


@dataclass(frozen=True)
class WorkerStatus:
    worker: int
    node: str = ""
    address: str = ""
    port: int = 0
    """0 until it has booted."""
    pid: int = 0
    assignment: int = 0
    """The number of the last order that it got."""
    built: int | None = None
    """The replica whose part of the model it has built."""
    left: int = 0
    """The last generation that it has left. Its state stands still until the next plan."""
    holds: int | None = None
    """The generation in which it got the state, or None without one."""
    step: int = 0
    share: float = 0.0
    saving: bool = False
    broken: str = ""
    """Why it left that generation in mid-step."""
    orphaned: int | None = None
    """A replica in which it lost touch with a sibling."""
    orphaned_by: str = ""
    """What the backend said then."""
    phase: str = "boot"
    phase_s: float = 0.0
    collectives: int = 0
    unreachable: tuple[int, ...] = ()
    stack: str = ""
    """Where it is, once it has been in one phase for long."""
    fatal: str = ""
    """A fault of the machine, after which the process is of no use."""
    error: tuple[str, str] | None = None
    """A fault of the user's: the name of an ElasticError, and its message."""


@dataclass(frozen=True)
class Rules:
    replica_size: int
    min_workers: int
    spares: int
    silence_timeout_s: float
    hang_timeout_s: float
    startup_timeout_s: float
    max_failures: int

    @property
    def beat_s(self) -> float:
        """How often a worker reports, at least."""
        return min(1.0, self.silence_timeout_s / 5)


@dataclass
class CoordinatorState:
    """What the coordinator cannot learn from the workers. The driver keeps a copy."""

    target: int
    generation: int = 0
    began: bool = False
    plan: Plan | None = None
    directive: Directive = Directive.RUN
    next_worker: int = 0
    next_replica: int = 0
    highest_step: int = 0
    failures: int = 0
    """Since `highest_step` last rose."""
    saved: int = 0
    """The last generation that ended with a whole checkpoint."""
    resave: int = 0
    """The last generation whose parting save is to be tried again."""
    stopping: bool = False
    leaving: frozenset[int] = frozenset()
    drained_nodes: frozenset[str] = frozenset()


# Inputs of the coordinator, beside Status.


@dataclass(frozen=True)
class Died:
    worker: int
    reason: str


@dataclass(frozen=True)
class Unanswered:
    """A poll failed, though the worker may be alive."""

    worker: int


@dataclass(frozen=True)
class Refuse:
    """The driver found this worker unfit."""

    worker: int
    reason: str


@dataclass(frozen=True)
class Drain:
    workers: frozenset[int] = frozenset()
    nodes: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Scale:
    workers: int


@dataclass(frozen=True)
class Saved:
    """The checkpoint with which this generation ended is whole."""

    generation: int


@dataclass(frozen=True)
class Resave:
    """The checkpoint with which this generation ended has failed, and is wanted still."""

    generation: int


@dataclass(frozen=True)
class Stop:
    pass


Input = WorkerStatus | Died | Unanswered | Refuse | Drain | Scale | Saved | Resave | Stop


# Its commands, which the driver carries out.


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
    kind: Kind
    message: str
    worker: int | None = None
    node: str | None = None
    workers: int | None = None


@dataclass(frozen=True)
class End:
    """Nothing more can be done. Without an error, a stop found no state to save."""

    error: str | None = None
    """The name of an ElasticError."""
    message: str = ""
    starved: bool = False


Command = Spawn | Kill | Tell | Notice | End


@dataclass
class CoordinatorSnapshot:
    """All that a new coordinator starts from."""

    state: CoordinatorState
    assignments: dict[int, Assignment] = field(default_factory=dict)
    """One for each living worker."""
    statuses: dict[int, WorkerStatus] = field(default_factory=dict)

    def note(self, inputs: list[Input], commands: list[Command], state: CoordinatorState) -> None:
        """Only a decision that reached the driver counts; a lost one is simply made again."""
        self.state = state
        self.statuses |= {
            i.worker: i
            for i in inputs
            if isinstance(i, WorkerStatus) and i.worker in self.assignments
        }
        for command in commands:
            if isinstance(command, Spawn):
                self.assignments |= dict.fromkeys(command.workers, Assignment())
            elif isinstance(command, Tell):
                self.assignments[command.worker] = command.assignment
            elif isinstance(command, Kill):
                del self.assignments[command.worker]
                self.statuses.pop(command.worker, None)


@dataclass(frozen=True)
class Decision:
    incarnation: int
    commands: list[Command]
    state: CoordinatorState


@dataclass(frozen=True)
class CoordinatorLost:
    incarnation: int
    reason: str
