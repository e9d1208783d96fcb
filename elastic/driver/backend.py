"""What the supervisor needs of a cluster. Ray provides it, and `local_backend` does."""

from typing import Protocol

from elastic.protocol.driver import Post
from elastic.protocol.membership import Assignment, CoordinatorSnapshot, Input
from elastic.protocol.worker import Receipt, Requests, WorkerSpec
from elastic.status import RunStatus


class Backend(Protocol):
    """Hosts the workers and the coordinator.

    The supervisor's thread makes all calls, and none may block. Answers go to `post`, from any
    thread. So does a `Fail`, for an error that the backend did not expect.
    """

    use_gpu: bool
    embedded: bool
    """The cluster is this one machine, and will never be more."""
    environment: dict[str, str | None]
    """See `WorkerSpec.environment`."""
    hash_seed: int | None
    """The PYTHONHASHSEED of every worker. None if it is a random one, as in a local run."""

    def start(self, spec: WorkerSpec, post: Post) -> None:
        """Comes first. From then on the backend posts a `Drain` for each node that is to go."""

    def spawn(self, workers: tuple[int, ...], avoid_nodes: frozenset[str]) -> None:
        """Start workers with these ids, as soon as there is room."""

    def poll(self, worker: int, receipt: Receipt) -> None:
        """The answer is a `Heartbeat`, `Died` or `Unanswered`."""

    def tell(self, worker: int, message: Assignment | Requests) -> None:
        """The message may be lost: a later heartbeat shows that."""

    def kill(self, worker: int) -> None: ...

    def new_coordinator(self, incarnation: int, snapshot: CoordinatorSnapshot, now: float) -> None:
        """Start a coordinator, and end the one before."""

    def decide(self, now: float, inputs: list[Input]) -> None:
        """The answer is a `Decision` or `CoordinatorLost`."""

    def shortage(self) -> str:
        """Sentences that say what a worker needs, and what the cluster has."""

    def show(self, status: RunStatus) -> None:
        """Pass the status on to the cluster's metrics."""
