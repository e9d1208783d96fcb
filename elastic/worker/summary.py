"""Describing what a worker has built, for the coordinator to compare."""

from collections.abc import Iterator
from typing import Any

import xxhash

from elastic.protocol.worker import BuildSummary
from elastic.step.context import StepContext
from elastic.task import overrides


def summarize(context: StepContext, hardware: str) -> BuildSummary:
    """Manifests store these keys and texts, and a resume compares them: they must not change."""
    source = context.source
    optimizers = context.state.optimizers
    shape = dict(source.descriptions)
    for index, (name, parameter) in enumerate(context.state.parameters.items()):
        dtype = str(parameter.dtype).removeprefix("torch.")
        shape[f"parameter {name}"] = f"{dtype}{list(parameter.shape)} at position {index}"
    for key in context.state.model.state_dict().keys() - context.state.parameters.keys():
        shape[f"state {key}"] = "present"
    hyperparameters: dict[str, float] = {}
    for index, optimizer in enumerate(optimizers.all):
        groups = [sorted(optimizers.names[p] for p in g["params"]) for g in optimizer.param_groups]
        members_digest = xxhash.xxh3_64_hexdigest(repr(groups).encode())[:8]
        sizes = [len(group) for group in groups]
        shape[f"optimizer {index}"] = (
            f"{type(optimizer).__name__} over {sizes} parameters ({members_digest})"
        )
        for number, group in enumerate(optimizer.param_groups):
            where = f" (optimizer {index}, group {number})" if index or number else ""
            given = {**group, "lr": group.get("initial_lr", group.get("lr"))}
            hyperparameters |= {
                key + where: value
                for key, value in given.items()
                if isinstance(value, float) and key != "initial_lr"
            }
    for index, scheduler in enumerate(optimizers.schedulers):
        hyperparameters |= dict(_settings(scheduler.state_dict(), str(index)))
    shape["schedulers"] = ", ".join(map(str, optimizers.schedules.entries)) or "none"
    digests = context.search.digests if context.search else {}
    return BuildSummary(
        shape,
        hyperparameters,
        source.total_steps or 0,
        hardware,
        digests,
        source.knows_length,
        exporter=_exporter(context),
    )


def _exporter(context: StepContext) -> str:
    task = context.task
    if not (overrides(task, "export_model") or hasattr(context.state.model, "save_pretrained")):
        return ""
    home = next(kind for kind in type(task).__mro__ if "export_model" in vars(kind))
    return f"{home.__module__}.{home.__qualname__}.export_model"


def _settings(state: Any, number: str) -> Iterator[tuple[str, float]]:
    """The numbers in a new scheduler's state, such as its length, and in those that it holds."""
    for key, value in state.items() if isinstance(state, dict) else ():
        if isinstance(value, int | float) and not str(key).startswith("_"):
            yield f"{key} (scheduler {number})", value
        elif key == "_schedulers":
            for index, inner in enumerate(value):
                yield from _settings(inner, f"{number}.{index}")
