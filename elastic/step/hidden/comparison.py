"""From rehearsals that differ to the cells that are to blame."""

import math
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

from elastic.step.context import StepContext
from elastic.step.hidden import messages
from elastic.step.hidden.cells import Cell
from elastic.step.hidden.counters import turning_points
from elastic.step.hidden.rehearsal import (
    BATCH,
    EVALUATION,
    GRADIENT,
    LOSS,
    UPDATE,
    Outcome,
    Rehearsal,
    among_siblings,
    any_sibling,
)

Run = Callable[[Sequence[Cell] | None], Outcome]
"""Runs as a joiner in which these cells are as built, or for None as the worker is."""
_MOST_FINDINGS = 3
_ROUNDING = 0.02
"""How far kernels that are not deterministic may move a loss, or a gradient's norm."""


class Findings:
    """What a worker has found, each as a message for the user."""

    def __init__(self) -> None:
        self.all: list[str] = []
        self.unrepeatable = False
        """Even a repeat gives another result, so no further rehearsal can tell anything."""
        self.rounds = False
        """A repeat differs, but by no more than kernels that are not deterministic explain."""
        self.suspects_drift = False
        """An update depends on hidden state, so the members should compare their states soon."""
        self._told = 0
        self._blamed: set[str] = set()

    def add(self, message: str, blamed: Sequence[Cell] = ()) -> None:
        self._blamed.update(family for cell in blamed for family in _families(cell))
        if message not in self.all:
            self.all.append(message)

    def new(self) -> list[str]:
        new = self.all[self._told :]
        self._told = len(self.all)
        return new

    def unblamed(self, cells: Sequence[Cell]) -> list[Cell]:
        return [cell for cell in cells if self._blamed.isdisjoint(_families(cell))]


def _families(cell: Cell) -> list[str]:
    """One finding covers the same attribute in other layers, and a submodule's other attributes."""
    path = re.sub(r"\.\d+\b", ".N", cell.path)
    home = path.rpartition(".")[0]
    return [path, f"{home}.*"] if "." in home else [path]


class Comparison:
    """Compares other runs with `own`, the worker's as it is. Siblings use theirs together.

    A mesh would not survive an error in a pass. So only a lone worker tries states that no joiner
    would have, and on a mesh all that changed is named.
    """

    def __init__(
        self, context: StepContext, findings: Findings, own: Outcome, iterators: Sequence[str]
    ) -> None:
        self.noise: Collection[str] = ()
        """The results that differ in a mere repeat, such as a timing among the metrics."""
        self._context = context
        self._findings = findings
        self._own = own
        self._iterators = iterators

    def with_joiner(self, cells: Sequence[Cell], run: Run, installs: bool = False) -> None:
        """Blame those of `cells` that make a difference. `installs` tests a snapshot by itself."""
        context = self._context
        as_joiner = installs or any_sibling(context, cells)
        for turn in range(_MOST_FINDINGS):
            joiner = run(cells if as_joiner else None)
            if turn == 0 and any_sibling(context, self._differences(joiner)):
                self._measure_noise(run(None) if as_joiner else joiner)
            results = next(filter(None, among_siblings(context, self._differences(joiner))), None)
            if self._findings.unrepeatable or not results:
                return
            matter = partial(self._matter, run, joiner.error)
            if context.mesh.size > 1:
                blamed = cells
            else:
                blamed = () if matter(()) else _culprits(cells, matter)
            if any_sibling(context, blamed) == bool(blamed):  # else a sibling names it
                self._findings.add(messages.depends_on(blamed, results), blamed)
            self._findings.suspects_drift |= results == [UPDATE]
            cells = self._findings.unblamed(cells)
            if context.mesh.size > 1 or not (blamed and cells):
                return

    def with_later_counts(self, rehearsal: Rehearsal, counters: Mapping[Cell, int]) -> None:
        """Blame a counter that makes a difference at some later value."""
        source = self._context.source
        passes = source.total_steps * source.sampler.micro_batches(1)
        for values in turning_points(rehearsal, counters, passes):

            def run(part: Sequence[Cell] | None, values: Mapping[Cell, int] = values) -> Outcome:
                return rehearsal.run({cell: values[cell] for cell in part or ()})

            later = run(list(counters))
            if not later.error and (results := self._differences(later)):
                blamed = _culprits(list(counters), partial(self._matter, run, ""))
                self._findings.add(messages.depends_on(blamed, results), blamed)
                return

    def _matter(self, run: Run, error: str, cells: Sequence[Cell]) -> bool:
        # Half of a cache may raise without its other half, which proves nothing.
        other = run(cells)
        return other.error == error and bool(self._differences(other))

    def _differences(self, other: Outcome) -> list[str]:
        """Another batch counts only if a result shows it: it may just hold a time or an id."""
        names = [name for name in self._own.differences(other) if name not in self.noise]
        return [] if names == [BATCH] else names

    def _measure_noise(self, repeat: Outcome) -> None:
        context = self._context
        own = self._own
        self.noise = own.differences(repeat)
        train = context.config.train
        exact = train.deterministic and train.deterministic_kernels is not False
        rounding = (context.mesh.device.type != "cpu" or not exact) and all(
            math.isclose(size, repeat.sizes.get(name, size), rel_tol=_ROUNDING)
            for name, size in own.sizes.items()
        )
        results = [name for name in self.noise if name in (LOSS, GRADIENT, EVALUATION, UPDATE)]
        self._findings.rounds |= bool(results) and rounding
        if any_sibling(context, results and not rounding):
            self._findings.unrepeatable = True
            self._findings.suspects_drift |= results == [UPDATE]
            if results:
                dataset = context.source.dataset if BATCH in self.noise else None
                self._findings.add(messages.unrepeatable(results[0], dataset, self._iterators))


def _culprits(cells: Sequence[Cell], matter: Callable[[Sequence[Cell]], bool]) -> Sequence[Cell]:
    """Few of `cells` that still `matter`, found by halving."""
    half = len(cells) // 2
    for part in (cells[:half], cells[half:]) if half else ():
        if matter(part):
            return _culprits(part, matter)
    return cells
