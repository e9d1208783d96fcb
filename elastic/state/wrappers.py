"""Optimizers that hold other optimizers, as Lookahead does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

_INTERFACE = ("param_groups", "state", "step", "state_dict", "load_state_dict")


def is_optimizer(value: Any) -> bool:
    """Some wrappers, such as `schedulefree`'s, do not derive from `Optimizer`."""
    if isinstance(value, Optimizer):
        return True
    return all(hasattr(type(value), name) or name in attributes(value) for name in _INTERFACE)


def attributes(value: Any) -> dict[str, Any]:
    return {} if isinstance(value, type) else getattr(value, "__dict__", {})


def members(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def wrapped(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers in its attributes that step some of its own parameters."""
    own = set(members(optimizer))
    found = []
    for value in vars(optimizer).values():
        items = value.values() if isinstance(value, dict) else value
        for item in items if isinstance(value, dict | list | tuple) else [value]:
            if is_optimizer(item) and own.issuperset(members(item)):
                found.append(item)
    return found


def with_wrapped(optimizers: Sequence[Optimizer]) -> list[Optimizer]:
    """These optimizers, and after them all that they wrap, at any depth, each once."""
    found = list(optimizers)
    for optimizer in found:
        for inner in wrapped(optimizer):
            if not any(inner is known for known in found):
                found.append(inner)
    return found


@contextmanager
def same_containers(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """`load_state_dict` makes a new `state` and new groups. This moves their content to the old.

    A wrapper often shares those with the optimizer that it wraps, and must go on doing so.
    """
    before = [(each, each.state, each.param_groups, list(each.param_groups)) for each in optimizers]
    yield
    after: list[Any] = [(each.state, list(each.param_groups)) for each in optimizers]
    for (each, state, listed, groups), (new_state, new_groups) in zip(before, after, strict=True):
        for old, new in zip([state, *groups], [new_state, *new_groups], strict=True):
            if new is not old and isinstance(old, dict):
                refill(old, new)
        listed[:] = groups
        originals = {"state": state, "param_groups": listed}
        vars(each).update({name: originals[name] for name in originals if name in vars(each)})


def refill(target: dict[Any, Any], content: dict[Any, Any]) -> None:
    content = dict(content)
    target.clear()
    for key, value in content.items():  # a Counter's `update` would count
        target[key] = value
