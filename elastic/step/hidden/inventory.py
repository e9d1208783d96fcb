"""All that a Task can reach at one moment, so as to see what changes, and to undo that."""

import contextlib
import functools
import types
from collections import ChainMap, OrderedDict
from collections.abc import Collection, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import nn

from elastic.step.hidden.cells import (
    CONTAINERS,
    Access,
    Cell,
    contents,
    has_values,
    position,
    tensor_cell,
)
from elastic.step.hidden.namespace import Namespace, Place
from elastic.step.hidden.reach import Reach, global_names

DATA_ROOTS = ("dataset()", "eval_dataset()")
_SMALL_BYTES = 4096
"""A tensor of this size is always copied. In a dataset no larger one is: it holds the samples."""
_MOST_ITEMS = 10_000
"""Of a longer container only the length is noted."""
_VISITED_ITEMS = 256
_VISITED_SAMPLES = 4
_DEPTH = 64
_SPECIAL_METHODS = ("__call__", "__getitem__", "__getitems__")
_LEAVES = (type(None), bool, int, float, complex, str, bytes, types.ModuleType, torch.dtype)


class Inventory:
    """Walks from `roots`, which are by name, and notes each attribute, container and tensor.

    `carried` has the attributes to leave out, by their object's id, and `skipped` the ids of whole
    objects. Tensors are copied to host memory, up to `copy_bytes` in all.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        reach: Reach,
        copy_bytes: float,
        carried: Mapping[int, Collection[str]] = types.MappingProxyType({}),
        skipped: Collection[int] = (),
    ) -> None:
        self.cells: list[Cell] = []
        self.iterators: list[str] = []
        """The paths of iterators, whose position can be neither read nor set."""
        self._namespaces: list[Namespace] = []
        self._empty: list[tuple[Any, Place, str]] = []
        """Empty dicts, of which each module has a dozen for its hooks. They too get cells late."""
        self._reach = reach
        self._copy_bytes = copy_bytes
        self._carried = carried
        # Roots are seen from the start, so that each is found under its own name.
        self._seen = {*skipped, *map(id, roots.values())}
        for name, root in roots.items():
            self._open(root, Place(name, ""))

    def changed(self) -> list[Cell]:
        attributes = [cell for namespace in self._namespaces for cell in namespace.changed()]
        filled = [
            Cell(place.path + name, place.owner, *contents(each), noted=())
            for each, place, name in self._empty
            if each
        ]
        return attributes + filled + [cell for cell in self.cells if cell.has_changed()]

    def restore(self) -> None:
        for cell in self.changed():
            if cell.write:
                cell.write(cell.noted)

    def _visit(self, value: Any, place: Place, suffix: str, owner: str | None = None) -> None:
        if type(value) not in _LEAVES and id(value) not in self._seen and place.depth < _DEPTH:
            self._seen.add(id(value))
            self._open(value, place.then(suffix, owner))

    def _open(self, value: Any, place: Place) -> None:
        # By its type, since a proxy may run any code when asked for its class.
        kind = type(value)
        if issubclass(kind, torch.Tensor | np.ndarray):
            self._add_tensor(value, place)
        elif issubclass(kind, (*CONTAINERS, tuple)):
            self._add_container(value, place)
        elif kind is types.FunctionType:
            self._add_function(value)
        elif kind is types.MethodType:
            self._visit(value.__self__, place, "")
        elif kind is functools.partial:
            for part in (value.func, value.args, value.keywords):
                self._visit(part, place, "")
        elif issubclass(kind, type):
            self._add_class(value)
        elif access := position(value):
            self._add(access, place)
        elif self._reach.opens(value):
            self._add_object(value, place)
        elif hasattr(kind, "__next__"):
            self.iterators.append(place.path)

    def _add(self, access: Access, place: Place) -> None:
        read, write = access
        self.cells.append(Cell(place.path, place.owner, read, write, read()))

    def _add_tensor(self, value: Any, place: Place) -> None:
        if isinstance(value, np.ndarray):
            if not value.flags.writeable or isinstance(value, np.memmap):
                return
            try:
                value = torch.from_numpy(value)
            except (TypeError, ValueError):  # text, objects, or a reversed view
                return
        if not has_values(value):
            return
        small = value.nbytes <= _SMALL_BYTES
        if not small and place.path.startswith(DATA_ROOTS):
            return
        copied = small or value.nbytes <= self._copy_bytes
        self._copy_bytes -= value.nbytes if copied else 0
        self.cells.append(tensor_cell(place.path, place.owner, value, copied))

    def _add_container(self, value: Any, place: Place) -> None:
        if not isinstance(value, tuple):
            self._add(contents(value) if len(value) <= _MOST_ITEMS else _length(value), place)
        # An optimizer has an entry for each parameter, and all must be put back.
        most = _VISITED_ITEMS if self._copy_bytes < float("inf") else None
        if place.path.startswith(DATA_ROOTS) and len(value) > 8 * _VISITED_SAMPLES:
            most = _VISITED_SAMPLES
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in list(islice(items, most)):
            self._visit(item, place, f"[{key!r}]" if type(key) in (int, str) else "[...]")

    def _add_object(self, value: Any, place: Place) -> None:
        kind = type(value)
        inner = place.then(".", kind.__name__)
        if isinstance(value, nn.Module):
            for part in (value._parameters, value._buffers, value._modules):
                if type(part) is dict and id(part) not in self._seen:  # TorchScript's are not
                    self._seen.add(id(part))
                    self._add_namespace(Namespace(inner, part, self._carried.get(id(part), ())))
        if hasattr(value, "__dict__"):
            ignored = self._carried.get(id(value), ())
            defaults = ChainMap[str, Any](*map(vars, kind.__mro__))  # type: ignore[arg-type]
            self._add_namespace(Namespace(inner, vars(value), ignored, defaults=defaults))
        self._visit(kind, place, "")

    def _add_namespace(self, namespace: Namespace) -> None:
        place = namespace.place
        self._namespaces.append(namespace)
        for name, value in namespace.noted.items():
            if type(value) is OrderedDict and not value and id(value) not in self._seen:
                self._seen.add(id(value))
                self._empty.append((value, place, name))
            else:
                self._visit(value, place, name)

    def _add_class(self, kind: type) -> None:
        if self._reach.is_own(kind):
            place = Place(f"{kind.__name__}.", "")
            own = [
                name for name in vars(kind) if not name.endswith("__") or name in _SPECIAL_METHODS
            ]
            if own:
                self._add_namespace(Namespace(place, vars(kind), only=own, kind=kind))
            for base in kind.__bases__:
                self._visit(base, place, "")

    def _add_function(self, function: types.FunctionType) -> None:
        """A function's state is in its global and enclosed variables, and its defaults."""
        place = Place("", function.__qualname__.rpartition("<locals>.")[2] + "()")
        self._visit(vars(function).get("__wrapped__"), place, "")
        if not self._reach.is_own(function):
            return
        if names := global_names(function.__code__):
            self._add_namespace(Namespace(place, function.__globals__, only=sorted(names)))
        self._visit(function.__defaults__, place, "defaults")
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            with contextlib.suppress(ValueError):  # the variable has no value yet
                if id(cell) not in self._seen:
                    self._seen.add(id(cell))
                    read = functools.partial(getattr, cell, "cell_contents")
                    write = functools.partial(setattr, cell, "cell_contents")
                    self._add((read, write), place.then(name))
                    self._visit(cell.cell_contents, place, name)


def _length(container: Any) -> Access:
    return container.__len__, None
