"""Loads a config: reads its source, applies overrides, resolves interpolations and checks it."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from omegaconf import MISSING, DictConfig

from elastic.config.bundled import bundled_configs, find_config
from elastic.config.interpolate import Interpolator
from elastic.config.scalars import Bare, other_reading, untyped
from elastic.config.schema import Config
from elastic.config.secrets import origins_of
from elastic.config.tree import Budget, KeyPath, Places, Resolved, find, key_in, map_leaves
from elastic.config.yaml_file import YamlReader, read_yaml_file
from elastic.errors import ConfigError
from elastic.util.private_names import if_still_there

ConfigSource = Config | DictConfig | Mapping[str, Any] | str | os.PathLike[str]


def load_config(
    source: ConfigSource, overrides: Sequence[str] = (), defaults: Mapping[str, Any] | None = None
) -> Config:
    """A new, resolved and checked Config. `overrides` are `section.key=value`.

    `defaults` are values by `section.key`, for the keys that `source` leaves out.
    """
    # Imported late, so that a worker which only unpickles a Config does not pay for pydantic.
    from elastic.config.check import checked

    places = Places()
    origins: dict[KeyPath, Resolved] = {}
    root, prefix = _read(source, places)
    if not isinstance(tree := find(root, prefix), dict):
        raise places.error((), "holds sections such as `train:`, each with `key: value` lines.")
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _override(tree, override, places)
    if defaults:
        _fill(tree, defaults, places, is_complete=isinstance(source, Config))

    def unwrapped(leaf: Any, path: KeyPath) -> Any:
        if isinstance(leaf, str) and leaf == MISSING:
            raise places.error(path, f"is required. Give it a value{_how(source, path)}.")
        value = (leaf := Resolved.of(leaf)).value
        if leaf.written or (isinstance(value, str) and ("${" in value or value == MISSING)):
            origins[(*map(str, path[:2]), *path[2:])] = leaf
        if path[0] == "task" and len(path) > 1 and isinstance(value := untyped(value), Bare):
            advice = f"Write {other_reading(value)}, or '{value}' in quotes for text."
            raise places.error(path, f"is {value}, which can be read in two ways. {advice}")
        return value

    resolve = Interpolator([root, Budget(places).copy(Config())], places).resolve
    tree = map_leaves(map_leaves(tree, resolve, prefix), unwrapped)
    config = checked(tree, places, from_env=[path for path in origins if origins[path].written])
    final = Budget(places).copy(config)
    origins = {path: Resolved(find(final, path), leaf.written) for path, leaf in origins.items()}
    # Noted on each section too, so that they outlive a `dataclasses.replace` of the others.
    for holder in (config, *(getattr(config, name) for name in final if name != "task")):
        vars(holder)["_origins"] = origins
    return config


def _how(source: ConfigSource, path: KeyPath) -> str:
    """The error names the file, and a bundled one is not for editing."""
    if not (isinstance(source, str) and source in bundled_configs()):
        return ""
    return f", as in `elastic train {source} {'.'.join(map(str, path))}=...`"


def _read(source: ConfigSource, places: Places) -> tuple[Any, KeyPath]:
    """The tree that interpolations refer to, and the path of the config within it."""
    if isinstance(source, str | os.PathLike):
        return read_yaml_file(find_config(os.fsdecode(source)), places), ()
    if isinstance(source, DictConfig):
        root, prefix = _root_of(source)
        return Budget(places).copy(root), prefix
    if isinstance(source, Config):
        tree = Budget(places).copy(source)
        for path, origin in origins_of(source).items():
            if (value := find(tree, path)) is not ... and value == origin.value:
                find(tree, path[:-1])[path[-1]] = Resolved(value, origin.written)
        return tree, ()
    if isinstance(source, Mapping):
        return map_leaves(Budget(places).copy(source), _bare_if_exponent), ()
    kinds = "a dict, the path of a YAML file, a DictConfig or an elastic.Config"
    raise ConfigError(f"A config is {kinds}, not {type(source).__name__}.")


def _bare_if_exponent(value: Any, _path: KeyPath) -> Any:
    """A dict that PyYAML has read holds the number 1e-4 as text."""
    is_number = isinstance(value, str) and re.fullmatch(r"-?\d\.?\d*[eE]-\d+", value)
    return Bare(value) if is_number else value


def _root_of(node: Any) -> tuple[Any, KeyPath]:
    """The outermost config around `node`, from which Hydra's references start, and the way down."""
    loss = "In a part of a larger DictConfig, `${key}` starts from that part and not from the root."
    with if_still_there("omegaconf", loss):
        if (parent := node._get_parent()) is not None:
            key = node._key()
            root, prefix = _root_of(parent)
            return root, (*prefix, key)
    return node, ()


def _override(node: Any, override: str, places: Places) -> None:
    name, equals, text = (part.strip() for part in override.partition("="))
    path = tuple(re.findall(r"[^.\[\]]+", name.lstrip("+")))
    if not equals or not path or name.startswith("-"):
        raise ConfigError(f"The override {name!r} is not of the form section.key=value.")
    for stale in [known for known in places if known[: len(path)] == path]:
        del places[stale]
    places[path] = place = f"override {name}"
    Budget(places).spend(path, text)
    structured = text.startswith(("[", "{", "'", '"'))
    value = YamlReader(places, lambda _: place).read(text, path) if structured else Bare(text)
    for depth, part in enumerate(path, 1):
        if (key := key_in(node, part)) is None:
            places[path[:depth]] = place
            if isinstance(node, list):
                raise places.error(path[:depth], f"is no item of that list of {len(node)}.")
            node[key := part] = {}
        if depth == len(path):
            node[key] = _merged(node[key], value)
        elif not isinstance(node[key], dict | list):
            if isinstance(node[key], Resolved) or "${" in str(node[key]):
                raise places.error(path, f"lies inside an interpolation. Override all of `{part}`.")
            node[key] = {}
        node = node[key]


def _fill(
    tree: dict[str, Any], defaults: Mapping[str, Any], places: Places, is_complete: bool
) -> None:
    """A Config object `is_complete`, so there a key at its own default counts as left out."""
    blank = Budget(places).copy(Config())

    def is_given(path: KeyPath) -> bool:
        value = find(tree, path)
        return value is not ... and not (is_complete and value == find(blank, path))

    lengths = [("train", "steps"), ("train", "epochs")]
    has_length = any(find(tree, path) not in (..., None) for path in lengths)
    for name, value in defaults.items():
        section, key = path = tuple(name.split("."))
        if has_length if path in lengths else is_given(path):
            continue
        if tree.get(section) is None:
            tree[section] = {}
        if isinstance(tree[section], dict):
            tree[section][key] = map_leaves(value, lambda leaf, _: Resolved(leaf))


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict) and new:
        return old | {key: _merged(old.get(key), item) for key, item in new.items()}
    return new
