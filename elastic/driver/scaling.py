"""Changes of size that the user, the scaling policy or the backend asks for."""

from collections.abc import Iterable

from elastic.config import Config
from elastic.driver.coordinator_channel import CoordinatorChannel
from elastic.driver.publisher import Publisher
from elastic.membership.scaling_policy import EfficientPolicy
from elastic.protocol.membership import Drain, Scale
from elastic.protocol.records import StepRecord
from elastic.status import WorkerInfo


class Scaling:
    """Passes each request on to the coordinator, and announces it as an event."""

    def __init__(
        self, config: Config, coordinator: CoordinatorChannel, publisher: Publisher
    ) -> None:
        self._coordinator = coordinator
        self._publisher = publisher
        self._policy: EfficientPolicy | None = None
        if config.scaling.policy == "efficient":
            self._policy = EfficientPolicy(
                config.min_workers,
                config.max_workers,
                config.mesh.size,
                config.scaling.min_efficiency,
            )

    def observe(self, record: StepRecord, now: float) -> None:
        """Show the policy a published step, and follow its advice."""
        if self._policy is None:
            return
        if size := self._policy.observe(record.row["workers"], record.samples, record.seconds, now):
            self._scale(size, "by scaling.policy")

    def scale_on_request(self, workers: int) -> None:
        self._policy = None  # the user's choice stands for the rest of the run
        self._scale(workers, "on request")

    def drain(self, drain: Drain, workers: Iterable[WorkerInfo]) -> None:
        """A drained node gets an event only if it has one of `workers`."""
        self._coordinator.add(drain)
        for node in sorted(drain.nodes & {worker.node for worker in workers}):
            self._publisher.emit("drain", f"Node {node[:12]} is being drained", node=node)
        for worker in sorted(drain.workers):
            self._publisher.emit("drain", f"Worker {worker} is being drained", worker=worker)

    def _scale(self, workers: int, why: str) -> None:
        self._coordinator.add(Scale(workers))
        message = f"Going to {workers} worker{'s' * (workers != 1)}, {why}"
        self._publisher.emit("scale", message, workers=workers)
