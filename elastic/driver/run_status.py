"""A run's status, from what the driver knows."""

from typing import Literal

from elastic.protocol.membership import CoordinatorSnapshot, CoordinatorState, WorkerStatus
from elastic.status import WorkerInfo, WorkerState

RunState = Literal["starting", "training", "waiting", "stopping"]


def run_state(memory: CoordinatorState, stopping: bool, waiting_for: str) -> RunState:
    if stopping:
        return "stopping"
    if memory.plan and memory.plan.train:
        return "training"
    return "waiting" if memory.began or waiting_for else "starting"


def worker_infos(snapshot: CoordinatorSnapshot) -> tuple[WorkerInfo, ...]:
    plan = snapshot.state.plan
    members = {member.id for member in plan.members} if plan else set()

    def state(number: int, status: WorkerStatus | None) -> WorkerState:
        replica = snapshot.assignments[number].replica
        if status is None:
            return "pending"
        if number in snapshot.state.leaving:
            return "leaving"
        ordered = snapshot.assignments[number].plan
        if number in members and ordered and replica and ordered.is_current(replica, status):
            return "training"
        ready = status.built == replica.id if replica else bool(status.port)
        return "spare" if ready and number not in members else "starting"

    infos = []
    for number in sorted(snapshot.assignments):
        status = snapshot.statuses.get(number)
        known = status or WorkerStatus(number)
        infos.append(
            WorkerInfo(
                number, state(number, status), known.node, known.address, known.pid, known.share
            )
        )
    return tuple(infos)
