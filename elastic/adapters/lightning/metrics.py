"""The states of torchmetrics' objects. Each batch's state counts as one DDP rank's would."""

from typing import Any

import torch
from torch import nn
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities.data import dim_zero_max, dim_zero_min, dim_zero_sum

State = dict[str, Any]


def metrics_of(module: nn.Module) -> dict[str, Metric]:
    """By their names in the module, and set to keep to themselves."""
    found = {}
    for name, each in module.named_modules():
        if isinstance(each, Metric):
            if each.distributed_available_fn is not _never:  # a mesh has a default process group
                each.distributed_available_fn = _never
            found[name] = each
        elif isinstance(each, MetricCollection):
            _without_compute_groups(each)
    return found


def state_of(metric: Metric) -> State:
    """The lists are copied, since `reset()` empties them in place."""
    states = metric.metric_state.items()
    return {name: list(value) if isinstance(value, list) else value for name, value in states}


def tensors_of(metric: Metric) -> list[Any]:
    states = metric.metric_state.values()
    return [each for state in states for each in (state if isinstance(state, list) else [state])]


def load(metric: Metric, states: list[State]) -> None:
    """Give `metric` the union of these states."""
    for name, value in _merged(metric, states).items():
        setattr(metric, name, list(value) if isinstance(value, list) else value.clone())
    _set_updated(metric, len(states))


def compacted(metric: Metric, states: list[State]) -> list[State]:
    """One state in their place, if it can be merged with later ones to the same result."""
    exact = (dim_zero_sum, dim_zero_max, dim_zero_min)
    if all(reduce in exact for reduce in _reductions(metric).values()):
        return [_merged(metric, states)]
    return states


def _merged(metric: Metric, states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    merged: State = {}
    for name, reduce in _reductions(metric).items():
        parts = [state[name] for state in states]
        if isinstance(parts[0], list):
            merged[name] = [item for part in parts for item in part]
        elif len({part.shape for part in parts}) > 1 and reduce:
            merged[name] = reduce(parts)  # only joining them can work
        else:
            merged[name] = reduce(torch.stack(parts)) if reduce else torch.stack(parts)
    return merged


def _never() -> bool:
    return False


def _reductions(metric: Metric) -> dict[str, Any]:
    return metric._reductions


def _set_updated(metric: Metric, count: int) -> None:
    metric._update_count = count
    metric._computed = None


def _without_compute_groups(collection: MetricCollection) -> None:
    """Which metrics share a state would follow from the first batch that each worker sees."""
    if collection._enable_compute_groups:
        collection._enable_compute_groups = False
        collection._groups_checked = False
