"""How finished steps and checkpoints are identified and reported."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

HAS_EVALUATION = "has_evaluation"
"""The column that marks an evaluation without an `eval_loss`, as one of named sets is.

The other columns cannot tell, since a training metric may have any name but `eval_loss`.
"""
EVALUATION_MARKS = ("eval_loss", HAS_EVALUATION)


def is_evaluated(row: Mapping[str, Any]) -> bool:
    """Whether this row of the history has an evaluation."""
    return any(row.get(mark) is not None for mark in EVALUATION_MARKS)


def as_evaluation(columns: Mapping[str, float | str]) -> dict[str, Any]:
    """What an evaluation's columns add to a row, the same for callbacks as in the history."""
    added = {k: storable(v) if isinstance(v, str) else v for k, v in columns.items()}
    return added if is_evaluated(added) else added | {HAS_EVALUATION: True}


def storable(text: str) -> str:
    """`text` with its lone surrogates escaped, since UTF-8 has no place for them."""
    return text.encode(errors="backslashreplace").decode()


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


class StateId(NamedTuple):
    """Names a training state: its step, and the generation that took or restored that step."""

    generation: int = 0
    step: int = 0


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
