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
    Place,
    contents,
    generator_state,
    has_values,
    read_position,
    stored_items,
    tensor_cell,
)
from elastic.step.hidden.namespace import Namespace, Slots
from elastic.step.hidden.reach import Reach, used_names
from elastic.step.hidden.resources import holds_resource, is_resource, used_by_threads

DATA_ROOTS = ("dataset()", "eval_dataset()")
DATA = "data"
"""The home of both datasets, which often share a cache."""
_SMALL_BYTES = 4096
"""A tensor of this size is always copied. In a dataset a larger one mostly holds the samples."""
_DATA_BYTES = 256 << 20
_MOST_ITEMS = 10_000
"""Of a longer container only the length is noted."""
_MOST_ITEMS_IF_THOROUGH = 1_000_000
_VISITED_ITEMS = 256
_VISITED_SAMPLES = 4
_DEPTH = 64
_SPECIAL_METHODS = ("__call__", "__getitem__", "__getitems__")
_LEAVES = (type(None), bool, int, float, complex, str, bytes, types.ModuleType, torch.dtype)


class Inventory:
    """Walks from `roots`, which are by name, and notes each attribute, container and tensor.

    `carried` has the attributes to leave out, by their object's id, and `skipped` the ids of whole
    objects. Tensors are copied to host memory, up to `copy_bytes` in all. Long containers and the
    datasets' arrays are copied only in the `thorough` homes.

    A home is pinned if a part of it cannot be put back. Then no part is: a cache's index without
    its contents would give wrong samples, while a sound Task does not mind a few more calls.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        reach: Reach,
        copy_bytes: float,
        carried: Mapping[int, Collection[str]] = types.MappingProxyType({}),
        skipped: Collection[int] = (),
        thorough: Collection[str] = (),
    ) -> None:
        self.cells: list[Cell] = []
        self.iterators: list[str] = []
        """The paths of iterators, whose position can be neither read nor set."""
        self._namespaces: list[Namespace] = []
        self._empty: list[tuple[Any, Place, str]] = []
        """Empty dicts, of which each module has a dozen for its hooks. They too get cells late."""
        self._reach = reach
        self._copy_bytes = copy_bytes
        self._data_bytes = _DATA_BYTES if DATA in thorough else 0
        self._carried = carried
        self._thorough = thorough
        self.pinned: set[str] = set()
        self._threaded: set[str] = set()
        self._homes: dict[int, str] = {}
        """By the id of each object that was opened."""
        # Roots are seen from the start, so that each is found under its own name.
        self._seen = {*skipped, *map(id, roots.values())}
        for name, root in roots.items():
            self._open(root, Place(name, home=DATA if name in DATA_ROOTS else name))
        self.pinned |= self.threaded()

    def changed(self) -> list[Cell]:
        attributes = [cell for namespace in self._namespaces for cell in namespace.changed()]
        filled = [
            Cell(place.then(name), *contents(each), noted=())
            for each, place, name in self._empty
            if each
        ]
        return attributes + filled + [cell for cell in self.cells if cell.has_changed()]

    def is_stuck(self, cell: Cell) -> bool:
        """Whether this change cannot be undone, as that from one open file to another."""
        if cell.write is None:
            return True
        return not cell.address and holds_resource([cell.noted, cell.read()], self._reach)

    def threaded(self) -> set[str]:
        """The homes that another thread has been seen to work on."""
        self._threaded.update(self._homes[each] for each in used_by_threads() & self._homes.keys())
        return self._threaded

    def restore(self, first: Mapping[Cell, Any] = types.MappingProxyType({})) -> None:
        """Put back all that is not pinned. `first` has values for cells of another inventory."""
        changed = self.changed()
        pinned = self.pinned
        pinned |= self.threaded() | {cell.home for cell in changed if self.is_stuck(cell)}
        for cell, value in first.items():
            if cell.write and cell.home not in pinned:
                cell.write(value)
        for cell in self.changed() if first else changed:
            if cell.write and cell.home not in pinned:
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
            self._add_function(value, place.home)
        elif kind is types.MethodType:
            self._visit(value.__self__, place, "")
        elif kind is functools.partial:
            for part in (value.func, value.args, value.keywords):
                self._visit(part, place, "")
        elif issubclass(kind, type):
            self._add_class(value, place.home)
        elif access := generator_state(value):
            self._add(access, place._replace(home=""))  # nothing has to go back with it
        elif access := read_position(value):
            self._add(access, place)
        elif self._reach.opens(value) or self._reach.is_optimizer_state(value, place.home):
            self._add_object(value, place)
        elif is_resource(value):
            self._leave_out(place)
            if hasattr(kind, "__next__") and not hasattr(kind, "write"):
                self.iterators.append(place.path)

    def _leave_out(self, place: Place) -> None:
        """A dataset may read through what is left out. Elsewhere, that is mostly a log."""
        if place.home == DATA:
            self.pinned.add(DATA)

    def _add(self, access: Access, place: Place) -> None:
        read, write = access
        self.cells.append(Cell(place, read, write, read()))

    def _add_tensor(self, value: Any, place: Place) -> None:
        if isinstance(value, np.ndarray):
            if not value.flags.writeable:
                return None
            if isinstance(value, np.memmap):
                return self._leave_out(place)
            try:
                value = torch.from_numpy(value)
            except (TypeError, ValueError):  # text, objects, or a reversed view
                return self._leave_out(place)
        if not has_values(value):
            return None
        copied = value.nbytes <= _SMALL_BYTES
        if not copied and place.path.startswith(DATA_ROOTS):
            if value.nbytes > self._data_bytes:
                return self._leave_out(place)
            self._data_bytes -= value.nbytes
            copied = True
        elif copied := copied or value.nbytes <= self._copy_bytes:
            self._copy_bytes -= value.nbytes
        return self.cells.append(tensor_cell(place, value, copied))

    def _add_container(self, value: Any, place: Place) -> None:
        thorough = place.home in self._thorough
        if not isinstance(value, tuple):
            fits = len(value) <= (_MOST_ITEMS_IF_THOROUGH if thorough else _MOST_ITEMS)
            self._add(contents(value) if fits else _length(value), place)
            if not fits:
                self._leave_out(place)
        # An optimizer has an entry for each parameter, and all must be put back.
        most = _VISITED_ITEMS if self._copy_bytes < float("inf") else None
        if place.path.startswith(DATA_ROOTS) and len(value) > 8 * _VISITED_SAMPLES:
            most = _VISITED_ITEMS if thorough else _VISITED_SAMPLES
        items = stored_items(value) if isinstance(value, dict) else enumerate(value)
        for key, item in list(islice(items, most)):
            self._visit(item, place, f"[{key!r}]" if type(key) in (int, str) else "[...]")

    def _add_object(self, value: Any, place: Place) -> None:
        kind = type(value)
        if isinstance(value, nn.Module) and place.home != DATA:
            place = place._replace(home=place.path)
        self._homes[id(value)] = place.home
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
        if hasattr(kind, "__slots__") and (slots := Slots(value)):
            self._add_namespace(Namespace(inner, slots))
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

    def _add_class(self, kind: type, home: str) -> None:
        if self._reach.is_own(kind):
            place = Place(f"{kind.__name__}.", home=home)
            own = [
                name for name in vars(kind) if not name.endswith("__") or name in _SPECIAL_METHODS
            ]
            if own:
                self._add_namespace(Namespace(place, vars(kind), only=own, kind=kind))
            for base in kind.__bases__:
                self._visit(base, place, "")

    def _add_function(self, function: types.FunctionType, home: str) -> None:
        """A function's state is in its global and enclosed variables, and its defaults."""
        place = Place("", function.__qualname__.rpartition("<locals>.")[2] + "()", home)
        self._visit(vars(function).get("__wrapped__"), place, "")
        if not self._reach.is_own(function):
            return
        if names := sorted(used_names(function.__code__, "_GLOBAL")):
            self._add_namespace(Namespace(place, function.__globals__, only=names))
        for module in map(function.__globals__.get, names):
            if type(module) is types.ModuleType and self._reach.is_own_module(module.__name__):
                used = used_names(function.__code__, "_ATTR", "_METHOD") & vars(module).keys()
                if only := sorted(name for name in used if not name.endswith("__")):
                    inside = Place(f"{module.__name__}.", home=home)
                    self._add_namespace(Namespace(inside, vars(module), only=only))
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
