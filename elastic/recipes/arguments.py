"""Converts and checks a recipe's arguments. From a variable or in quotes, they come as text."""

import math
from typing import Any

from elastic import ConfigError
from elastic.config.scalars import typed


def converted(value: Any, kind: type) -> Any:
    """`value` as an int, float or bool, if it spells one. All else is left for the check."""
    if kind is float and type(value) is int:
        return value
    result = typed(value, kind)
    return result if type(result) is kind else value


def check_counts(task: object, *names: str, least: int = 1) -> None:
    for name in names:
        value = _convert(task, name, int)
        if type(value) is not int or value < least:
            raise _wrong(task, name, f"a whole number, {least} or more")


def check_numbers(task: object, *names: str, below: float = math.inf) -> None:
    for name in names:
        value = _convert(task, name, float)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < below:
            limit = f" and below {below:g}" if below < math.inf else ""
            raise _wrong(task, name, f"a number, 0 or more{limit}")


def check_flags(task: object, *names: str) -> None:
    for name in names:
        if getattr(task, name) in ("0", "1"):
            _convert(task, name, int)
        if _convert(task, name, bool) not in (True, False, None):
            raise _wrong(task, name, "true or false")


def _convert(task: object, name: str, kind: type) -> Any:
    value = converted(getattr(task, name), kind)
    setattr(task, name, value)
    return value


def _wrong(task: object, name: str, wanted: str) -> ConfigError:
    return ConfigError(f"{type(task).__name__}: {name} is {getattr(task, name)!r}. Give {wanted}.")
