"""Trying the evaluation when the model is built, so that its errors do not show only hours later.

A sound metric may fail on a few samples. So a failure gets a second try, on outputs as long as
the real ones, and only one that repeats there is a warning.
"""

import bdb
import contextlib
import re
import traceback
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import dropwhile
from typing import Any

import torch

from elastic.comm.generation import ReplicaBroken
from elastic.data.eval_sets import EvalSet
from elastic.data.source import MicroBatchId
from elastic.state.model_state import eval_mode
from elastic.step.compute import forward
from elastic.step.context import StepContext
from elastic.step.eval_outputs import checked_metrics, metrics_of, on_cpu
from elastic.step.hidden.cells import Cell
from elastic.step.hidden.comparison import Findings
from elastic.step.hidden.rehearsal import among_siblings, any_sibling, read, undone, write
from elastic.step.hidden.roots import UPDATE_ROOTS, as_it_is, weights_that_modes_may_change
from elastic.step.passes import resharding
from elastic.task import overrides
from elastic.util.credentials import without_credentials

_FIRST_TRY = 2
_SECOND_TRY = 16
"""The most batches that each try scores."""
_FEW_CLASSES = re.compile(r"(only|least) (one|two|[12]) (class|label)|number of classes", re.I)
"""As scikit-learn words it when a sample of the targets lacks a class."""


@dataclass(frozen=True)
class _Failure:
    traceback: str
    place: tuple[str, ...]
    """The error's type and the lines that led to it."""
    excused: bool
    """The samples that were left out may well prevent it."""
    samples: str


def try_evaluation(context: StepContext, findings: Findings) -> None:
    """Adds a note to `findings` if the evaluation raises. Siblings call it together."""
    if not context.source.eval_sets:
        return
    if any_sibling(context, any(not c.write for c in weights_that_modes_may_change(context).cells)):
        return  # eval() might merge weights that are too large to be put back
    for eval_set in context.source.eval_sets.values():
        _try_set(context, eval_set, findings)


def _try_set(context: StepContext, eval_set: EvalSet, findings: Findings) -> None:
    count = eval_set.batches
    first = list(range(min(count, _FIRST_TRY)))
    # At step 0, a Task that writes its predictions to a file for each step overwrites none.
    failure, left = _try(context, eval_set, 0, first, len(first))
    if any_sibling(context, left):
        again, _ = _try(context, eval_set, 0, first, len(first))
        if again and not (failure and failure.place == again.place):
            write(left)  # it did what cannot be done twice, such as make a folder
            findings.set_aside(left)
    if failure:
        spread = sorted({(count - 1) * i // (_SECOND_TRY - 1) for i in range(_SECOND_TRY)})
        second, _ = _try(context, eval_set, 1, spread, count)
        if second and not second.excused:
            shown = failure if failure.place == second.place else second
            findings.notes.append(_message(shown, eval_set))


def _try(
    context: StepContext, eval_set: EvalSet, step: int, indices: list[int], count: int
) -> tuple[_Failure | None, dict[Cell, Any]]:
    """Score these batches, and repeat them to make `count`.

    Returns the first sibling's failure, and the plain values that the try changed and has put back.
    """
    now = as_it_is(context, with_training_state=False)
    errors: list[Exception] = []
    with undone(context, now, ()), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # such as that an AUC is undefined on these samples
        context.source.announce(step, training=False, rehearsal=True, dataset=eval_set.name)
        # One micro-batch stands for a JointTask's batch.
        firsts = [eval_set.micro_batches(index)[0] for index in indices]
        outputs = _score(
            context, [MicroBatchId(step, i, False, eval_set.name) for i in firsts], errors
        )
        if len(outputs) == len(indices) and overrides(context.task, "eval_metrics"):
            *whole, last = outputs  # only the last may be short
            repeated = [whole[i % len(whole)] for i in range(count - 1)]
            with _noting(context, errors):
                checked_metrics(metrics_of(context, [*repeated, last]))
        changed = [c for c in now.changed() if not (c.address or c.path.startswith(UPDATE_ROOTS))]
        left = read(cell for cell in changed if cell.write and cell.home)
    own = _failure(eval_set, errors[0], indices) if errors else None
    return next(filter(None, among_siblings(context, own)), None), left


def _score(
    context: StepContext, batch_ids: list[MicroBatchId], errors: list[Exception]
) -> list[dict[str, Any]]:
    """The outputs, up to an error. Siblings take the same samples, so that they raise together."""
    merged = weights_that_modes_may_change(context)
    wants_outputs = overrides(context.task, "eval_metrics")
    outputs = []
    with eval_mode(context.state.model), resharding(context):
        for batch_id in batch_ids:
            with _noting(context, errors):
                loaded = context.source.load(batch_id)
            if any_sibling(context, errors):
                break
            with _noting(context, errors):
                loss = forward(context, batch_id, *loaded)
                loss.read()
                own = on_cpu(loss.outputs or {}) if wants_outputs else {}
            context.state.buffers.restore()
            if any_sibling(context, errors):
                break
            outputs.append(own)
    merged.restore()
    return outputs


@contextlib.contextmanager
def _noting(context: StepContext, errors: list[Exception]) -> Iterator[None]:
    try:
        yield
    except (bdb.BdbQuit, ReplicaBroken):
        raise
    except Exception as error:
        if context.mesh.size > 1 and _breaks_the_mesh(context, error):
            raise
        errors.append(error)


def _breaks_the_mesh(context: StepContext, error: Exception) -> bool:
    """A sharded model cannot go on from the middle of a pass, nor a sibling without the others."""
    modules = set(map(id, context.state.model.modules()))
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    in_a_pass = any(id(frame.f_locals.get("self")) in modules for frame in frames)
    return in_a_pass or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _failure(eval_set: EvalSet, error: Exception, indices: list[int]) -> _Failure:
    sampler = eval_set.sampler
    samples = sum(len(sampler.samples(index + 1, 0)) for index in indices)
    are_first = indices[-1] < len(indices) and sampler.micro_batches(1) == 1
    ours = ("contextlib", "elastic.step.", "elastic.data.")
    frames = traceback.walk_tb(error.__traceback__)
    theirs = traceback.StackSummary.extract(
        dropwhile(lambda each: each[0].f_globals.get("__name__", "").startswith(ours), frames)
    )
    lines = ["Traceback (most recent call last):\n", *theirs.format()] if theirs else []
    text = "".join(lines + traceback.format_exception_only(error)).rstrip()
    return _Failure(
        # Without addresses, all workers have the same text, which the run then shows once.
        traceback=without_credentials(re.sub(r" at 0x[0-9a-f]+", "", text)),
        place=(type(error).__name__, *(f"{each.filename}:{each.lineno}" for each in theirs)),
        excused=samples < sampler.size and bool(_FEW_CLASSES.search(str(error))),
        samples=f"the first {samples}" if are_first else f"{samples} of the",
    )


def _message(failure: _Failure, eval_set: EvalSet) -> str:
    return (
        f"The evaluation raised when it was tried on {failure.samples} samples of "
        f"{eval_set.title}, with untrained weights. If it fails in earnest, the run will save and "
        "end there. If it only needs all samples or a trained model, let eval_metrics() return {} "
        f"while self.progress.rehearsal is true.\n{failure.traceback}"
    )
