"""When each scheduler steps.

An evaluation's vote may end for some workers only, and then all evaluate again. So an evaluation
only notes its metric, which can be done twice, and the scheduler gets it in the next step's commit.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim import Optimizer

from elastic.errors import TaskError
from elastic.state.part import Reader, Recorder
from elastic.task import Schedule


def reads_evaluation(schedule: Schedule) -> bool:
    return (schedule.metric or "").startswith("eval_")


@dataclass(eq=False)
class Entry:
    schedule: Schedule
    index: int
    """Its optimizer's place in what `Task.optimizer` returned."""
    optimizer: Optimizer
    is_bare: bool
    """`Task.scheduler` returned the scheduler alone, and so did not say when it should step."""
    peak: float = 0.0
    """The highest rate that this worker has seen, for a warning. It is not saved."""

    def __str__(self) -> str:
        """Manifests store it, and a resume compares it."""
        kind = type(self.schedule.scheduler).__name__
        return kind if self.schedule.interval == "step" else f"{kind} by {self.schedule.interval}"

    def rate(self) -> float:
        return max(float(group.get("lr") or 0.0) for group in self.optimizer.param_groups)


class Schedules:
    """Also a part of the training state: the metrics that the schedulers are yet to get."""

    audited = False  # workers that have finished an evaluation are ahead of those that owe it

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._latest: dict[str, float] = {}
        self._waiting: list[int] = []
        """The places in `entries` of those that step on the last evaluation."""

    def add(self, schedule: Schedule, index: int, optimizer: Optimizer, is_bare: bool) -> None:
        entry = Entry(schedule, index, optimizer, is_bare)
        entry.peak = entry.rate()
        self.entries.append(entry)

    @property
    def metrics(self) -> list[str]:
        return [entry.schedule.metric for entry in self.entries if entry.schedule.metric]

    # In a step

    def due(self, stepping: int, ending: Collection[str]) -> list[Entry]:
        """Those that step after these optimizers' update, as these intervals end."""
        return [
            entry
            for entry in self.entries
            if not reads_evaluation(schedule := entry.schedule)
            and (
                stepping >> entry.index & 1
                if schedule.interval == "step"
                else schedule.interval in ending
            )
        ]

    def require_metrics(self, due: list[Entry], row: Mapping[str, Any]) -> None:
        for entry in due:
            if (metric := entry.schedule.metric) and not (metric in row or metric in self._latest):
                raise TaskError(
                    f"The Schedule's metric {metric!r} is in no step's row so far. Step "
                    f"{row['step']} has {', '.join(row)}. An evaluation's columns start with eval_."
                )

    def follow_evaluation(self) -> None:
        self._step([self.entries[place] for place in self._waiting])
        self._waiting = []

    def advance(self, due: list[Entry], row: Mapping[str, Any]) -> None:
        """`row` is empty for a skipped step, whose numbers no scheduler should see."""
        self._latest |= {metric: float(row[metric]) for metric in self.metrics if metric in row}
        self._step(due)

    def _step(self, entries: list[Entry]) -> None:
        for schedule in (entry.schedule for entry in entries):
            if schedule.metric is None:
                schedule.scheduler.step()
            elif schedule.metric in self._latest:
                schedule.scheduler.step(self._latest[schedule.metric])

    # After an evaluation

    def awaiting_evaluation(self, ending: Collection[str]) -> list[Entry]:
        """Those that step on an evaluation's metric as these intervals end."""
        entries = self.entries
        return [
            e for e in entries if reads_evaluation(e.schedule) and e.schedule.interval in ending
        ]

    def note_evaluation(self, columns: Mapping[str, Any], ending: Collection[str]) -> None:
        numbers = {name: value for name, value in columns.items() if isinstance(value, float)}
        awaiting = self.awaiting_evaluation(ending)
        for metric in (entry.schedule.metric or "" for entry in awaiting):
            if metric not in numbers:
                raise TaskError(
                    f"The Schedule's metric {metric!r} is not among the evaluation's numbers: "
                    f"{', '.join(numbers)}."
                )
            self._latest[metric] = numbers[metric]
        self._waiting = [place for place, entry in enumerate(self.entries) if entry in awaiting]

    # As a part of the training state

    def describe(self, name: str, recorder: Recorder) -> Any:
        return {"latest": dict(self._latest), "waiting": list(self._waiting)}

    def restore(self, saved: Any, reader: Reader) -> None:
        self._latest = dict(saved["latest"])
        self._waiting = list(saved["waiting"])
