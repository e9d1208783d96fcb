"""The plain values that a Trainer's loss and data could read, and so a callback could steer."""

import contextlib
import functools
import gc
import inspect
import math
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Iterator, Mapping
from types import CodeType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from transformers import TrainerState

_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_NAMESPACES = (SimpleNamespace, Namespace)
_OF_THE_DRIVER = ("accelerator", "callback_handler", "control", "state", "log", "__init__")
_MOST_ITEMS = 64
"""A larger container or tensor is data, and its items do not count."""
_MOST_VALUES = 2000
"""The nearest ones, since the search runs around every hook."""


def reachable_values(trainer: Any) -> dict[str, str]:
    """As text, by name: attributes, items, and the variables that the user's functions use."""
    pending = deque(_roots(trainer))
    seen = {id(trainer): trainer}
    values: dict[str, str] = {}
    while pending and len(values) < _MOST_VALUES:
        name, value = pending.popleft()
        with contextlib.suppress(Exception):  # a proxy or an odd tensor may raise at any look
            values[name] = _content(value)
            if id(value) not in seen:
                seen[id(value)] = value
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
    if isinstance(value, int | float | str | np.generic | None):
        return repr(value)
    if isinstance(value, torch.Tensor | np.ndarray):
        return repr(value.tolist()) if math.prod(value.shape) <= _MOST_ITEMS else ""
    if isinstance(value, dict | list | set | deque):
        return str(len(value))
    return str(id(value)) if callable(value) else ""  # a loss may be swapped for another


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
    elif inspect.isclass(value) or inspect.ismodule(value):
        if _is_users(value):
            yield from _attributes(name, vars(value), private=False)
    elif _is_users(type(value)) or isinstance(value, _NAMESPACES):
        yield from _attributes(name, _methods(type(value)) | vars(value), private=True)
    elif type(value).__module__.partition(".")[0] not in sys.stdlib_module_names:
        # A library's private attributes are caches and locks.
        yield from _attributes(name, vars(value) | vars(value).get("_buffers", {}), private=False)


def _attributes(name: str, space: Mapping[str, Any], private: bool) -> Iterator[tuple[str, Any]]:
    for key, value in space.items():
        is_hook = key.startswith(("on_", "__init"))  # these are no part of training
        if not is_hook and (private or not key.startswith("_")):
            yield f"{name}.{key}", value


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
    """Whether a function, class or module comes from no installed package."""
    module = definition.__name__ if inspect.ismodule(definition) else definition.__module__
    if module in sys.builtin_module_names:
        return False
    return not (getattr(sys.modules.get(module), "__file__", None) or "").startswith(_INSTALLED)
