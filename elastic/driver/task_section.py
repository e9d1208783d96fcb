"""The `task` section of config.yaml, for a Task that was passed from Python."""

import enum
import inspect
import numbers
import os
import sys
from dataclasses import replace
from typing import Any

from elastic.config import Config, is_secret
from elastic.task import Task

NOT_RECORDED = "<not recorded>"
_MOST_ITEMS = 100
_MOST_CHARACTERS = 2000
_DEEPEST = 3


def with_task_section(config: Config, task: Task) -> Config:
    """`config`, with the Task's class and arguments unless it names a Task already.

    An argument's value is that of the attribute of its name. Without a `_target_` to rebuild the
    Task from, all of its plain attributes are recorded.
    """
    if "_target_" in config.task:
        return config
    kind = type(task)
    attributes = vars(task)
    parameters, takes_any = _parameters(kind)
    target = _import_path(kind)
    section: dict[str, Any] = {"_target_": target} if target else {}
    for name, parameter in parameters.items():
        value = attributes.get(name, attributes.get(f"_{name}", parameter.empty))
        if _is_plain(value):
            section[name] = value
        elif value is parameter.empty or value is not parameter.default:
            section[name] = NOT_RECORDED
    if takes_any or not target:
        section |= {k: v for k, v in attributes.items() if not k.startswith("_") and _is_plain(v)}
    public = {k: "<redacted>" if is_secret(config, k, v) else v for k, v in section.items()}
    return replace(config, task=public | config.task)


def _import_path(kind: type) -> str | None:
    found: Any = sys.modules.get(kind.__module__)
    if kind.__module__ in ("__main__", "__mp_main__") or not getattr(found, "__spec__", None):
        return None
    for name in kind.__qualname__.split("."):
        found = getattr(found, name, None)
    return f"{kind.__module__}.{kind.__qualname__}" if found is kind else None


def _parameters(kind: type) -> tuple[dict[str, inspect.Parameter], bool]:
    """The constructor's parameters, and whether it takes any other keyword too.

    `**keywords` are taken to go to the next base that has a constructor.
    """
    named: dict[str, inspect.Parameter] = {}
    takes_any = False
    for base in kind.__mro__:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *own = inspect.signature(constructor).parameters.values()
            by_name = [p for p in own if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
            named |= {p.name: p for p in by_name if p.name not in named}
            if not (takes_any := any(p.kind is p.VAR_KEYWORD for p in own)):
                break
    return named, takes_any


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether it is a setting that YAML can hold, and not data."""
    if isinstance(value, enum.Enum):
        return False
    if isinstance(value, dict | list | tuple):
        if depth >= _DEEPEST or len(value) > _MOST_ITEMS:
            return False
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return all(_is_plain(item, depth + 1) for item in items)
    if isinstance(value, str):
        return len(value) <= _MOST_CHARACTERS
    return value is None or isinstance(value, numbers.Real | os.PathLike)
