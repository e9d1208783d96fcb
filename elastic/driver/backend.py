"""What the supervisor needs of a cluster. `elastic.ray_backend.pool` provides it on Ray."""

from collections.abc import Callable
from typing import Protocol

from elastic.protocol.membership import (
    Assignment,
    CoordinatorSnapshot,
    Input,
)
from elastic.protocol.worker import Receipt, Requests, WorkerSpec
from elastic.status import RunStatus


class Backend(Protocol):
    """No call blocks. Answers are handed to `post`, from any thread; so is any exception."""

    use_gpu: bool
    embedded: bool
    """It is this one machine, and will never be more."""
    environment: dict[str, str | None]
    """See `WorkerSpec.environment`."""

    def start(self, spec: WorkerSpec, post: Callable[[object], None]) -> None:
        """From now on it also posts a `Drain` for each node that is about to go."""

    def spawn(self, workers: tuple[int, ...], avoid_nodes: frozenset[str]) -> None: ...

    def poll(self, worker: int, receipt: Receipt) -> None:
        """Answered by a `Report`, `Died` or `Unanswered`."""

    def tell(self, worker: int, message: Assignment | Requests) -> None: ...

    def kill(self, worker: int) -> None: ...

    def new_coordinator(self, incarnation: int, snapshot: CoordinatorSnapshot, now: float) -> None:
        """Ends the one before."""

    def decide(self, now: float, inputs: list[Input]) -> None:
        """Answered by a `Decision` or `CoordinatorLost`."""

    def shortage(self) -> str:
        """What a worker needs, and what the cluster has."""

    def show(self, status: RunStatus) -> None:
        """Pass it on to the cluster's metrics."""
