"""Callbacks that act on a metric of each evaluation."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Iterator
from typing import Any, Literal

from elastic.callbacks.base import Callback
from elastic.errors import CheckpointError, ConfigError
from elastic.events import Event
from elastic.protocol.records import is_evaluated
from elastic.rundir import checkpoints
from elastic.rundir.best import drop_after
from elastic.rundir.fork import finished
from elastic.rundir.history import read_history
from elastic.rundir.rows import between, evaluated, rows_of
from elastic.rundir.storage import Folder, is_uri
from elastic.util.printable import printable

Mode = Literal["min", "max"]


def _choices(record: dict[str, Any]) -> str:
    names = [
        printable(name)
        for name, value in record.items()
        if name.startswith("eval_") and isinstance(value, int | float) and not math.isnan(value)
    ]
    if not names:
        return "It has no number to judge by: return one from eval_metrics()."
    return f"Choose one of: {', '.join(names)}."


class _MetricCallback(Callback):
    """Turns evaluations into costs: lower is better, and NaN is never better."""

    def __init__(self, metric: str, mode: Mode) -> None:
        if mode not in ("min", "max"):
            raise ConfigError(f"{type(self).__name__}: mode is {mode!r}. Give 'min' or 'max'.")
        self.metric = metric
        self.mode = mode
        self._is_first = True
        """Whether it has yet to see an evaluation."""

    def _cost(self, value: float) -> float:
        return value if self.mode == "min" else -value

    def _value(self, record: dict[str, Any]) -> float | None:
        """The metric's value in `record`, or None if no evaluation ran at that step."""
        if not is_evaluated(record):
            return None
        if problem := self._problem(record):
            raise ConfigError(f"{type(self).__name__}: {problem}. {_choices(record)}")
        value = record[self.metric]
        if self._is_first and math.isnan(value):
            self.trainer._warn(
                f"{type(self).__name__}: {self.metric!r} is NaN at step {record['step']}, which "
                "never counts as better. So is the loss of an evaluation that only predicts. "
                f"{_choices(record)}"
            )
        self._is_first = False
        return value

    def _problem(self, record: dict[str, Any]) -> str | None:
        """Why this evaluation cannot be judged."""
        value = record.get(self.metric)
        if value is None:
            return f"the evaluation at step {record['step']} has no {self.metric!r}"
        if isinstance(value, str):
            return f"{self.metric!r} is text at step {record['step']}, and not a number"
        return None

    def _evaluations(self, up_to: int) -> list[dict[str, Any]]:
        """The stored history's, up to step `up_to`."""
        return rows_of(evaluated(between(read_history(self._run()), 0, up_to)))

    def _values_of(self, rows: list[dict[str, Any]]) -> dict[int, float]:
        return {row["step"]: row[self.metric] for row in rows if not self._problem(row)}

    def _resume(self, step: int) -> dict[int, float]:
        """The metric by step, for a run that goes on after `step`."""
        rows = self._evaluations(step)
        values = self._values_of(rows)
        # No error, since the Task may give the metric from now on. But no step may be left.
        if rows and not values:
            self.trainer._warn(
                f"{type(self).__name__} cannot use the evaluations so far: "
                f"{self._problem(rows[-1])}. {_choices(rows[-1])}"
            )
        return values

    def _run(self) -> Folder:
        path = self.trainer.path
        if not is_uri(path):
            return Folder.at(path)
        # Through the config, since `trainer.path` leaves out credentials.
        name = path.partition("?")[0].rpartition("/")[2]
        return Folder.at(self.trainer.config.run.storage_path) / name


class EarlyStopping(_MetricCallback):
    """Stops after `patience` evaluations in a row that did not beat the best by `min_delta`."""

    def __init__(
        self,
        metric: str = "eval_loss",
        mode: Mode = "min",
        *,
        patience: int = 3,
        min_delta: float = 0.0,
    ) -> None:
        super().__init__(metric, mode)
        if not (patience >= 1 and min_delta >= 0):
            raise ConfigError(
                f"EarlyStopping: patience is {patience} and min_delta is {min_delta}. "
                "Give a patience of 1 or more, and a min_delta of 0 or more."
            )
        self.patience = patience
        self.min_delta = min_delta
        self._values: dict[int, float] = {}

    def on_event(self, event: Event) -> None:
        if event.kind in ("start", "resume") and not self.trainer.config.train.eval_every_steps:
            raise ConfigError(
                "EarlyStopping needs evaluations during the run. Set train.eval_every_steps."
            )
        if event.kind in ("start", "rollback"):
            self._values = {step: v for step, v in self._values.items() if step <= event.step}
        elif event.kind == "resume":
            self._values = self._resume(event.step)
            self._stop_if_stale()

    def on_step(self, record: dict[str, Any]) -> None:
        if (value := self._value(record)) is not None:
            self._values[record["step"]] = value
            self._stop_if_stale()

    def _stop_if_stale(self) -> None:
        every = self.trainer.config.train.eval_every_steps or 1
        best = math.inf
        stale = 0
        for step, value in self._values.items():
            # Others must not use up patience, such as the last of an earlier, shorter fit().
            if step % every == 0:
                better = self._cost(value) < best - self.min_delta
                best, stale = (self._cost(value), 0) if better else (best, stale + 1)
        if stale >= self.patience:
            self.trainer.stop()


class KeepBest(_MetricCallback):
    """Keeps the checkpoint of the best evaluation in the run's `best` folder.

    That folder is laid out like a run, so `load_weights`, `run.init_from` and `elastic export`
    take it. The old checkpoint goes only once the new one is whole. With
    `faults.verify_every_steps` a verdict may take the run back to any checkpoint that it still has,
    so the best up to each of those stays too, until the run finishes.
    """

    def __init__(self, metric: str = "eval_loss", mode: Mode = "min") -> None:
        super().__init__(metric, mode)
        self.step: int | None = None
        self.value: float | None = None
        self._unscored: set[str] = set()
        self._kept_name = ""
        self._has_fallbacks = False

    @property
    def _verifies(self) -> bool:
        return bool(self.trainer.config.faults.verify_every_steps)

    def on_event(self, event: Event) -> None:
        if event.kind in ("start", "resume"):
            self.step = self.value = None
        # Without checks a rollback changes nothing: the kept weights did reach their score.
        if event.kind == "rollback" and self._verifies:
            self._undo(event.step)
        elif event.kind in ("checkpoint", "finish") and self._has_fallbacks:
            if self.step is not None:
                with contextlib.suppress(OSError):  # they only take room
                    self._prune(verdict_may_come=event.kind == "checkpoint")
        elif event.kind == "resume":
            self._has_fallbacks = self._verifies
            self._recall(event.step)
            # The last fit() may have ended between saving this step and copying it.
            value = self._resume(event.step).get(event.step)
            if value is not None and self._is_better(value):
                with self._going_on(event.step):
                    saved = checkpoints.newest_whole(self._run() / "checkpoints", lambda *_: None)
                    if saved and saved[0].step == event.step:
                        self._keep(str(saved[0]), event.step, value)

    def on_step(self, record: dict[str, Any]) -> None:
        value = self._value(record)
        if value is not None and self._is_better(value):
            with self._going_on(record["step"]):
                path = self.trainer.checkpoint()
                name = path.rpartition("/checkpoints/")[2].partition("?")[0]
                # After a rollback during the save, this step will come again.
                if name.startswith(f"step-{record['step']:08d}-"):
                    self._keep(name, record["step"], value)

    def _undo(self, step: int) -> None:
        """Go back to the best up to `step`.

        Each best step was saved, so it takes a verdict or damage for the run to go back past one.
        """
        if self.step is None or self.step <= step:
            return
        undone = self.step
        self.step = self.value = None
        try:
            drop_after(self._run(), step)
            self._recall(step)
            values = self._values_of(self._evaluations(step))
        except OSError as error:
            self.trainer._warn(
                f"KeepBest cannot go back from step {undone}, whose weights may be wrong: {error}"
            )
            return
        if better := [each for each, value in values.items() if self._is_better(value)]:
            lost = min(better, key=lambda each: self._cost(values[each]))
            self.trainer._warn(
                f"KeepBest has dropped step {undone}, which is undone. The best before it is step "
                f"{lost}, whose weights it no longer has"
            )

    @contextlib.contextmanager
    def _going_on(self, step: int) -> Iterator[None]:
        """A best step that cannot be kept is not worth the run."""
        try:
            yield
        except (OSError, CheckpointError) as error:
            stays = "" if self.step is None else f". It still has step {self.step}"
            self.trainer._warn(f"KeepBest cannot keep step {step}: {error}{stays}")

    def _is_better(self, value: float) -> bool:
        return self._cost(value) < (math.inf if self.value is None else self._cost(self.value))

    def _recall(self, resumed: int) -> None:
        """Take `step` and `value` from the checkpoint that an earlier `fit()` kept."""
        kept = self._run() / "best" / "checkpoints"
        for name in reversed(checkpoints.names(kept)):
            folder = kept / str(name)
            if not folder.exists(checkpoints.MANIFEST):
                self.trainer._warn(f"{folder} has no manifest.json. KeepBest leaves it alone")
                continue
            try:
                score = json.loads(folder.read("score.json"))
                is_ours = (score["metric"], score["mode"]) == (self.metric, self.mode)
                value = float(score["value"]) if is_ours else None
            except (FileNotFoundError, ValueError, KeyError, TypeError):
                self.trainer._warn(f"{folder / 'score.json'} is damaged. KeepBest uses the history")
                rows = self._evaluations(max(resumed, name.step))
                value = self._values_of(rows).get(name.step)
                if value is None:
                    self._unscored.add(str(name))
            if value is not None:
                self._kept_name = str(name)
                self.step = name.step
                self.value = value
            return

    def _keep(self, name: str, step: int, value: float) -> None:
        run = self._run()
        source = run / "checkpoints" / name
        kept = run / "best" / "checkpoints"
        score = {"metric": self.metric, "mode": self.mode, "step": step, "value": value}
        try:
            (kept / name).write("score.json", json.dumps(score).encode())
            for file in [
                *json.loads(source.read(checkpoints.MANIFEST))["files"],
                checkpoints.MANIFEST,
            ]:
                (kept / name).copy(file, source)
        except OSError:
            with contextlib.suppress(OSError):
                kept.delete(name)
            raise
        self.step = step
        self.value = value
        self._kept_name = name
        self._prune(verdict_may_come=self._verifies)

    def _prune(self, verdict_may_come: bool) -> None:
        """Only one that is known to be worse goes, and none that a verdict could make the best."""
        run = self._run()
        kept = run / "best" / "checkpoints"
        fallbacks = set()
        if verdict_may_come:
            names = finished(kept)
            for saved in finished(run / "checkpoints"):
                earlier = [str(name) for name in names if name.step <= saved.step]
                fallbacks.update(earlier[-1:])
        fallbacks.discard(self._kept_name)
        for old in set(kept.names()) - self._unscored - fallbacks - {self._kept_name}:
            if (kept / old).exists(checkpoints.MANIFEST):
                checkpoints.delete(kept, old)
        self._has_fallbacks = bool(fallbacks)
