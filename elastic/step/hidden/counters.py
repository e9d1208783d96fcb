"""A counter may matter only later, as in `if self.calls % 100 == 0`. These find out when."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from elastic.step.hidden.cells import Cell
from elastic.step.hidden.rehearsal import Outcome, Rehearsal, Values

_MOST_LIMITS = 3
_TESTS = ("eq", "ne", "lt", "le", "gt", "ge", "mod", "floordiv")


def risen(cells: Sequence[Cell], outcome: Outcome) -> list[Cell]:
    """Those of `cells` that are integers, and went up in this run."""
    after = {cell.path: value for cell, value in outcome.moved.items() if type(value) is int}
    integers = [cell for cell in cells if cell.path in after and type(cell.read()) is int]
    return [cell for cell in integers if after[cell.path] > cell.read()]


def turning_points(rehearsal: Rehearsal, risen: Sequence[Cell], steps: int) -> Iterator[Values]:
    """Values for the counters among `risen`, around each number that the Task compares them with.

    None goes up more than `steps` times.
    """
    limits: set[int] = set()
    spy = _spy(limits.add)
    moved = rehearsal.run({cell: spy(cell.read()) for cell in risen}).moved
    # A counter is added to. A cache's length is assigned, and a larger one would read past its end.
    after = {cell.path: int(value) for cell, value in moved.items() if type(value) is spy}
    rises = {cell: after[cell.path] - cell.read() for cell in risen if cell.path in after}
    reach = steps * max(rises.values(), default=0)
    for limit in sorted(each for each in limits if 0 < each <= reach)[:_MOST_LIMITS]:
        for side in (-1, 0, 1):
            yield {cell: limit + side * rise for cell, rise in rises.items()}


def _spy(note: Callable[[int], None]) -> type[int]:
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
