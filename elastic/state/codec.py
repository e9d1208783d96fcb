"""Nested state as JSON plus a flat dict of tensors, so that reading it back runs no code."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from elastic.errors import TaskError

_CONTAINERS: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: Any, path: str, keep: Callable[[str, torch.Tensor], None]) -> Any:
    """`value` as a JSON tree, in which each tensor is replaced by its path.

    `keep(path, tensor)` is called with each tensor. Functions in a mapping are left out, since the
    Task makes them again.
    """
    if isinstance(value, np.generic):
        return {"numpy": [value.dtype.name, value.item()]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, torch.Tensor):
        keep(path, value)
        return {"tensor": path}
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        keep(path, torch.from_numpy(np.array(value)))
        return {"array": path}
    if isinstance(value, Mapping):
        items = [
            [encode(key, path, keep), encode(item, f"{path}/{key}", keep)]
            for key, item in value.items()
            if not _is_code(item)
        ]
        return {"counter" if isinstance(value, Counter) else "dict": items}
    if isinstance(value, list | tuple | set | frozenset):
        ordered = value if isinstance(value, list | tuple) else sorted(value, key=repr)
        parts = [encode(item, f"{path}/{index}", keep) for index, item in enumerate(ordered)]
        kind = next((name for name, type_ in _CONTAINERS.items() if isinstance(value, type_)), None)
        return {kind: parts} if kind else parts
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, torch.dtype):
        return {"dtype": str(value).removeprefix("torch.")}
    raise TaskError(
        f"The state at {path} is a {type(value).__name__}, which a checkpoint cannot hold without "
        "running code when it loads. Let that state_dict() return tensors, numbers, strings, "
        "lists and dicts."
    )


def _is_code(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_is_code, value))
    return callable(value) and not hasattr(value, "state_dict")


def decode(tree: Any, fetch: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `encode`. `fetch(path)` returns a tensor that `keep` was given."""
    if isinstance(tree, list):
        return [decode(item, fetch) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, body),) = tree.items()
    match kind:
        case "tensor":
            return fetch(body)
        case "array":
            return fetch(body).cpu().numpy()
        case "numpy":
            return np.dtype(body[0]).type(body[1])
        case "bytes":
            return bytes.fromhex(body)
        case "dtype":
            return vars(torch)[body]
        case "dict" | "counter":
            items = dict(decode(body, fetch))
            return Counter(items) if kind == "counter" else items
    return _CONTAINERS[kind](decode(body, fetch))
