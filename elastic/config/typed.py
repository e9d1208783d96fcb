"""From a resolved tree to the schema's dataclasses."""

import dataclasses
import difflib
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from omegaconf import MISSING

from elastic.config.scalars import as_bool, as_float, as_int, as_str, as_untyped, is_null
from elastic.config.schema import Config
from elastic.config.tree import Budget, KeyPath, Leaf, Places, dotted, to_tree
from elastic.util.credentials import without_credentials

_SCALARS = {bool: as_bool, int: as_int, float: as_float, str: as_str}

# What other trainers call a setting, where the spelling alone would not lead to it.
_SYNONYMS = {
    "batch_size": "train.global_batch_size",
    "gradient_accumulation_steps": "train.micro_batch_size",
    "max_grad_norm": "train.clip_norm",
    "num_workers": "scaling.max_workers",
    "workers": "scaling.max_workers",
    "output_dir": "run.storage_path",
    "lr": "task.lr",
    "learning_rate": "task.lr",
}


def build(kind: Any, node: Any, path: KeyPath, places: Places) -> Any:
    """`node` as a value of the type `kind`."""
    if isinstance(node, Leaf) and isinstance(node.value, str):
        if node.value == MISSING and not node.resolved:
            raise places.error(path, f"{dotted(path)} is required. Give it a value.")
    elif kind is not Any and isinstance(node, Leaf) and isinstance(node.value, dict | list):
        node = to_tree(node.value, Budget(places), path)
    if kind is Any:
        return _untyped(node, path, places)
    if dataclasses.is_dataclass(kind):
        return _section(kind, _mapping(node, path, places), path, places)
    if get_origin(kind) is dict:
        items = _mapping(node, path, places).items()
        return {str(k): build(get_args(kind)[1], v, (*path, k), places) for k, v in items}
    if get_origin(kind) is list:
        given = [] if is_null(node) else node if isinstance(node, list) else [node]
        return [build(get_args(kind)[0], v, (*path, i), places) for i, v in enumerate(given)]
    return _scalar(kind, node, path, places)


def _section(kind: Any, given: dict[Any, Any], path: KeyPath, places: Places) -> Any:
    hints = get_type_hints(kind)
    for key in given:
        if key not in hints:
            here = (*path, key)
            raise places.error(here, f"{dotted(here)} is not a setting. {_suggest(here, hints)}")
    values = {}
    for field in dataclasses.fields(kind):
        if field.name in given:
            node = given[field.name]
        elif field.default == MISSING:
            node = Leaf(MISSING)
        elif dataclasses.is_dataclass(hints[field.name]):
            node = {}
        else:
            continue
        values[field.name] = build(hints[field.name], node, (*path, field.name), places)
    return kind(**values)


def _suggest(path: KeyPath, siblings: dict[str, Any]) -> str:
    name = str(path[-1])[:100].strip().lower().replace("-", "_").replace(" ", "_")
    sections = get_type_hints(Config)
    homes = {
        field.name: f"{section}.{field.name}"
        for section, kind in sections.items()
        if dataclasses.is_dataclass(kind)
        for field in dataclasses.fields(kind)
    }
    if name in homes.values() or name.startswith("task."):
        section, _, key = name.partition(".")
        return f"Write `{key}` inside the section `{section}`."
    if name not in siblings:
        if name in sections:
            return f"`{name}` is a section of its own: do not indent it."
        if name in homes:
            return f"It belongs in another section: did you mean {homes[name]}?"
        if name in _SYNONYMS or name == "_target_":
            return f"Did you mean {_SYNONYMS.get(name, 'task._target_')}?"
    if close := difflib.get_close_matches(name, siblings, n=1):
        return f"Did you mean {dotted((*path[:-1], close[0]))}?"
    if close := difflib.get_close_matches(name, homes, n=1, cutoff=0.75):
        return f"Did you mean {homes[close[0]]}?"
    return f"Here go: {', '.join(siblings)}. A Task's own arguments go under `task`."


def _mapping(node: Any, path: KeyPath, places: Places) -> dict[Any, Any]:
    if is_null(node):
        return {}
    if not isinstance(node, dict):
        raise places.error(
            path,
            f"{dotted(path)} must hold `key: value` pairs, with a space after each colon, but "
            f"is {'a list' if isinstance(node, list) else 'a single value'}.",
        )
    return node


def _scalar(kind: Any, node: Any, path: KeyPath, places: Places) -> Any:
    options = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
    value = node.value if isinstance(node, Leaf) else node
    spelt_none = isinstance(node, Leaf) and node.bare and value == "None"
    if NoneType in options and (is_null(node) or spelt_none):
        return None
    wanted = []
    for option in options:
        if get_origin(option) is Literal:
            if isinstance(value, str) and value.lower() in get_args(option):
                return value.lower()
            wanted.append(" or ".join(get_args(option)))
        elif option is not NoneType:
            try:
                return _SCALARS[option](None if is_null(node) else value)
            except ValueError as error:
                wanted.append(str(error))
    raise places.error(path, f"{dotted(path)} must be {' or '.join(wanted)}, not {_shown(node)}.")


def _untyped(node: Any, path: KeyPath, places: Places) -> Any:
    if isinstance(node, dict):
        return {key: build(Any, item, (*path, key), places) for key, item in node.items()}
    if isinstance(node, list):
        return [build(Any, item, (*path, i), places) for i, item in enumerate(node)]
    try:
        return as_untyped(node)
    except ValueError as error:
        raise places.error(
            path,
            f"{dotted(path)} is {node.value}, which can be read in two ways. Write {error}, or "
            f"'{node.value}' in quotes for text.",
        ) from None


def _shown(node: Any) -> str:
    if not isinstance(node, Leaf):
        return "a list" if isinstance(node, list) else "a section"
    if node.written:
        return f"the value of {node.written}"
    return "empty" if is_null(node) else without_credentials(repr(node.value))[:80]
