"""What the supervisor needs of a cluster. `actors.pool` provides it on Ray."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from elastic.membership.messages import Command, Input, Memory, Order, Recall
from elastic.status import RunStatus
from elastic.worker.messages import Job, Receipt, Requests


@dataclass(frozen=True)
class Decision:
    incarnation: int
    commands: list[Command]
    memory: Memory


@dataclass(frozen=True)
class CoordinatorLost:
    incarnation: int
    reason: str


class Cluster(Protocol):
    """No call blocks. Answers are handed to `post`, from any thread; so is any exception."""

    use_gpu: bool
    embedded: bool
    """It is this one machine, and will never be more."""
    environment: dict[str, str | None]
    """See `Job.environment`."""

    def start(self, job: Job, post: Callable[[object], None]) -> None:
        """From now on it also posts a `Drain` for each node that is about to go."""

    def spawn(self, workers: tuple[int, ...], avoid_nodes: frozenset[str]) -> None: ...

    def poll(self, worker: int, receipt: Receipt) -> None:
        """Answered by a `Report`, `Died` or `Unanswered`."""

    def tell(self, worker: int, message: Order | Requests) -> None: ...

    def kill(self, worker: int) -> None: ...

    def new_coordinator(self, incarnation: int, recall: Recall, now: float) -> None:
        """Ends the one before."""

    def decide(self, now: float, inputs: list[Input]) -> None:
        """Answered by a `Decision` or `CoordinatorLost`."""

    def shortage(self) -> str:
        """What a worker needs, and what the cluster has."""

    def show(self, status: RunStatus) -> None:
        """Pass it on to the cluster's metrics."""
