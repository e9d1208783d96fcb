"""From a dict, file, DictConfig or Config to a checked Config."""

import copy
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from omegaconf import MISSING, DictConfig

from elastic.config.check import check
from elastic.config.interpolate import Interpolator
from elastic.config.schema import Config
from elastic.config.secrets import Origins, origins_of, remember_origins
from elastic.config.tree import Budget, KeyPath, Leaf, Places, dotted, find, key_in, leaves, to_tree
from elastic.config.typed import build
from elastic.config.yaml_file import parse_yaml, read_yaml_file
from elastic.errors import ConfigError
from elastic.util.private_names import if_still_there

ConfigSource = Config | DictConfig | Mapping[str, Any] | str | os.PathLike[str]


def load_config(source: ConfigSource, overrides: Sequence[str] = ()) -> Config:
    """A new, resolved and checked Config. `overrides` are `section.key=value`."""
    places = Places()
    root, prefix = _read(source, places)
    tree = find(root, prefix)
    if not isinstance(tree, dict):
        raise places.error(
            (), "a config holds sections such as `train:`, each with `key: value` lines under it."
        )
    for override in [overrides] if isinstance(overrides, str) else overrides:
        _override(tree, override, places)
    tree = Interpolator(root, places).resolve(tree, prefix)
    config: Config = build(Config, tree, (), places)
    check(config, places)
    remember_origins(config, _origins(tree, config))
    return config


def _read(source: ConfigSource, places: Places) -> tuple[Any, KeyPath]:
    """The tree that interpolations refer to, and where the config is within it."""
    if isinstance(source, str | os.PathLike):
        return read_yaml_file(os.path.expanduser(os.fsdecode(source)), places), ()
    if isinstance(source, DictConfig):
        root, prefix = _root_of(source)
        return to_tree(root, Budget(places)), prefix
    if not isinstance(source, Config | Mapping):
        raise ConfigError(
            "A config is a dict, the path of a YAML file, a DictConfig or an elastic.Config, "
            f"not {type(source).__name__}."
        )
    tree = to_tree(source, Budget(places))
    if isinstance(source, Config):
        for path, origin in origins_of(source).items():
            if find(tree, path) == to_tree(origin.value, Budget(places), path):
                _put(tree, path, replace(origin, value=copy.deepcopy(origin.value)))
    else:
        # A dict from PyYAML holds 1e-4 as text.
        for path, leaf in list(leaves(tree)):
            if isinstance(leaf.value, str) and re.fullmatch(r"-?\d\.?\d*[eE]-\d+", leaf.value):
                _put(tree, path, replace(leaf, bare=True))
    return tree, ()


def _root_of(node: Any) -> tuple[Any, KeyPath]:
    """Part of a larger config, as Hydra hands out, refers to keys from that one's root."""
    loss = "In a part of a larger DictConfig, `${key}` starts from that part and not from the root."
    with if_still_there("omegaconf", loss):
        root = node
        prefix: KeyPath = ()
        while (parent := root._get_parent()) is not None:
            root, prefix = parent, (root._key(), *prefix)
        return root, prefix
    return node, ()


def _put(tree: Any, path: KeyPath, node: Any) -> None:
    find(tree, path[:-1])[path[-1]] = node


def _override(tree: dict[Any, Any], override: str, places: Places) -> None:
    name, equals, text = (part.strip() for part in override.partition("="))
    path = tuple(re.findall(r"[^.\[\]]+", name.lstrip("+")))
    if not equals or not path or name.startswith("-"):
        raise ConfigError(f"The override {name!r} is not of the form section.key=value.")
    place = f"override {name}"
    for stale in [known for known in places if known[: len(path)] == path]:
        del places[stale]
    places[path] = place
    Budget(places).spend(path, text)
    structured = text.startswith(("[", "{", "'", '"'))
    value = parse_yaml(text, path, places, lambda _: place) if structured else Leaf(text, bare=True)
    node: Any = tree
    for depth, part in enumerate(path):
        key = key_in(node, part)
        if key is None and isinstance(node, list):
            raise ConfigError(f"{place}: the list {dotted(path[:depth])} has no item {part}.")
        if key is None:
            key, node[part] = part, {}
            places[path[: depth + 1]] = place
        if depth == len(path) - 1:
            node[key] = _merged(node[key], value)
        elif isinstance(node[key], Leaf):
            if node[key].resolved or "${" in str(node[key].value):
                raise ConfigError(
                    f"{place}: {dotted(path[: depth + 1])} is an interpolation. Override all of it."
                )
            node[key] = {}
        node = node[key]


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict) and new:
        return old | {key: _merged(old.get(key), item) for key, item in new.items()}
    return new


def _origins(tree: Any, config: Config) -> Origins:
    final = to_tree(config, Budget(Places()))
    origins = {}
    for path, leaf in leaves(tree):
        looks_open = isinstance(leaf.value, str) and ("${" in leaf.value or leaf.value == MISSING)
        if not (leaf.written or looks_open) or (node := find(final, path)) is None:
            continue
        origins[path] = Leaf(_plain(node), resolved=True, written=leaf.written)
    return origins


def _plain(node: Any) -> Any:
    if isinstance(node, dict):
        return {key: _plain(item) for key, item in node.items()}
    return [_plain(item) for item in node] if isinstance(node, list) else node.value
