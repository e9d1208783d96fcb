"""The `RunStatus` that users see, from what the driver knows."""

from dataclasses import replace
from typing import Any

from elastic.driver.compatibility import Compatibility
from elastic.driver.publisher import Publisher
from elastic.protocol.membership import CoordinatorSnapshot, WorkerStatus, lifecycle_state
from elastic.protocol.states import LifecycleState
from elastic.status import RunState, RunStatus, WorkerInfo, WorkerState

_SHOWN_AS: dict[LifecycleState, WorkerState] = {
    LifecycleState.PENDING: "pending",
    LifecycleState.BOOTING: "starting",
    LifecycleState.UNASSIGNED: "spare",
    LifecycleState.BUILDING: "starting",
    LifecycleState.READY: "spare",
    LifecycleState.SYNCING: "starting",
    LifecycleState.TRAINING: "training",
}


class StatusBoard:
    """The supervisor replaces `status` whole, so that other threads can read it without a lock."""

    def __init__(
        self, snapshot: CoordinatorSnapshot, publisher: Publisher, compatibility: Compatibility
    ) -> None:
        self._snapshot = snapshot
        self._publisher = publisher
        self._compatibility = compatibility
        self._waiting_for = ""
        self.status = self._current(stopping=False)

    @property
    def is_at_rest(self) -> bool:
        """Whether the run lacks the workers to train."""
        return self.status.state in ("starting", "waiting")

    def update(self, stopping: bool, waiting_for: str = "") -> None:
        """Follow a decision of the coordinator. `waiting_for` stays until training goes on."""
        self._waiting_for = waiting_for or self._waiting_for
        if self._run_state(stopping) == "training":
            self._waiting_for = ""
        self.status = self._current(stopping)

    def update_figures(self) -> None:
        """Follow published steps. Unlike `update`, it does no work for each worker."""
        self.status = replace(self.status, **self._figures())

    def _current(self, stopping: bool) -> RunStatus:
        run_state = self._run_state(stopping)
        at_rest = run_state in ("starting", "waiting")
        return RunStatus(
            state=run_state,
            waiting_for=self._waiting_for or ("workers to start" if at_rest else ""),
            generation=self._snapshot.state.generation,
            target_workers=self._snapshot.state.target,
            workers=worker_infos(self._snapshot),
            **self._figures(),
        )

    def _run_state(self, stopping: bool) -> RunState:
        state = self._snapshot.state
        if stopping:
            return "stopping"
        if state.plan and state.plan.train:
            return "training"
        return "waiting" if state.began or self._waiting_for else "starting"

    def _figures(self) -> dict[str, Any]:
        meter = self._publisher.meter
        summary = self._compatibility.summary
        return {
            "step": self._publisher.step,
            "total_steps": summary.total_steps if summary else 0,
            "loss": meter.loss,
            "samples_per_s": meter.samples_per_s,
            "stall_s": meter.stall_s,
            "goodput": meter.goodput,
        }


def worker_infos(snapshot: CoordinatorSnapshot) -> tuple[WorkerInfo, ...]:
    plan = snapshot.state.plan
    members = {member.id for member in plan.members} if plan else set()

    def info(number: int) -> WorkerInfo:
        status = snapshot.statuses.get(number)
        shown = _SHOWN_AS[lifecycle_state(snapshot.assignments[number], status, plan)]
        if status and number in snapshot.state.leaving:
            shown = "leaving"
        elif shown == "spare" and number in members:
            shown = "starting"  # its replica has just ended, and the plan still lists it
        status = status or WorkerStatus(number)
        return WorkerInfo(number, shown, status.node, status.address, status.pid, status.share)

    return tuple(map(info, sorted(snapshot.assignments)))
