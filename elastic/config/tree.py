"""A config before it is checked: a tree of plain dicts and lists, built within limits."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

from omegaconf import OmegaConf

from elastic.errors import ConfigError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 4_000_000

KeyPath = tuple[Any, ...]


@dataclass(frozen=True)
class Resolved:
    """The result of an interpolation. A `${` or `???` in it is only text."""

    value: Any
    written: str | None = None
    """The interpolation to show in place of a value that came from the environment."""

    def __str__(self) -> str:
        return str(self.value)

    @classmethod
    def of(cls, value: Any) -> Any:
        """`value` marked as resolved, unless it is a container or already marked."""
        return value if isinstance(value, dict | list | cls) else cls(value)


class Places(dict[KeyPath, str]):
    """Where each key was given: a line of a file, or an override."""

    def error(self, path: KeyPath, problem: str) -> ConfigError:
        """An error that names the key at `path` and its place. `problem` completes the sentence."""
        known = (f"{self[path[:n]]}: " for n in range(len(path), -1, -1) if path[:n] in self)
        return ConfigError(f"{next(known, '')}{dotted(path)} {problem}")


@dataclass
class Budget:
    """Counts values as they are made, so that an expansion is refused before it is built."""

    places: Places
    values: int = 0
    characters: int = 0

    def spend(self, path: KeyPath, value: Any) -> None:
        self.values += 1
        self.characters += len(value) if isinstance(value, str) else 0
        if len(path) > MAX_DEPTH:
            raise self.places.error(path, f"nests deeper than the limit of {MAX_DEPTH} levels.")
        if self.values > MAX_VALUES or self.characters > MAX_CHARACTERS:
            limit = f"passes the limit of {MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            advice = "Look for a repeating alias or interpolation, and keep bulk data in a file."
            raise self.places.error(path, f"{limit} for a config. {advice}")

    def copy(self, value: Any, path: KeyPath = ()) -> Any:
        """`value` as a tree that shares no container with it."""
        self.spend(path, value.value if isinstance(value, Resolved) else value)
        value = OmegaConf.to_container(value) if OmegaConf.is_config(value) else value
        if isinstance(value := unfolded(value, path), Mapping):
            return {key: self.copy(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.copy(item, (*path, index)) for index, item in enumerate(value)]
        return value


def unfolded(value: Any, path: KeyPath) -> Any:
    """A Config or one of its sections as a dict. Deeper dataclasses are a Task's arguments."""
    if len(path) < 2 and is_dataclass(value) and not isinstance(value, type | Resolved):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return value


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path)) or "a config"


def map_leaves(tree: Any, change: Callable[[Any, KeyPath], Any], path: KeyPath = ()) -> Any:
    if isinstance(tree, dict):
        return {key: map_leaves(item, change, (*path, key)) for key, item in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(item, change, (*path, index)) for index, item in enumerate(tree)]
    return change(tree, path)


def key_in(node: Any, name: Any) -> Any:
    """The key or index of `node` that `name`, one part of a dotted path, stands for, or None."""
    number = int(name) if re.fullmatch(r"-?[0-9]{1,18}", str(name)) else None
    if isinstance(node, list) and number is not None and -len(node) <= number < len(node):
        return number % len(node)
    return next((key for key in (name, number) if isinstance(node, dict) and key in node), None)


def find(tree: Any, path: KeyPath) -> Any:
    """The node at `path`, or `...` if there is none: None is a value."""
    for name in path:
        tree = ... if (key := key_in(tree, name)) is None else tree[key]
    return tree
