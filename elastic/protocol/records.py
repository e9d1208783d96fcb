"""How finished steps and checkpoints are identified and reported."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class StepRecord:
    """A finished step, on its way from the workers to the history."""

    step: int
    generation: int
    row: dict[str, Any]
    """The step's row of the history."""
    samples: int = 0
    seconds: float = 0.0
    """The step's own duration."""
    pause_s: float = 0.0
    """Time before the step that went into evaluation, callbacks or a save."""
    complete: bool = True
    """False while the row lacks its evaluation."""
    evaluation_only: bool = False
    """The step is in the history already, and `row` has only its new evaluation."""


@dataclass(frozen=True, order=True)
class StepMark:
    """A position in the run. Every step of a later lineage comes after all of an earlier one."""

    lineage: int = 0
    step: int = 0


@dataclass(frozen=True, order=True)
class CheckpointId:
    """Names a checkpoint's folder.

    Ids are ordered by when they were written: after a rollback, a higher step can be the older.
    """

    generation: int
    number: int
    """Counts a generation's checkpoints."""
    step: int

    def __str__(self) -> str:
        return f"step-{self.step:08d}-gen-{self.generation}-{self.number}"
