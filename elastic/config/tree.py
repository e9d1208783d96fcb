"""A config on its way to being checked: dicts, lists and leaves, within limits."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from omegaconf import OmegaConf

from elastic.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000

KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class Leaf:
    value: Any
    bare: bool = False
    """Unquoted text, whose type the key decides: `1.10` is a name here and a number there."""
    resolved: bool = False
    """A `${` in it is only text."""
    written: str | None = None
    """The interpolation that stands for it, if it came from the environment."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path)) or "the config"


class Places(dict[KeyPath, str]):
    """Where keys were given: a file's line, or an override."""

    def error(self, path: KeyPath, problem: str) -> ConfigError:
        known = (self[path[:n]] for n in range(len(path), -1, -1) if path[:n] in self)
        place = next(known, None)
        return ConfigError(f"{place}: {problem}" if place else problem)


class Budget:
    """Counts values as they are made, so that an expansion is refused before it is built."""

    def __init__(self, places: Places) -> None:
        self._places = places
        self._values = self._characters = 0

    def spend(self, path: KeyPath, value: Any = None) -> None:
        self._values += 1
        self._characters += len(value) if isinstance(value, str) else 0
        if len(path) > MAX_DEPTH:
            problem = f"{dotted(path[:3])} nests deeper than the limit of {MAX_DEPTH} levels"
        elif self._values > MAX_VALUES:
            problem = f"the config expands to more than the limit of {MAX_VALUES:,} values"
        elif self._characters > MAX_CHARACTERS:
            problem = f"the config expands to more than the limit of {MAX_CHARACTERS:,} characters"
        else:
            return
        raise self._places.error(
            path,
            f"{problem}. Look for an alias or interpolation that repeats itself, and keep bulk "
            "data in a file that the Task opens.",
        )


def to_tree(value: Any, budget: Budget, path: KeyPath = ()) -> Any:
    """A copy of Python data, or of another tree, that shares no container with it."""
    budget.spend(path, value.value if isinstance(value, Leaf) else value)
    if isinstance(value, Leaf):
        return value
    if OmegaConf.is_config(value):
        value = OmegaConf.to_container(value, resolve=False)
    elif dataclasses.is_dataclass(value) and len(path) < 2 and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: to_tree(item, budget, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_tree(item, budget, (*path, index)) for index, item in enumerate(value)]
    return Leaf(value)


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Leaf]]:
    if isinstance(tree, Leaf):
        yield path, tree
        return
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        yield from leaves(item, (*path, key))


def key_in(node: Any, name: Any) -> Any:
    """The key or index under which `node` holds what a dotted path calls `name`, or None."""
    number = int(name) if re.fullmatch(r"-?[0-9]{1,18}", str(name)) else None
    if isinstance(node, dict):
        return name if name in node else number if number in node else None
    if isinstance(node, list) and number is not None and -len(node) <= number < len(node):
        return number % len(node)
    return None


def find(tree: Any, path: KeyPath) -> Any:
    for name in path:
        if (key := key_in(tree, name)) is None:
            return None
        tree = tree[key]
    return tree
