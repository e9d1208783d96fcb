"""What the supervisor needs of a cluster. Ray provides it, and so does a local run."""

from collections.abc import Collection
from typing import Protocol

from elastic.membership.journal import Store
from elastic.protocol.inbox import Post
from elastic.protocol.membership import Assignment, WorkerStatus
from elastic.protocol.pings import Ping
from elastic.protocol.worker import Receipt, Requests, WorkerSpec
from elastic.status import RunStatus


class Backend(Protocol):
    """Hosts the workers, which outlive any one coordinator.

    The supervisor's thread makes all calls, and none may wait for a worker. Answers go to `post`,
    from any thread. So does a `Fail`, for an error that the backend did not expect.
    """

    store: Store
    node: str
    """The coordinator's own."""
    embedded: bool
    """The cluster is this one machine, and ends with the driver."""

    def start(self, spec: WorkerSpec, post: Post, workers: Collection[int]) -> set[int]:
        """Comes first. Takes over those of `workers` that exist and returns them; ends all others.

        From then on the backend posts a `Drain` for each node that is to go.
        """

    def spawn(self, workers: tuple[int, ...], avoid_nodes: frozenset[str]) -> None:
        """Start workers with these ids, as soon as there is room."""

    def poll(self, worker: int, receipt: Receipt) -> None:
        """The answer is a `Heartbeat`, `Died` or `Unanswered`."""

    def tell(self, worker: int, message: Assignment | Requests | Ping) -> None:
        """The message may be lost: a later heartbeat shows that."""

    def ping(self, ping: Ping) -> None:
        """Try it from the coordinator's node. The answer is a `PingResult`, or none."""

    def kill(self, worker: int) -> None: ...

    def locate(self, status: WorkerStatus) -> None:
        """The first status that this coordinator has got from a worker."""

    def shortage(self) -> str:
        """Sentences that say what a worker needs, and what the cluster has."""

    def show(self, status: RunStatus) -> None:
        """Pass the status on to the cluster's metrics."""
