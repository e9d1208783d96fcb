"""The attributes of one object, or the variables of one function, as they once were."""

import functools
import operator
import types
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from elastic.step.hidden.cells import ABSENT, Cell, Place, same


class Slots(MutableMapping[str, Any]):
    """What `vars` would give for an object with `__slots__`."""

    def __init__(self, value: object) -> None:
        self._value = value
        self._slots = {
            name: each
            for kind in type(value).__mro__
            if "__slots__" in vars(kind)
            for name, each in vars(kind).items()
            if isinstance(each, types.MemberDescriptorType)
        }

    def __getitem__(self, name: str) -> Any:
        try:
            return self._slots[name].__get__(self._value)
        except AttributeError:
            raise KeyError(name) from None

    def __setitem__(self, name: str, item: Any) -> None:
        self._slots[name].__set__(self._value, item)

    def __delitem__(self, name: str) -> None:
        self._slots[name].__delete__(self._value)

    def __iter__(self) -> Iterator[str]:
        return (name for name in self._slots if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


@dataclass
class Namespace:
    """Attributes or variables. They are many, so each gets a cell only once it has changed."""

    place: Place
    live: Mapping[str, Any]
    ignored: Collection[str] = ()
    only: Collection[str] | None = None
    kind: type | None = None
    """The class, if these are a class's attributes."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """For an object, the attributes of its classes."""

    def __post_init__(self) -> None:
        live = self.live
        self.noted = {name: live[name] for name in self.only or live if name in live}

    def changed(self) -> Iterator[Cell]:
        live = self.live
        noted = self.noted
        if live.keys() == noted.keys() and all(map(operator.is_, live.values(), noted.values())):
            return
        for name in self.only or [*noted, *(live.keys() - noted.keys())]:
            old = noted.get(name, ABSENT)
            default = self.defaults.get(name, ABSENT)
            unchanged = same(live.get(name, default), noted.get(name, default))
            if not unchanged and name not in self.ignored:
                read = functools.partial(live.get, name, ABSENT)
                write = functools.partial(self._write, name)
                yield Cell(self.place.then(name), read, write, old)

    def _write(self, name: str, value: Any) -> None:
        live: Any = self.live
        if value is not ABSENT:
            setattr(self.kind, name, value) if self.kind else live.update({name: value})
        elif name in live:
            delattr(self.kind, name) if self.kind else live.pop(name)
