"""From an evaluation's `Loss.outputs` to the values of `Task.eval_metrics`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from elastic.comm.shards import whole
from elastic.errors import TaskError
from elastic.step.context import StepContext
from elastic.step.loss_stats import scalars
from elastic.util.seeds import seed_all

MOST_CHARACTERS = 1_000_000


def metrics_of(context: StepContext, outputs: list[dict[str, Any]]) -> Mapping[str, Any]:
    """`Task.eval_metrics` of these micro-batches' outputs, under its seed."""
    seed_all(context.config.run.seed, "eval_metrics")
    return context.task.eval_metrics(joined(outputs))


def checked_metrics(metrics: object) -> dict[str, float | str]:
    if not isinstance(metrics, Mapping):
        raise TaskError(f"eval_metrics() returned {type(metrics).__name__}, not a dict.")
    texts = {name: text for name in metrics if (text := _text(name, metrics[name])) is not None}
    numbers = scalars({**metrics, **dict.fromkeys(texts, 0.0)}, "eval_metrics()")  # checks all keys
    return {**numbers, **texts}


def _text(name: str, value: Any) -> str | None:
    """A string, or a list of them as one with a line for each. None for anything else."""
    lines = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(line, str) for line in lines):
        return None
    if len(text := "\n".join(lines)) > MOST_CHARACTERS:
        raise TaskError(
            f"eval_metrics()[{name!r}] is a text of {len(text):,} characters, over the limit of "
            f"{MOST_CHARACTERS:,}. Return a few samples. trainer.evaluate() gives all outputs."
        )
    return str(text)


def on_cpu(outputs: Mapping[str, Any]) -> dict[str, Any]:
    def moved(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(moved, value))
        if isinstance(value, Mapping):
            return on_cpu(value)
        if not isinstance(value, torch.Tensor):
            return value
        # Pickling a view would send all the memory behind it, so this is always a copy.
        return whole(value).to("cpu", copy=True)

    return {name: moved(value) for name, value in outputs.items()}


def joined(outputs: list[dict[str, Any]]) -> dict[str, Any]:
    joined: dict[str, Any] = {}
    for name in dict.fromkeys(name for each in outputs for name in each):
        parts = [each[name] for each in outputs if name in each]
        try:
            if isinstance(parts[0], torch.Tensor):
                joined[name] = torch.cat([torch.atleast_1d(part) for part in parts])
            elif isinstance(parts[0], np.ndarray):
                joined[name] = np.concatenate([np.atleast_1d(part) for part in parts])
            elif isinstance(parts[0], list | tuple):
                joined[name] = [item for part in parts for item in part]
            else:
                joined[name] = parts
        except (RuntimeError, ValueError, TypeError) as error:
            raise TaskError(
                f"Loss.outputs[{name!r}] cannot be joined along its first dimension: {error} "
                "Pad it to one shape, or return a list."
            ) from None
    return joined
