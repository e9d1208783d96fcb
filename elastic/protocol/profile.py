"""What the workers of `elastic profile` leave in its folder for the driver."""

from dataclasses import dataclass

STEP_BEGINS = "elastic.begin of step "
STEP_ENDS = "elastic.end of step "
"""With a step's number, these name two empty ranges in a worker's trace."""


@dataclass(frozen=True, kw_only=True)
class WorkerProfile:
    worker: int
    address: str
    device: str
    first_step: int
    steps: list[dict[str, float]]
    """For each recorded step, the seconds in each phase."""
    trace: str
    """The name of its file in the folder."""
