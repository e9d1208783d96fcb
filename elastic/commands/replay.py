"""`elastic replay`: compute a run's step again, and show its micro-batches."""

from __future__ import annotations

import inspect
import math
import os
import pkgutil
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from elastic.errors import ConfigError
from elastic.report.text import count, number
from elastic.util.printable import printable

if TYPE_CHECKING:
    from elastic.debug.micro_batches import MicroBatch
    from elastic.debug.record import RunRecord
    from elastic.debug.replaying import Replay
    from elastic.rundir.settings import Span
    from elastic.task import Task

_MOST_INDICES = 8
_PROGRESS_S = 5.0
_VERDICTS = {
    True: "the history's bits",
    False: "not the history's bits",
    None: "the history does not have this step",
}


def register(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "replay",
        help="compute a run's step again, micro-batch by micro-batch",
        description="Compute a step of a run again in this process, and name its worst sample.",
    )
    parser.add_argument("folder", metavar="RUN", help="the run's folder: a path or a URI")
    parser.add_argument("step", metavar="STEP", type=int, help="as in the history, from 1")
    parser.add_argument(
        "overrides", nargs="*", metavar="key=value", help="for example task.path=data/train.csv"
    )
    parser.set_defaults(run=run)


def run(args: Namespace) -> int:
    from elastic.commands.restart import restart_with_hash_seed
    from elastic.debug.record import RunRecord

    record = RunRecord(args.folder, args.step, args.overrides)
    restart_with_hash_seed(record.spans[-1].hash_seed)

    from elastic.debug.replaying import Replayer

    start = f"the checkpoint of step {record.start}" if record.checkpoint else "the seed"
    steps = count(record.step - record.start, "step")
    print(f"Replaying {steps}, from {start}", flush=True)
    replayer = Replayer(record, partial(_task, record), _progress(args.step))
    for line in _lines(replayer.run()):
        print(printable(line))
    return 0


def _task(record: RunRecord, span: Span) -> Task:
    from elastic.commands.target import build_task

    section = record.config_of(span, with_task=True).task
    if not section.get("_target_"):
        raise ConfigError(
            "The run's config.yaml does not name its Task. Add task._target_=module.Class to "
            "the command, or call elastic.replay(task, run, step) from Python."
        )
    if "_target_" not in (recorded := span.config["task"]):
        # Of a script's Task all plain attributes are recorded, not only its arguments.
        for name in _not_taken(str(section["_target_"]), recorded):
            section.pop(name, None)
    for name, value in section.items():
        if value == "<redacted>":
            raise ConfigError(
                f"The run's config.yaml has only {value} for task.{name}. Add task.{name}=... to "
                "the command, or call elastic.replay(task, run, step) from Python."
            )
    return build_task(section)


def _not_taken(target: str, names: Iterable[str]) -> list[str]:
    """Those of `names` that are no arguments of `target`."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        parameters = inspect.signature(pkgutil.resolve_name(target)).parameters
    except Exception:
        return []  # building the Task says what is wrong with it
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [name for name in names if name not in parameters and not takes_any]


def _progress(last_step: int) -> Callable[[int], None]:
    shown = time.monotonic()

    def show(step: int) -> None:
        nonlocal shown
        if time.monotonic() - shown >= _PROGRESS_S:
            shown = time.monotonic()
            print(f"step {step}/{last_step}", file=sys.stderr)

    return show


def _lines(replay: Replay) -> Iterator[str]:
    figures = f"loss {number(replay.loss)}, grad_norm {number(replay.grad_norm)}"
    skipped = ", skipped" if replay.skipped else ""
    yield f"Step {replay.step}: {figures}{skipped} ({_VERDICTS[replay.matches]})"
    yield from (f"  {note}" for note in replay.notes)
    if replay.worst is None:
        yield "It is in train.skip_steps, so it loads no samples."
        return
    yield ""
    yield f"{'micro-batch':>11}  {'loss':>10}  {'grad_norm':>10}  {'weight':>8}  samples"
    for index, each in enumerate(replay.micro_batches):
        samples = " ".join(map(str, each.indices[:_MOST_INDICES]))
        samples += " ..." if len(each.indices) > _MOST_INDICES else ""
        figures = f"{number(each.loss):>10}  {number(each.grad_norm):>10}  {number(each.weight):>8}"
        yield f"{index:>11}  {figures}  {samples}{'  <- worst' if each is replay.worst else ''}"
    yield ""
    yield from _sample_lines(replay.worst)


def _sample_lines(worst: MicroBatch) -> Iterator[str]:
    losses = worst.sample_losses
    if not losses:
        yield "loss() gives no loss for a sample alone. The worst micro-batch has the samples:"
        yield " ".join(map(str, worst.indices))
        return
    highest = max(losses, key=lambda index: (not math.isfinite(losses[index]), losses[index]))
    yield "The worst micro-batch's samples, each alone:"
    yield f"{'sample':>11}  {'loss':>10}"
    for index in worst.indices:
        loss = number(losses[index]) if index in losses else "no weight"
        yield f"{index:>11}  {loss:>10}{'  <- worst' if index == highest else ''}"
