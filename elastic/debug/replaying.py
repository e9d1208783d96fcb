"""Computing a run's step again: from a checkpoint, through the same resumes, up to that step."""

import copy
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from elastic.debug import differences
from elastic.debug.micro_batches import MicroBatch, examine
from elastic.debug.record import RunRecord
from elastic.driver.preflight import checked_task
from elastic.errors import CheckpointError, ConfigError
from elastic.result import Result
from elastic.rundir.checkpoints import owes_evaluation
from elastic.rundir.settings import Span
from elastic.state.snapshot import capture, install
from elastic.step.evaluate import evaluate_step
from elastic.task import Task, overrides
from elastic.worker.solo import Solo, open_solo


@dataclass(frozen=True)
class Replay:
    """A step, computed again."""

    step: int
    loss: float
    grad_norm: float
    skipped: bool
    matches: bool | None
    """Whether `loss` and `grad_norm` have the history's bits. None if it has no such step."""
    micro_batches: list[MicroBatch]
    """In order. A step in `train.skip_steps` has none."""
    worst: MicroBatch | None
    """The one with a number that is not finite, a far steeper gradient, or the highest loss."""
    notes: list[str]
    """What to know about this replay, above all why `matches` is false."""


def replay(
    task: Task, run: str | os.PathLike[str] | Result, step: int, overrides: Sequence[str] = ()
) -> Replay:
    """Compute a step of `run` again in this process, from the newest checkpoint before it.

    The run may be live or have failed, and is only read. If the Task raises, so does this, with
    a note that names the samples. `overrides` are `section.key=value`, for the run's config. Each
    of the result's `notes` is also a warning.
    """
    checked_task(task)
    record = RunRecord(run.path if isinstance(run, Result) else run, step, overrides)
    result = Replayer(record, lambda _: task).run()
    for note in result.notes:
        warnings.warn(note, stacklevel=2)
    return result


class Replayer:
    """Builds the Task anew for each span of settings, as the run's resumes did.

    `task_of` gives a span's Task. `on_step` hears of each step that is finished.
    """

    def __init__(
        self,
        record: RunRecord,
        task_of: Callable[[Span], Task],
        on_step: Callable[[int], object] = lambda step: None,
    ) -> None:
        self._record = record
        self._task_of = task_of
        self._on_step = on_step
        self._reasons: list[str] = []
        self._first_mismatch = ""
        self._carried: tuple[dict[str, Any], dict[str, torch.Tensor]] | None = None
        """The state with which the last span ended."""

    def run(self) -> Replay:
        record = self._record
        for span, following in zip(record.spans, [*record.spans[1:], None], strict=True):
            task = self._task_of(span)
            resumes = bool(record.checkpoint or self._carried)
            with open_solo(task, record.config_of(span), resumes) as solo:
                self._take_state(solo)
                if following is None:
                    return self._finish(solo, span, task)
                self._advance(solo, following.first_step - 1)
                self._keep_state(solo)
                self._find_reasons(solo, span, task)
            del solo  # one model at a time
        raise AssertionError("a record has at least one span")

    def _take_state(self, solo: Solo) -> None:
        if self._carried:
            install(solo.context.state, *self._carried)
            solo.context.reset()
            self._carried = None
        elif checkpoint := self._record.checkpoint:
            differences.require_same_model(self._record, solo.context)
            try:
                solo.restore(checkpoint)
                is_owed = owes_evaluation(checkpoint)
            except OSError as error:
                raise CheckpointError(
                    f"Cannot read {checkpoint}: {error}. A live run may have pruned it just now: "
                    "replay again, to start from an earlier checkpoint or the seed."
                ) from None
            if is_owed and solo.context.state.optimizers.schedules.metrics:
                evaluate_step(solo.context, solo.groups)  # as the run's resume did

    def _keep_state(self, solo: Solo) -> None:
        snapshot = capture(solo.context.state)
        parts = {
            key: piece.tensor.detach().to("cpu", copy=True).contiguous()
            for key, piece in snapshot.pieces.items()
        }
        self._carried = (copy.deepcopy(snapshot.tree), parts)

    def _advance(self, solo: Solo, last_step: int) -> None:
        context = solo.context
        schedules = context.state.optimizers.schedules
        while context.state.step < last_step:
            step = self._step(solo)["step"]
            # Besides a Schedule, eval_metrics() itself may change the state.
            may_matter = overrides(solo.task, "eval_metrics") and step in self._record.evaluated
            is_awaited = schedules.awaiting_evaluation(context.intervals_ending(step))
            if context.source.eval_sets and (may_matter or is_awaited):
                evaluate_step(context, solo.groups)

    def _step(self, solo: Solo) -> dict[str, Any]:
        step = solo.context.state.step + 1
        try:
            row = solo.step().row
        except Exception as error:
            way = f", on the way to step {self._record.step}. Replay it to see its samples"
            error.add_note(f"In step {step}{way if step < self._record.step else ''}.")
            raise
        stored = self._record.rows.get(step)
        if stored and not self._first_mismatch and not differences.same_bits(row, stored):
            self._first_mismatch = (
                f"The replay first differs from the history at step {step}: loss {row['loss']!r} "
                f"against {stored['loss']!r}, and grad_norm {row['grad_norm']!r} against "
                f"{stored['grad_norm']!r}."
            )
        self._on_step(step)
        return row

    def _find_reasons(self, solo: Solo, span: Span, task: Task) -> None:
        if self._first_mismatch:
            self._reasons += differences.of_task(self._record, span, task, solo.context)
            self._reasons += differences.of_process(span, solo.context)

    def _finish(self, solo: Solo, span: Span, task: Task) -> Replay:
        record = self._record
        context = solo.context
        length = context.source.total_steps if context.source.knows_length else None
        if length is not None and record.step > length:
            raise ConfigError(
                f"{record.folder} is {length} steps long: it has no step {record.step}."
            )
        self._advance(solo, record.step - 1)  # a stream raises where it ends
        left_out = record.step in context.config.train.skip_steps
        micro_batches, worst = ([], None) if left_out else examine(context)
        row = self._step(solo)
        stored = record.rows.get(record.step)
        matches = differences.same_bits(row, stored) if stored else None
        on_mesh = differences.of_mesh(record)
        self._find_reasons(solo, span, task)
        notes = record.notes + on_mesh
        if self._first_mismatch and not matches:
            notes += [self._first_mismatch, *self._reasons, *differences.of_run(record)]
            notes += [] if on_mesh else [differences.OTHERWISE]
        return Replay(
            step=record.step,
            loss=row["loss"],
            grad_norm=row["grad_norm"],
            skipped=row["skipped"],
            matches=matches,
            micro_batches=micro_batches,
            worst=worst,
            notes=list(dict.fromkeys(notes)),
        )
