"""Steps whose micro-batches the user chooses."""

import functools
import operator
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

from elastic.data.digest import digest
from elastic.data.sampler import Picks, StepEnd, StepSampler
from elastic.errors import TaskError

PLAN = "The plan of dataset()"
_REMEMBERED_STEPS = 128
_MOST_SAMPLES = 1 << 24


class Planned:
    """`plan(step)` gives that step's micro-batches, as lists of indices into `data`.

    Steps count from 1. The plan must follow from the step alone. For data without an index, the
    samples are numbered as they come, and each step takes the next ones.
    """

    def __init__(self, data: Any, plan: Callable[[int], Iterable[Iterable[int]]]) -> None:
        if not callable(plan):
            raise TaskError(
                f"Planned: plan is a {type(plan).__name__}. Give a function of the step, such as "
                "lambda step: batches[step - 1]."
            )
        self.data = data
        self.plan = plan


class Plan:
    """A user's plan, called under its seed and checked."""

    def __init__(
        self, planned: Planned, planning: Callable[[int], AbstractContextManager[None]]
    ) -> None:
        self._plan = planned.plan
        self._planning = planning
        if self(1) != self(1):
            raise TaskError(
                "plan(1) gives other micro-batches each time that it is called. Workers ask for "
                "any step at any time, so a plan must follow from the step alone. Draw from the "
                "global generators, which are seeded for each step, or seed your own with the step."
            )

    def __call__(self, step: int) -> list[list[int]]:
        with self._planning(step):
            return self._checked(step, self._plan(step))

    def _checked(self, step: int, given: Any) -> list[list[int]]:
        wanted = "Return a list of micro-batches, each a list of at least one integer index."
        if not isinstance(given, Iterable):
            raise TaskError(f"plan({step}) returned a {type(given).__name__}. {wanted}")
        micro_batches = []
        samples = 0
        for number, each in enumerate(given):
            try:
                indices = list(map(operator.index, each))
            except TypeError as error:
                raise TaskError(f"plan({step}), micro-batch {number}: {error}. {wanted}") from None
            if not indices:
                raise TaskError(f"plan({step}): micro-batch {number} is empty. {wanted}")
            if (samples := samples + len(indices)) > _MOST_SAMPLES:
                raise TaskError(f"plan({step}) gives over {_MOST_SAMPLES:,} samples for one step.")
            micro_batches.append(indices)
        if not micro_batches:
            raise TaskError(f"plan({step}) returned no micro-batches. {wanted}")
        return micro_batches


class PlannedSampler(StepSampler):
    """For a plan over `size` samples that have indices. It has no epochs."""

    def __init__(self, plan: Plan, size: int) -> None:
        self._plan = plan
        self._size = size
        self._of = functools.lru_cache(_REMEMBERED_STEPS)(self._checked)

    def _checked(self, step: int) -> list[list[int]]:
        micro_batches = self._plan(step)
        for indices in micro_batches:
            for index in (min(indices), max(indices)):
                if not 0 <= index < self._size:
                    raise TaskError(
                        f"plan({step}) gives the index {index}, and the data has the indices 0 to "
                        f"{self._size - 1}."
                    )
        return micro_batches

    def is_ready(self, step: int) -> bool:
        try:
            return bool(self._of(step))
        except Exception:  # it is raised when that step comes
            return False

    def stand_in(self, step: int) -> int:
        return step if self.is_ready(step) else 1

    def epoch(self, step: int) -> int:
        return 0

    def micro_batches(self, step: int) -> int:
        return len(self._of(step))

    def batch_size(self, step: int) -> int:
        return sum(map(len, self._of(step)))

    def picks(self, step: int, micro_batch: int) -> Picks:
        return Picks(0, list(self._of(step)[micro_batch]))

    def end(self, step: int) -> StepEnd:
        return StepEnd(None, {PLAN: digest(self._of(step))}, {})
