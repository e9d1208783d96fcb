"""How a replay differs from the run: the reasons why it may not have the history's bits."""

import math
import os
import re
from collections.abc import Iterator
from typing import Any

from elastic.debug.record import RunRecord
from elastic.errors import ConfigError
from elastic.rundir.disputes import unsettled
from elastic.rundir.settings import Span
from elastic.step.context import StepContext
from elastic.step.hidden.comparison import Findings
from elastic.step.hidden.digests import data_digests
from elastic.task import Task
from elastic.util.hash_seed import own_hash_seed
from elastic.worker.process import hardware

OTHERWISE = (
    "The Task's code or data may have changed since the run, or the Task keeps state outside its "
    "model and optimizer, which `elastic check` finds."
)
_ABOUT_BITS = re.compile(r"rounding|depend")
"""Picks, from a run's warnings, those that may explain other bits."""


def same_bits(row: dict[str, Any], stored: dict[str, Any]) -> bool:
    pairs = [(row[name], stored[name]) for name in ("loss", "grad_norm")]
    return all(one == other or (math.isnan(one) and math.isnan(other)) for one, other in pairs)


def require_same_model(record: RunRecord, context: StepContext) -> None:
    """Raise unless the checkpoint fits what the Task has built."""
    saved = {}
    for key, text in record.manifest["shape"].items():
        if key.startswith(("parameter ", "optimizer ")):
            saved[key] = re.split(r" at position| over ", text)[0]
    state = context.state
    now = {f"optimizer {i}": type(each).__name__ for i, each in enumerate(state.optimizers.all)}
    for name, parameter in state.parameters.items():
        dtype = str(parameter.dtype).removeprefix("torch.")
        now[f"parameter {name}"] = f"{dtype}{list(parameter.shape)}"
    for key in [*saved, *now]:
        if saved.get(key) != now.get(key):
            raise ConfigError(
                f"Cannot replay {record.folder} with this Task: {key} was "
                f"{saved.get(key, 'absent')}, and is now {now.get(key, 'absent')}. Give the Task "
                "that the run had."
            )


def of_mesh(record: RunRecord) -> list[str]:
    meshes = [span.config["mesh"] for span in record.spans]
    return [
        f"The run was sharded (mesh.shard {mesh['shard']}, mesh.tensor {mesh['tensor']}) and the "
        "replay is not, so they agree only up to rounding."
        for mesh in meshes
        if (mesh["shard"], mesh["tensor"]) != (1, 1)
    ][:1]


def of_task(record: RunRecord, span: Span, task: Task, context: StepContext) -> Iterator[str]:
    """How this Task differs from the span's. Call it after the span's steps: it loads samples."""
    for name, old in (span.task or record.manifest.get("task", {})).items():
        now = vars(task).get(name, old)
        now = os.fspath(now) if isinstance(now, os.PathLike) else now
        if str(now) != str(old):
            yield f"The Task's {name} was {old!r}, and is now {now!r}."
    size = context.source.descriptions["dataset()"].partition(",")[0]
    before = span.dataset or record.manifest.get("shape", {}).get("dataset()", size)
    if not before.startswith(size):
        yield f"dataset() had {before.partition(',')[0]}, and now has {size}."
    elif span.samples:
        digests = data_digests(context, Findings())
        if digests.get("dataset()", span.samples) != span.samples:
            yield "The samples of dataset() differ from the run's."


def of_process(span: Span, context: StepContext) -> Iterator[str]:
    """How this process differs from the span's workers."""
    if span.hardware and span.hardware != (here := hardware(context.mesh.device)):
        yield (
            f"The run had other hardware or libraries ({span.hardware}) than this process "
            f"({here}), so they agree only up to rounding."
        )
    if span.hash_seed is None:
        yield "The run had no fixed hash seed, which matters if the Task goes through a set."
    elif span.hash_seed != own_hash_seed():
        yield (
            f"The run's hash seed was {span.hash_seed}. If the Task goes through a set, start "
            f"Python with PYTHONHASHSEED={span.hash_seed}, as `elastic replay` does."
        )
    train = context.config.train
    if not train.deterministic:
        yield "With train.deterministic false, the bits depend on the number of workers."
    elif train.deterministic_kernels is False:
        yield "With train.deterministic_kernels false, a kernel may give other bits each time."
    if context.config.run.init_from:
        yield "The first weights come from run.init_from, which may have changed since."


def of_run(record: RunRecord) -> Iterator[str]:
    """What the run's own record says against equal bits."""
    if record.overrides:
        keys = ", ".join(each.partition("=")[0] for each in record.overrides)
        yield f"The replay overrides {keys}."
    resumes = [event.step for event in record.events if event.kind == "resume"]
    if resumes and any(span.assumed for span in record.spans):
        yield (
            f"The run was resumed at step {resumes[-1]}, and its folder does not say which "
            "settings held before. If they were others, give them as overrides."
        )
    if dispute := unsettled(record.events):
        yield f"The run had a dispute that was never settled: {dispute.message}."
    for event in record.events:
        if event.kind == "warning" and _ABOUT_BITS.search(event.message):
            yield f"The run warned: {event.message}."
        elif event.kind == "drift" and event.step > record.start:
            yield f"The run had a faulty worker: {event.message}."
