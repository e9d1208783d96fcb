"""Building the Task that a config's `task` section names."""

import contextlib
import difflib
import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from importlib import import_module
from typing import Any

from elastic.driver.task_section import NOT_RECORDED
from elastic.errors import ConfigError, ElasticError, TaskError
from elastic.task import Task


def build_task(section: Mapping[str, Any]) -> Task:
    arguments = dict(section)
    target = arguments.pop("_target_", None)
    factory = find_target(target)
    with _building(target):
        _check_arguments(factory, target, arguments)
        task = factory(**arguments)
    if not isinstance(task, Task):
        raise ConfigError(
            f"task._target_: {target} returned a {type(task).__name__}, not an elastic.Task."
        )
    return task


def find_target(target: Any) -> Any:
    """Imports the subclass of Task, or the function, that `target` names."""
    parts = target.replace(":", ".").split(".") if isinstance(target, str) else []
    if len(parts) < 2 or not all(part.isidentifier() for part in parts):
        raise ConfigError(
            f"task._target_ is {'missing' if target is None else repr(target)}. Give the dotted "
            "path of a Task: elastic.recipes.TextGPT, or mine.MyTask for a class in ./mine.py."
        )
    # As `python -m` does; a console script starts without the current folder on its path.
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    with _building(target):
        factory = _find(parts)
    if not callable(factory) or (inspect.isclass(factory) and not issubclass(factory, Task)):
        raise ConfigError(f"task._target_: {target} is not a subclass of elastic.Task.")
    return factory


@contextlib.contextmanager
def _building(target: str) -> Iterator[None]:
    try:
        yield
    except ElasticError:
        raise
    except Exception as error:
        raise TaskError(f"Building {target} failed:\n{_users_traceback(error)}") from None


def _find(parts: list[str]) -> Any:
    found: Any = None
    for depth, part in enumerate(parts):
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        name = ".".join(parts[: depth + 1])
        try:
            found = import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}."):
                raise  # the module exists, and something that it imports does not
            if depth:
                problem = f"{'.'.join(parts[:depth])} has no {part!r}."
                known = [*dir(found), *_modules(getattr(found, "__path__", []))]
            else:
                problem = f"no module {part!r} is installed or lies in {os.getcwd()}."
                known = ["elastic", *_modules([os.getcwd()])]
            raise ConfigError(f"task._target_: {problem}{_suggestion(part, known)}") from None
    return found


def _check_arguments(factory: Any, target: str, arguments: Mapping[str, Any]) -> None:
    parameters = inspect.signature(factory).parameters.values()
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for name in arguments:
            if name not in named:
                raise ConfigError(
                    f"task.{name} is no argument of {target}.{_suggestion(str(name), named)} "
                    f"It takes: {', '.join(named) or 'nothing'}."
                )
    for name, value in arguments.items():
        if isinstance(value, str) and value == NOT_RECORDED:
            raise ConfigError(
                f"The Task was passed from Python, and its run could not record task.{name}. "
                f"Add task.{name}=... to the command, or pass the Task from Python again."
            )
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise ConfigError(
                f"{target} needs task.{name}. Set it in the config, or add task.{name}=... "
                "to the command."
            )


def _modules(folders: Iterable[str]) -> list[str]:
    return [module.name for module in pkgutil.iter_modules(folders)]


def _suggestion(word: str, known: Iterable[str]) -> str:
    by_lower = {name.lower(): name for name in sorted(known, reverse=True)}
    close = difflib.get_close_matches(word.lower(), by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]}?" if close else ""


def _users_traceback(error: Exception) -> str:
    summary = traceback.TracebackException.from_exception(error)
    summary.stack[:] = [
        frame
        for frame in summary.stack
        if frame.filename != __file__ and "importlib" not in frame.filename
    ]
    return "".join(summary.format()).rstrip()
