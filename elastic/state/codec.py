"""Nested state as JSON plus a flat dict of tensors, so that reading it back runs no code."""

import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from functools import reduce
from typing import Any

import numpy as np
import torch

from elastic.errors import CheckpointError, TaskError
from elastic.state.values import put_together, tagged_mapping, taken_apart
from elastic.task import is_function

Keep = Callable[[str, torch.Tensor], None]
Fetch = Callable[[str], torch.Tensor]


class Unencodable(TaskError):
    """A value that no snapshot can hold."""


class Codec:
    """Encodes and decodes. An optimizer's state may also refer to what its Codec is given.

    `parameters` stand in the tree by name, whether the state holds them or their `id()`. Enums
    and plain objects are encoded if their class is from one of `packages`. Decoding imports
    nothing, and calls no constructor of such a class.
    """

    def __init__(
        self, parameters: Mapping[str, torch.Tensor] | None = None, packages: Collection[str] = ()
    ) -> None:
        self._parameters = parameters or {}
        self._names = {id(parameter): name for name, parameter in self._parameters.items()}
        self._packages = packages

    def encode(self, value: Any, path: str, keep: Keep) -> Any:
        """`value` as a JSON tree, in which each tensor is replaced by its path.

        `keep(path, tensor)` is called with each tensor. Functions in a mapping are left out,
        since the Task makes them again.
        """
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path, keep)
        if isinstance(value, Enum) and (found := self._class_name(type(value))):
            return {"enum": [found, value.name]}
        if isinstance(value, np.generic | np.ndarray):
            return _numpy(value, path, keep)
        if isinstance(value, int) and value in self._names:
            return {"parameter_id": self._names[value]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            return self._mapping(value, path, keep)
        kind, body = self._taken_apart(value, path)
        parts = [self.encode(item, f"{path}/{index}", keep) for index, item in enumerate(body)]
        if kind in ("bytes", "dtype"):
            return {kind: parts[0]}
        return {kind: parts} if kind else parts

    def _tensor(self, tensor: torch.Tensor, path: str, keep: Keep) -> Any:
        if id(tensor) in self._names:
            return {"parameter": self._names[id(tensor)]}
        if tensor.is_sparse:
            # Not coalesced first: an update adds repeated rows one by one, and rounds each time.
            body = [tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()]
            return {"sparse": self.encode(body, path, keep)}
        if tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
            raise Unencodable(
                f"The state at {path} is a quantized, nested or compressed tensor, which a "
                "checkpoint cannot hold. Keep it in plain tensors; or, if it is constant, outside "
                "the state dict, for instance on the Task in setup()."
            )
        keep(path, tensor)
        return {"tensor": path}

    def _mapping(self, value: Mapping[Any, Any], path: str, keep: Keep) -> Any:
        items = []
        for index, (key, item) in enumerate(value.items()):
            if not is_code(item):
                known = self._names.get(key if isinstance(key, int) else id(key))
                label = known or (key if isinstance(key, str | int) else f"#{index}")
                coded = self.encode(key, f"{path}/key#{index}", keep)
                items.append([coded, self.encode(item, f"{path}/{label}", keep)])
        return tagged_mapping(value, items)

    def _taken_apart(self, value: Any, path: str) -> tuple[str | None, Sequence[Any]]:
        """The kind of `value`, and the values from which `decode` makes it again."""
        if known := taken_apart(value):
            return known
        if (found := self._class_name(type(value))) and not any(map(is_code, vars(value).values())):
            return "object", [found, vars(value)]
        raise Unencodable(
            f"The state at {path} is a {type(value).__name__}, which a checkpoint cannot hold "
            "without running code when it loads. Let that state_dict() return tensors, numbers, "
            "strings, lists and dicts."
        )

    def holds_objects_of(self, kind: type) -> bool:
        return self._class_name(kind) is not None

    def _class_name(self, kind: type) -> str | None:
        name = f"{kind.__module__}:{kind.__qualname__}"
        return name if self._class(name) is kind else None

    def _class(self, name: str) -> Any:
        module, _, inside = name.partition(":")
        kind = reduce(
            lambda home, part: getattr(home, "__dict__", {}).get(part),
            inside.split("."),
            sys.modules.get(module),
        )
        if not isinstance(kind, type) or kind.__module__.partition(".")[0] not in self._packages:
            return None
        plain = kind.__new__ is object.__new__ and "__dict__" in dir(kind)
        has_own_state = hasattr(kind, "state_dict") or hasattr(kind, "__del__")
        return kind if issubclass(kind, Enum) or (plain and not has_own_state) else None

    def decode(self, tree: Any, fetch: Fetch) -> Any:
        """The inverse of `encode`. `fetch(path)` returns a tensor that `keep` was given."""
        if isinstance(tree, list):
            return [self.decode(item, fetch) for item in tree]
        if not isinstance(tree, dict):
            return tree
        ((kind, coded),) = tree.items()
        body = self.decode(coded, fetch)
        match kind:
            case "tensor":
                return fetch(body)
            case "parameter":
                return self._parameters[body]
            case "parameter_id":
                return id(self._parameters[body])
            case "array":
                return fetch(body).cpu().numpy()
            case "enum" | "object":
                return self._instance(*body)
        return put_together(kind, body)

    def _instance(self, name: str, content: Any) -> Any:
        if (kind := self._class(name)) is None:
            raise CheckpointError(
                f"The saved state holds a {name}, which the optimizer's package does not define "
                "here. Resume with the version of that package that the run began with."
            )
        if issubclass(kind, Enum):
            return kind[content]
        instance = object.__new__(kind)
        vars(instance).update(content)
        return instance


def _numpy(value: Any, path: str, keep: Keep) -> Any:
    dtype = value.dtype
    usual = dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative
    if usual and isinstance(value, np.generic):
        return {"numpy": [dtype.name, value.item()]}
    if usual:
        keep(path, torch.from_numpy(np.array(value)))
        return {"array": path}
    if dtype.kind in "OV":
        raise Unencodable(
            f"The state at {path} is a numpy array of objects or records, which a checkpoint "
            "cannot hold. Keep it as a list."
        )
    shape = None if isinstance(value, np.generic) else list(value.shape)
    return {"numpy_bytes": [dtype.str, shape, value.tobytes().hex()]}


def is_code(value: Any) -> bool:
    """Whether `value` is a function, or a list with one."""
    if isinstance(value, list | tuple):
        return any(map(is_code, value))
    return is_function(value)


_PLAIN = Codec()
encode = _PLAIN.encode
decode = _PLAIN.decode
