"""From rehearsals that differ to the cells that are to blame."""

import math
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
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
    write,
)

Run = Callable[[Sequence[Cell] | None], Outcome]
"""Runs as a joiner in which these cells are as built, or for None as the worker is."""
_MOST_FINDINGS = 3
_UNKNOWN_STEPS = 1_000_000
"""Stands for the length of a run that does not know its own."""
_ROUNDING = 0.02
"""How far kernels that are not deterministic may move a loss, or a gradient's norm."""


class Findings:
    """What a worker has found, each as a message for the user."""

    def __init__(self) -> None:
        self.all: list[str] = []
        self.notes: list[str] = []
        """Warnings that are not about hidden state, until `new` has handed them out."""
        self.unrepeatable = False
        """A repeat gives another result, or changes weights. There are no more rehearsals."""
        self.rounds = False
        """A repeat differs, but by no more than kernels that are not deterministic explain."""
        self.are_own = False
        """This worker's own results have varied, if only by rounding, and not just a sibling's."""
        self.name_state = False
        """One of those findings names what the results depend on."""
        self.suspects_drift = False
        """An update depends on hidden state, so the members should compare their states soon."""
        self._told = 0
        self._blamed: set[str] = set()

    def add(self, message: str, blamed: Sequence[Cell] = (), is_own: bool = True) -> None:
        self.are_own |= is_own
        self.name_state |= is_own and bool(blamed)
        self.set_aside(blamed)
        if message not in self.all:
            self.all.append(message)

    def set_aside(self, cells: Iterable[Cell]) -> None:
        self._blamed.update(family for cell in cells for family in _families(cell))

    def new(self) -> list[str]:
        new = self.all[self._told :] + self.notes
        self.notes = []
        self._told = len(self.all)
        return new

    def unblamed(self, cells: Iterable[Cell]) -> list[Cell]:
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
        self, context: StepContext, findings: Findings, own: Outcome, hints: Sequence[str]
    ) -> None:
        self.noise: Collection[str] = ()
        """The results that differ in a mere repeat, such as a timing among the metrics."""
        self._context = context
        self._findings = findings
        self._own = own
        self._hints = hints
        """What may be to blame if a repeat differs, since it could not be put back."""

    def with_joiner(self, cells: Sequence[Cell], run: Run, installs: bool = False) -> None:
        """Blame those of `cells` that make a difference. `installs` tests a snapshot by itself."""
        context = self._context
        as_joiner = installs or any_sibling(context, cells)
        for turn in range(_MOST_FINDINGS):
            joiner = run(cells if as_joiner else None)
            if turn == 0 and any_sibling(context, self._differences(joiner)):
                self._measure_noise(run(None) if as_joiner else joiner)
            differences = among_siblings(context, self._differences(joiner))
            results = next(filter(None, differences), None)
            if self._findings.unrepeatable or not results:
                return
            matter = partial(self._matter, run, joiner.error)
            if context.mesh.size > 1:
                blamed = cells
            else:
                blamed = () if matter(()) else _culprits(cells, matter)
            if any_sibling(context, blamed) == bool(blamed):  # else a sibling names it
                is_own = _is_own(self._differences(joiner), differences)
                self._findings.add(messages.depends_on(blamed, results), blamed, is_own)
            self._findings.suspects_drift |= results == [UPDATE]
            cells = self._findings.unblamed(cells)
            if context.mesh.size > 1 or not (blamed and cells):
                return

    def with_later_counts(self, rehearsal: Rehearsal, counters: Sequence[Cell]) -> None:
        """Blame a counter that makes a difference at some later value."""
        source = self._context.source
        passes = (source.total_steps or _UNKNOWN_STEPS) * source.sampler.micro_batches(1)
        for values in turning_points(rehearsal, counters, passes):

            def run(part: Sequence[Cell] | None, values: Mapping[Cell, int] = values) -> Outcome:
                return rehearsal.run({cell: values[cell] for cell in part or ()})

            later = run(list(values))
            if not later.error and (results := self._differences(later)):
                blamed = _culprits(list(values), partial(self._matter, run, ""))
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
        if repeat.error and not own.error:  # the first did what cannot be done twice
            write(own.changed)
            self._findings.set_aside(own.changed)
        exact = is_exact(context)
        may_round = (context.mesh.device.type != "cpu" or not exact) and BATCH not in self.noise
        rounding = may_round and all(
            math.isclose(size, repeat.sizes.get(name, size), rel_tol=_ROUNDING)
            for name, size in own.sizes.items()
        )
        results = [name for name in self.noise if name in (LOSS, GRADIENT, EVALUATION, UPDATE)]
        self._findings.rounds |= bool(results) and rounding
        self._findings.are_own |= _is_own(results, among_siblings(context, results))
        if any_sibling(context, results and not rounding):
            self._findings.unrepeatable = True
            self._findings.suspects_drift |= results == [UPDATE]
            if results:
                dataset = context.source.dataset if BATCH in self.noise else None
                message = messages.unrepeatable(results[0], dataset, self._hints)
                self._findings.add(message, is_own=False)


def _is_own(own: Sequence[str], siblings: Sequence[Sequence[str]]) -> bool:
    """An update also differs because a sibling's gradient does."""
    in_pass = any(name != UPDATE for each in siblings for name in each)
    return any(name != UPDATE or not in_pass for name in own)


def is_exact(context: StepContext) -> bool:
    """Whether the run has asked for equal bits."""
    train = context.config.train
    return train.deterministic and train.deterministic_kernels is not False


def _culprits(cells: Sequence[Cell], matter: Callable[[Sequence[Cell]], bool]) -> Sequence[Cell]:
    """Few of `cells` that still `matter`, found by halving. An innocent home is never split."""
    homes = list(dict.fromkeys(cell.home for cell in cells))
    first = cells[: len(cells) // 2]
    if len(homes) > 1:
        first = [cell for cell in cells if cell.home in homes[: len(homes) // 2]]
    for part in (first, [cell for cell in cells if cell not in first]) if first else ():
        if matter(part):
            return _culprits(part, matter)
    return cells
