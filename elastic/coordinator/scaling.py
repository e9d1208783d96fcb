"""Changes of size that the user, the scaling policy or the backend asks for."""

from collections.abc import Iterable

from elastic.config import Config
from elastic.coordinator.decisions import Decisions
from elastic.coordinator.launch import RunRecord
from elastic.coordinator.publisher import Publisher
from elastic.membership.scaling_policy import EfficientPolicy
from elastic.protocol.membership import Drain, Scale
from elastic.protocol.records import StepRecord
from elastic.status import WorkerInfo


class Scaling:
    """Passes each request on to the state machine, and announces it as an event."""

    def __init__(
        self, config: Config, record: RunRecord, decisions: Decisions, publisher: Publisher
    ) -> None:
        self._record = record
        self._decisions = decisions
        self._publisher = publisher
        self._policy: EfficientPolicy | None = None
        if config.scaling.policy == "efficient":
            self._policy = EfficientPolicy(
                config.min_workers,
                config.max_workers,
                config.mesh.size,
                config.scaling.min_efficiency,
            )
            # A new coordinator measures anew, from the size with which a policy begins.
            if not record.policy_overruled and decisions.state.target != config.max_workers:
                self._scale(config.max_workers, "by scaling.policy")

    def observe(self, record: StepRecord, now: float) -> None:
        """Show the policy a published step, and follow its advice."""
        if self._policy is None or self._record.policy_overruled:
            return
        if size := self._policy.observe(record.row["workers"], record.samples, record.seconds, now):
            self._scale(size, "by scaling.policy")

    def scale_on_request(self, workers: int) -> None:
        self._record.policy_overruled = True
        self._scale(workers, "on request")

    def drain(self, drain: Drain, workers: Iterable[WorkerInfo], reason: str = "") -> None:
        """A drained node gets an event only if it has one of `workers`."""
        state = self._decisions.state
        self._decisions.add(drain)
        why = f": {reason}" if reason else ""
        for node in sorted(drain.nodes & {each.node for each in workers} - state.drained_nodes):
            self._publisher.emit("drain", f"Node {node[:12]} is being drained{why}", node=node)
        for worker in sorted(drain.workers - state.leaving):
            self._publisher.emit("drain", f"Worker {worker} is being drained{why}", worker=worker)

    def _scale(self, workers: int, why: str) -> None:
        self._decisions.add(Scale(workers))
        message = f"Going to {workers} worker{'s' * (workers != 1)}, {why}"
        self._publisher.emit("scale", message, workers=workers)
