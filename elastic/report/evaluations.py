"""Which of the history's columns are the same metric, scored on different evaluation sets."""

import re

import pyarrow as pa

from elastic.protocol.records import HAS_EVALUATION
from elastic.rundir.rows import COLUMNS, evaluation_columns

_LOSS = re.compile(r"eval_(.+)_loss")


def curves(history: pa.Table) -> dict[str, dict[str, str]]:
    """For each metric that is a number, its evaluations' columns by set. An unnamed set is ""."""
    numbers = [f.name for f in history.schema if f.type == pa.float64() and f.name not in COLUMNS]
    sets = _set_names(history, numbers)
    found: dict[str, dict[str, str]] = {}
    for column in numbers:
        if not column.startswith("eval_"):
            found.setdefault(column, {})
            continue
        rest = column.removeprefix("eval_")
        name = max((each for each in sets if rest.startswith(f"{each}_")), key=len, default="")
        found.setdefault(rest.removeprefix(f"{name}_") if name else rest, {})[name] = column
    return found


def _set_names(history: pa.Table, numbers: list[str]) -> list[str]:
    if HAS_EVALUATION not in history.column_names:
        return []
    named = history.filter(history[HAS_EVALUATION])
    scored = set(evaluation_columns(history))
    losses = [c for c in numbers if c in scored and named[c].null_count < len(named)]
    names = [found[1] for column in losses if (found := _LOSS.fullmatch(column))]
    # `eval_val_aux_loss` is no set `val_aux` where the Task has a metric `aux_loss`.
    metrics = {f"{name}_{metric}" for name in names for metric in numbers}
    return [name for name in names if f"{name}_loss" not in metrics]
