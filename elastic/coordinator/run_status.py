"""The `RunStatus` that users see, from what the supervisor knows."""

from dataclasses import replace
from typing import Any

from elastic.coordinator.compatibility import Compatibility
from elastic.coordinator.launch import RunRecord
from elastic.coordinator.publisher import Publisher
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
_FIGURES = ("step", "loss", "samples_per_s", "stall_s", "goodput")


class StatusBoard:
    """The supervisor replaces `status` whole, so that other threads can read it without a lock."""

    def __init__(
        self,
        record: RunRecord,
        publisher: Publisher,
        compatibility: Compatibility,
        only_evaluates: bool,
    ) -> None:
        self._only_evaluates = only_evaluates
        self._record = record
        self._snapshot = record.snapshot
        self._publisher = publisher
        self._compatibility = compatibility
        self._waiting_for = ""
        self.status = self._current()
        self.version = 1
        """Rises when anything but the figures changes."""

    @property
    def is_at_rest(self) -> bool:
        """Whether the run lacks the workers to train."""
        return self._run_state() in ("starting", "waiting")

    def update(self, waiting_for: str = "") -> None:
        """Follow a decision. `waiting_for` stays until training goes on."""
        self._waiting_for = waiting_for or self._waiting_for
        if self._run_state() == "training":
            self._waiting_for = ""
        before = self.status
        self.status = self._current()
        figures = {name: getattr(self.status, name) for name in _FIGURES}
        self.version += replace(before, **figures) != self.status

    def update_figures(self) -> None:
        """Follow published steps. Unlike `update`, it does no work for each worker."""
        self.status = replace(self.status, **self._figures())

    def _current(self) -> RunStatus:
        run_state = self._run_state()
        waiting_for = self._waiting_for or ("workers to start" if self.is_at_rest else "")
        if run_state == "waiting" and self._snapshot.state.finding:
            waiting_for = "the newest checkpoint to be verified"
        if run_state == "training" and (waiting_for := self._awaited_callbacks() or self._reader()):
            run_state = "waiting"
        return RunStatus(
            state=run_state,
            waiting_for=waiting_for,
            generation=self._snapshot.state.generation,
            target_workers=self._snapshot.state.target,
            workers=worker_infos(self._snapshot),
            **self._figures(),
        )

    def _run_state(self) -> RunState:
        state = self._snapshot.state
        if state.stopping or state.failure or self._record.end:
            return "stopping"
        if state.plan and state.plan.train and not state.finding:
            return "training"
        return "waiting" if state.began or self._waiting_for else "starting"

    def _awaited_callbacks(self) -> str:
        record = self._record
        if record.has_driver or not record.driver.gates or record.released >= record.evaluated:
            return ""
        return (
            f"Waiting: the run has no driver, and its callbacks ({', '.join(record.driver.gates)}) "
            f"must see the evaluation of step {record.evaluated.step}. Call fit() again, or go on "
            "without them with `elastic attach`."
        )

    def _reader(self) -> str:
        for number, status in self._snapshot.statuses.items():
            if status.reading and status.holds is not None:
                return f"worker {number} to read its way through the data"
        return ""

    def _figures(self) -> dict[str, Any]:
        meter = self._publisher.meter
        summary = self._compatibility.summary
        step = self._publisher.step
        total = self._record.last_step or (summary.total_steps if summary else 0)
        if self._only_evaluates:
            step, total = self._record.scored
        return {
            "step": step,
            "total_steps": total,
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
