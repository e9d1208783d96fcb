"""An optimizer's state dict under parameter names, which are the same on every worker and mesh."""

from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from elastic.comm.shards import is_sharded, local
from elastic.data.batches import to_device
from elastic.errors import TaskError

_DEVICE_OPTIONS = ("foreach", "fused", "capturable")
"""Options that depend on the device and the mesh. Loading keeps this worker's own values."""
_COUNTERS = ("step", "mu_product")
"""State that torch's optimizers keep on the CPU, unless they are fused or capturable."""


def by_name(
    optimizer: Optimizer, names: dict[torch.Tensor, str], path: str, follows: dict[str, str]
) -> dict[str, Any]:
    """The optimizer's state dict, with its state keyed by parameter name and not by number.

    Each state tensor that is shaped like its parameter is entered in `follows`: its path under
    `path`, to the parameter's name. Loading shards such a tensor as that parameter is sharded.
    """
    saved = dict(optimizer.state_dict())
    numbers = _numbers(optimizer, saved)
    saved["param_groups"] = [
        {key: value for key, value in group.items() if key not in ("params", "param_names")}
        for group in saved["param_groups"]
    ]
    states = dict(saved["state"])
    saved["state"] = {}
    for parameter in sorted(numbers, key=names.__getitem__):
        name = names[parameter]
        state = states.pop(numbers[parameter], None)
        if state:
            saved["state"][name] = state
        for key, value in (state or {}).items():
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dim():
                follows[f"{path}/state/{name}/{key}"] = name
            elif is_sharded(value):
                raise TaskError(
                    f"{type(optimizer).__name__} keeps {key!r} for {name} in a shape other than "
                    "the parameter's, which cannot be sharded. On a mesh, use an element-wise "
                    "optimizer such as AdamW or SGD."
                )
    return saved | {"state_of_no_parameter": states} if states else saved


def load(optimizer: Optimizer, saved: dict[str, Any], stepped: dict[str, torch.Tensor]) -> None:
    """Load what `by_name` returned. `stepped` has the tensors that the optimizer steps, by name."""
    fresh = optimizer.state_dict()
    numbers = _numbers(optimizer, fresh)
    groups = [
        own | group | {key: own[key] for key in _DEVICE_OPTIONS if key in own}
        for own, group in zip(fresh["param_groups"], saved["param_groups"], strict=True)
    ]
    group_of = {number: group for group in groups for number in group["params"]}
    states = {}
    for name, state in saved["state"].items():
        parameter = stepped[name]
        number = numbers[stepped[name]]
        states[number] = {k: _placed(k, v, parameter, group_of[number]) for k, v in state.items()}
    others = saved.pop("state_of_no_parameter", {})
    # `load_state_dict` fails on numpy arrays, and casts tensors to their parameter's dtype. So the
    # exact values are put in afterwards, through the live dicts that `state_dict()` returns.
    plain = {
        number: {key: value for key, value in state.items() if not isinstance(value, np.ndarray)}
        for number, state in states.items()
    }
    optimizer.load_state_dict(saved | {"state": plain | others, "param_groups": groups})
    live = optimizer.state_dict()["state"]
    for number, state in states.items():
        live[number].update(state)


def _numbers(optimizer: Optimizer, state_dict: dict[str, Any]) -> dict[torch.Tensor, int]:
    """The number under which `state_dict` lists each parameter."""
    try:
        if isinstance(state_dict["state"], dict):
            groups = zip(optimizer.param_groups, state_dict["param_groups"], strict=True)
            return {
                parameter: number
                for live, saved in groups
                for parameter, number in zip(live["params"], saved["params"], strict=True)
            }
    except (KeyError, TypeError, ValueError):
        pass
    raise TaskError(
        f"{type(optimizer).__name__}.state_dict() lacks the 'state' and 'param_groups' of a torch "
        "Optimizer. If it combines several optimizers, return those from optimizer() as a list."
    )


def _placed(key: str, value: Any, parameter: torch.Tensor, group: dict[str, Any]) -> Any:
    """`value` on the device where the optimizer expects it."""
    if is_sharded(value):
        return value
    counter = isinstance(value, torch.Tensor) and key in _COUNTERS
    if counter and not (group.get("fused") or group.get("capturable")):
        return value.cpu()
    device = local(parameter).device
    return value.to(device) if isinstance(value, torch.Tensor) else to_device(value, device)
