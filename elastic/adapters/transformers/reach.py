"""The plain values that a Trainer's loss and data could read, and so a callback could steer."""

import functools
import gc
import inspect
import sys
from collections import deque
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch
from transformers import TrainerState

_LIBRARIES = {"accelerate", "datasets", "elastic", "numpy", "peft", "sentence_transformers"}
_LIBRARIES |= {"torch", "transformers", "trl", *sys.stdlib_module_names} - {"argparse", "types"}
"""Their objects are not searched. The two exceptions have namespaces, which hold settings."""
_OF_THE_DRIVER = ("callback_handler", "control", "state", "log", "__init__")
_MOST_ITEMS = 64
"""A larger container or tensor is data, and only its length counts."""
_MOST_VALUES = 2000
"""The nearest ones, since the search runs around every hook."""


def reachable_values(trainer: Any) -> dict[str, str]:
    """As text, by name: attributes, items, and the variables that the user's functions use."""
    pending = deque(_roots(trainer))
    seen = {id(trainer): trainer}
    values: dict[str, str] = {}
    while pending and len(values) < _MOST_VALUES:
        name, value = pending.popleft()
        if isinstance(value, int | float | str | None):
            values[name] = repr(value)
        elif id(value) not in seen:
            seen[id(value)] = value
            values[name] = _content(value)
            pending.extend(_parts(name, value))
    return values


def _roots(trainer: Any) -> Iterator[tuple[str, Any]]:
    for name, value in (_methods(type(trainer)) | vars(trainer)).items():
        if name not in _OF_THE_DRIVER:
            yield f"trainer.{name}", value
    for name, value in vars(trainer.state).items():
        if name not in TrainerState.__dataclass_fields__:
            yield f"state.{name}", value


def _content(value: Any) -> str:
    if isinstance(value, torch.Tensor) and not value.is_meta and value.numel() <= _MOST_ITEMS:
        return repr(value.tolist())
    return str(len(value)) if isinstance(value, dict | list | set | deque) else ""


def _parts(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict | list | tuple):
        if len(value) <= _MOST_ITEMS:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from ((f"{name}[{key!r}]", item) for key, item in items)
    elif isinstance(value, functools.partial):
        yield from _parts(name, (value.func, value.args, value.keywords))
    elif inspect.ismethod(value):
        yield from ((name, part) for part in (value.__self__, value.__func__))
    elif inspect.isfunction(value):
        if _is_users(value):
            yield from _variables(value)
    elif _is_users(value if inspect.isclass(value) else type(value)):
        own = getattr(value, "__dict__", {})
        for key, part in (_methods(type(value)) | dict(own)).items():
            if not key.startswith(("on_", "__init")):  # a callback's hooks are not training
                yield f"{name}.{key}", part


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name != "__class__" and (held := gc.get_referents(cell)):  # a cell may be empty
            yield name, held[0]
    for name in _names(code):
        if name in function.__globals__:
            yield name, function.__globals__[name]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _methods(kind: type) -> dict[str, Any]:
    """With the class attributes, of those of its classes that are the user's."""
    return {
        k: v for base in reversed(kind.__mro__) if _is_users(base) for k, v in vars(base).items()
    }


def _is_users(definition: Any) -> bool:
    return (definition.__module__ or "").partition(".")[0] not in _LIBRARIES
