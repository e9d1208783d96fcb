"""The attributes of one object, or the variables of one function, as they once were."""

import functools
import operator
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from elastic.step.hidden.cells import ABSENT, Cell, same


class Place(NamedTuple):
    """How the walk came to an object. `path` and `owner` are as in `Cell`."""

    path: str
    owner: str
    depth: int = 0

    def then(self, suffix: str, owner: str | None = None) -> "Place":
        return Place(self.path + suffix, self.owner if owner is None else owner, self.depth + 1)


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
                yield Cell(f"{self.place.path}{name}", self.place.owner, read, write, old)

    def _write(self, name: str, value: Any) -> None:
        live: Any = self.live
        if value is not ABSENT:
            setattr(self.kind, name, value) if self.kind else live.update({name: value})
        elif name in live:
            delattr(self.kind, name) if self.kind else live.pop(name)
