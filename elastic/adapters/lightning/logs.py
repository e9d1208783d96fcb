"""`self.log`: recording its calls, and reducing them over batches as Lightning does."""

import contextlib
import numbers
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torchmetrics import Metric

from elastic import TaskError
from elastic.adapters.lightning.library import package_of
from elastic.adapters.lightning.metrics import metrics_of

Entry = dict[str, Any]
"""One call of `self.log`, or several reduced. A dict, since it travels and is saved."""
RESERVED = (
    *("step", "epoch", "loss", "grad_norm", "lr", "skipped", "workers", "time"),
    "has_evaluation",
)
_STEP_HOOKS = ("training_step", "on_train_batch_end")
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "max": "max", "min": "min"}


def column(name: str) -> str:
    """The history's column for a logged name. An evaluation puts `eval_` before it."""
    return f"logged_{name}" if name in RESERVED or name.startswith("eval_") else name


@dataclass
class Recording:
    """Where `self.log` writes while a hook runs."""

    hook: str
    batch: Any = None
    samples: int = 1
    suffix: str = ""
    """Tells one of several validation loaders."""
    entries: list[Entry] = field(default_factory=list)


class Log:
    """Stands in for a module's `log` method, through which `log_dict` goes too."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.current: Recording | None = None

    def __deepcopy__(self, memo: Any) -> "Log":
        return self  # a copy of the module, such as an average of it, logs to the same run

    @contextlib.contextmanager
    def recording(self, recording: Recording) -> Iterator[list[Entry]]:
        self.current = recording
        try:
            yield recording.entries
        finally:
            self.current = None

    def __call__(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        if (current := self.current) is None:
            raise TaskError(
                f"self.log({name!r}) was called outside of training and validation. Call it in a "
                "step, or in a hook of an epoch."
            )
        by_step = current.hook in _STEP_HOOKS
        entry: Entry = {
            "name": name + (current.suffix if add_dataloader_idx else ""),
            "on_step": by_step if on_step is None else bool(on_step),
            "on_epoch": not by_step if on_epoch is None else bool(on_epoch),
        }
        if isinstance(value, Metric):
            entry["metric"] = metric_attribute or self._name_of(value, name)
        else:
            entry["value"] = _scalar(name, value)
            entry["reduce"] = _reduction(name, reduce_fx)
            if batch_size is None and entry["on_epoch"] and entry["reduce"] == "mean":
                batch_size = self._batch_size(current)
            entry["weight"] = float(current.samples if batch_size is None else batch_size)
        current.entries.append(entry)

    def _name_of(self, metric: Metric, logged: str) -> str:
        for name, each in metrics_of(self._module).items():
            if each is metric:
                return name
        raise TaskError(
            f"The {type(metric).__name__} logged as {logged!r} is no submodule. Keep it in an "
            "attribute of the module, or in a ModuleDict."
        )

    def _batch_size(self, current: Recording) -> int:
        if current.batch is None:
            return current.samples
        package = package_of(self._module, "LightningModule")
        assert package
        return import_module(f"{package.__name__}.utilities.data").extract_batch_size(current.batch)


def _scalar(name: str, value: Any) -> torch.Tensor | float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value.detach().clone()
    if isinstance(value, numbers.Real):
        return float(value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TaskError(
        f"self.log({name!r}) got a {type(value).__name__}{shape}. Log one number, or a metric "
        "that computes one."
    )


def _reduction(name: str, reduce_fx: Any) -> str:
    known = {getattr(torch, each): each for each in _REDUCTIONS.values()}
    found = _REDUCTIONS.get(reduce_fx.lower()) if isinstance(reduce_fx, str) else None
    if found := found or known.get(reduce_fx):
        return found
    raise TaskError(f"self.log({name!r}) has reduce_fx={reduce_fx!r}. Use mean, sum, max or min.")


def accumulate(totals: dict[str, Entry], entries: Iterable[Entry]) -> dict[str, Entry]:
    """Add the entries to `totals`, which is by name, and return that."""
    for entry in entries:
        total = totals.get(name := entry["name"])
        if "metric" in entry:
            totals[name] = entry
        elif total is None or "metric" in total or not total["weight"]:
            totals[name] = entry | {"value": float(entry["value"])}
        else:
            old, new = total["value"], float(entry["value"])
            weight = total["weight"] + entry["weight"]
            mean = (old * total["weight"] + new * entry["weight"]) / weight
            reduced = {"mean": mean, "sum": old + new, "max": max(old, new), "min": min(old, new)}
            totals[name] = entry | {"value": reduced[entry["reduce"]], "weight": weight}
    return totals


def values(module: nn.Module, totals: dict[str, Entry]) -> dict[str, float]:
    """By name. Logged metrics are computed on the state that they hold now."""
    found = {}
    for name, total in totals.items():
        if "metric" not in total:
            found[name] = total["value"]
        elif (metric := _metric(module, total)).update_count or any(
            each.update_count for each in metrics_of(metric).values()
        ):
            found[name] = float(_scalar(name, metric.compute()))
    return found


def reset_logged_metrics(module: nn.Module, totals: dict[str, Entry]) -> None:
    for total in totals.values():
        if "metric" in total:
            _metric(module, total).reset()


def _metric(module: nn.Module, entry: Entry) -> Any:
    return module.get_submodule(entry["metric"])
