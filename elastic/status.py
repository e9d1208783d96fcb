"""A live run as seen from outside, and what can be asked of it."""

from dataclasses import dataclass
from typing import Literal, Protocol

WorkerState = Literal[
    "pending",  # asked of Ray, not yet running
    "starting",  # importing, opening its data, building its model
    "spare",  # warm, and not a member
    "training",  # a member
    "leaving",  # drained; it goes at the next step boundary
]
"""A summary, for users, of `elastic.protocol.states.LifecycleState`."""

RunState = Literal["starting", "training", "waiting", "stopping"]


@dataclass(frozen=True)
class WorkerInfo:
    id: int
    """An id is never reused within one launch."""
    state: WorkerState
    node: str
    """Ray's node id; empty while pending."""
    address: str
    pid: int
    share: float
    """The replica's part of a step's micro-batches, from 0 to 1."""


@dataclass(frozen=True)
class RunStatus:
    state: RunState
    waiting_for: str
    step: int
    total_steps: int
    """0 until a worker has opened the dataset, and for as long as its length is not known."""
    loss: float | None
    samples_per_s: float
    """The throughput over the last few seconds."""
    generation: int
    target_workers: int
    stall_s: float
    """Time lost to changes of membership since the launch."""
    goodput: float
    """The share of the time since the launch spent in steps that counted."""
    workers: tuple[WorkerInfo, ...]


class Controls(Protocol):
    """What the control service needs of a trainer.

    Any thread may call it. A request that makes no sense raises `ConfigError`, and changes nothing.
    """

    def status(self) -> RunStatus: ...

    def scale(self, workers: int) -> None: ...

    def drain(self, target: int | str) -> list[int]:
        """Replace a worker (its id), or leave a node (its id, a prefix of that, or its address).

        Returns the ids of the workers that will leave.
        """

    def checkpoint(self, timeout_s: float | None = None) -> str:
        """Save at the next step boundary, and return the checkpoint's path once it is whole.

        Raises `CheckpointError` if the save fails or takes longer than `timeout_s`.
        """

    def stop(self) -> None: ...
