"""Optimizers' state dicts under parameter names, which are the same on every worker and mesh."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer

from elastic.comm.shards import is_sharded, local
from elastic.data.batches import to_device
from elastic.errors import TaskError
from elastic.state.codec import is_code
from elastic.state.optimizers import Optimizers
from elastic.state.part import Reader, Recorder
from elastic.state.wrappers import members, refill, same_containers, wrapped

_DEVICE_OPTIONS = ("foreach", "fused", "capturable")
"""Options that depend on the device and the mesh. Loading keeps this worker's own values."""
_COUNTERS = ("step", "mu_product")
"""State that torch's optimizers keep on the CPU, unless they are fused or capturable."""
_MEMBERS = ("params", "param_names")
_OTHERS = "state_of_no_parameter"


class OptimizerStates:
    """The state dict of each optimizer, wrapped ones too.

    A wrapper's may have a form of its own. Its `state` and `param_groups` then stand in for it.
    """

    audited = True

    def __init__(self, optimizers: Optimizers) -> None:
        self._optimizers = optimizers
        self._built_keys = [list(map(set, each.param_groups)) for each in optimizers.family]

    def describe(self, name: str, recorder: Recorder) -> Any:
        optimizers = self._optimizers
        described = []
        for index, optimizer in enumerate(optimizers.family):
            saved, numbers = state_dict(optimizer)
            if numbers is None and index < len(optimizers.all) and not wrapped(optimizer):
                raise TaskError(
                    f"{type(optimizer).__name__}.state_dict() lacks the 'state' and "
                    "'param_groups' of a torch Optimizer. Add its own entries to those of "
                    "super().state_dict()."
                )
            saved["param_groups"] = [
                {key: value for key, value in group.items() if key not in _MEMBERS}
                for group in saved["param_groups"]
            ]
            described.append(saved | by_name(optimizer, saved["state"], numbers, optimizers))
        for saved in described:
            note_followers(saved["state"], optimizers, recorder)
        return optimizers.codec.encode(described, name, recorder.keep)

    def restore(self, saved: Any, reader: Reader) -> None:
        optimizers = self._optimizers
        # Format 1 has no entries for wrapped optimizers. Wrappers go last, to have the last word.
        for index, each in reversed(list(enumerate(optimizers.codec.decode(saved, reader.fetch)))):
            with same_containers(optimizers.family):
                _load(optimizers.family[index], each, self._built_keys[index], optimizers)


def state_dict(optimizer: Optimizer) -> tuple[dict[str, Any], dict[torch.Tensor, int] | None]:
    """Its state dict, and the number under which that lists each parameter.

    If that has another form than torch's: the live `state` and `param_groups`, and None.
    """
    saved = optimizer.state_dict()
    try:
        if isinstance(saved["state"], dict):
            groups = zip(optimizer.param_groups, saved["param_groups"], strict=True)
            return dict(saved), {
                parameter: number
                for live, listed in groups
                for parameter, number in zip(live["params"], listed["params"], strict=True)
            }
    except (KeyError, TypeError, ValueError):
        pass
    return {"state": optimizer.state, "param_groups": optimizer.param_groups}, None


def by_name(
    optimizer: Optimizer,
    states: dict[Any, Any],
    numbers: dict[torch.Tensor, int] | None,
    optimizers: Optimizers,
) -> dict[str, Any]:
    """`states`, which are keyed by these `numbers` or else by parameter, under names."""
    rest = dict(states)
    named = {}
    for parameter in sorted(members(optimizer), key=optimizers.names.__getitem__):
        name = optimizers.names[parameter]
        if state := rest.pop(numbers[parameter] if numbers else parameter, None):
            named[name] = state
        for key, value in (state or {}).items():
            if is_sharded(value) and value.shape != parameter.shape:
                raise TaskError(
                    f"{type(optimizer).__name__} keeps {key!r} for {name} in a shape other than "
                    "the parameter's, which cannot be sharded. On a mesh, use an element-wise "
                    "optimizer such as AdamW or SGD."
                )
    return {"state": named, _OTHERS: rest} if rest else {"state": named}


def note_followers(named: dict[str, Any], optimizers: Optimizers, recorder: Recorder) -> None:
    """Loading shards each tensor that is shaped like its parameter as that parameter is sharded."""
    for name, state in named.items():
        parameter = optimizers.stepped[name]
        for value in leaves(state):
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape and value.dim():
                recorder.follow(value, name, parameter)


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list | tuple | deque):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)
    else:
        yield value


def put_state(optimizer: Optimizer, saved: dict[str, Any], optimizers: Optimizers) -> None:
    """Make what `by_name` returned the live `state`."""
    refill(optimizer.state, _placed_states(optimizer, saved, optimizers) | saved.get(_OTHERS, {}))


def _load(
    optimizer: Optimizer, saved: dict[str, Any], built_keys: list[set[str]], optimizers: Optimizers
) -> None:
    fresh, numbers = state_dict(optimizer)
    groups = [
        {k: v for k, v in own.items() if k in built or k in _MEMBERS or is_code(v)}
        | group
        | {key: own[key] for key in _DEVICE_OPTIONS if key in own}
        for own, built, group in zip(
            fresh["param_groups"], built_keys, saved["param_groups"], strict=True
        )
    ]
    if numbers is None:
        for live, group in zip(optimizer.param_groups, groups, strict=True):
            refill(live, group)
        put_state(optimizer, saved, optimizers)
        return
    verbatim = [
        {key: value for key, value in group.items() if own.get(key) is live.get(key)}
        for live, own, group in zip(
            optimizer.param_groups, fresh["param_groups"], groups, strict=True
        )
    ]
    states = {numbers[p]: s for p, s in _placed_states(optimizer, saved, optimizers).items()}
    others = saved.pop(_OTHERS, {})
    # `load_state_dict` fails on some iterables, casts tensors to their parameter's dtype, and
    # copies the groups' tensors. So the exact values are put in afterwards, into the live dicts.
    plain = {
        number: {
            key: value
            for key, value in state.items()
            if not any(isinstance(leaf, np.ndarray | range) for leaf in leaves(value))
        }
        for number, state in states.items()
    }
    optimizer.load_state_dict(saved | {"state": plain | others, "param_groups": groups})
    loaded = optimizer.state_dict()["state"]
    for number, state in states.items():
        loaded[number].update(state)
    for live, group in zip(optimizer.param_groups, verbatim, strict=True):
        live.update(group)


def _placed_states(
    optimizer: Optimizer, saved: dict[str, Any], optimizers: Optimizers
) -> dict[torch.Tensor, Any]:
    group_of = {p: group for group in optimizer.param_groups for p in group["params"]}
    states = {optimizers.stepped[name]: state for name, state in saved["state"].items()}
    for parameter, state in states.items():
        state.update({k: _placed(k, v, parameter, group_of[parameter]) for k, v in state.items()})
    return states


def _placed(key: str, value: Any, parameter: torch.Tensor, group: dict[str, Any]) -> Any:
    """`value` on the device where the optimizer expects it."""
    device = local(parameter).device
    if isinstance(value, torch.Tensor) and not is_sharded(value):
        on_host = key in _COUNTERS and not (group.get("fused") or group.get("capturable"))
        return value.to("cpu" if on_host else device)
    tensors = [leaf for leaf in leaves(value) if isinstance(leaf, torch.Tensor)]
    if all(is_sharded(tensor) or tensor.device == device for tensor in tensors):
        return value
    return to_device(value, device)
