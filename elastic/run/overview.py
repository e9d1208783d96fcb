"""A run's status, from what the driver knows."""

from typing import Literal

from elastic.membership.messages import Memory, Recall, Status
from elastic.status import WorkerInfo, WorkerState

RunState = Literal["starting", "training", "waiting", "stopping"]


def run_state(memory: Memory, stopping: bool, waiting_for: str) -> RunState:
    if stopping:
        return "stopping"
    if memory.plan and memory.plan.train:
        return "training"
    return "waiting" if memory.began or waiting_for else "starting"


def worker_infos(recall: Recall) -> tuple[WorkerInfo, ...]:
    plan = recall.memory.plan
    members = {member.id for member in plan.members} if plan else set()

    def state(number: int, status: Status | None) -> WorkerState:
        replica = recall.orders[number].replica
        if status is None:
            return "pending"
        if number in recall.memory.leaving:
            return "leaving"
        ordered = recall.orders[number].plan
        if number in members and ordered and replica and ordered.is_current(replica, status):
            return "training"
        ready = status.built == replica.id if replica else bool(status.port)
        return "spare" if ready and number not in members else "starting"

    infos = []
    for number in sorted(recall.orders):
        status = recall.statuses.get(number)
        known = status or Status(number)
        infos.append(
            WorkerInfo(
                number, state(number, status), known.node, known.address, known.pid, known.share
            )
        )
    return tuple(infos)
