"""A counter may matter only later, as in `if self.calls % 100 == 0`. These find out when."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from elastic.step.hidden.cells import Cell
from elastic.step.hidden.rehearsal import Rehearsal, Values

_MOST_LIMITS = 3
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv")


def turning_points(
    rehearsal: Rehearsal, counters: Mapping[Cell, int], steps: int
) -> Iterator[Values]:
    """Values for the counters, around each number that the Task compares them with.

    `counters` has how much each goes up in a rehearsal. None goes up more than `steps` times.
    """
    limits: set[int] = set()
    spy = _spy(limits.add)
    rehearsal.run({cell: spy(cell.read()) for cell in counters})
    reach = steps * max(counters.values())
    for limit in sorted(each for each in limits if 0 < each <= reach)[:_MOST_LIMITS]:
        for side in (-1, 0, 1):
            yield {cell: limit + side * rise for cell, rise in counters.items()}


def _spy(note: Callable[[int], None]) -> type:
    """A kind of integer that reports the other side of each comparison and division."""

    def reporting(name: str) -> Callable[[int, Any], Any]:
        def method(self: int, other: Any) -> Any:
            if isinstance(other, int | float) and abs(other) < 2**63:
                note(int(other))
            return getattr(int, name)(self, other)

        return method

    def add(self: int, other: Any) -> Any:
        return type(self)(int(self) + other) if isinstance(other, int) else NotImplemented

    methods = {f"__{name}__": reporting(f"__{name}__") for name in _TESTS}
    return type("int", (int,), methods | {"__add__": add, "__hash__": int.__hash__})
