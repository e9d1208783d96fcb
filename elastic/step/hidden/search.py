"""When a worker looks for hidden state, and how much of a step it rehearses for that."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from typing import Any

from elastic.config import FaultsConfig
from elastic.protocol.phases import PhaseTracker
from elastic.step.context import StepContext
from elastic.step.hidden import messages
from elastic.step.hidden.cells import Cell
from elastic.step.hidden.comparison import Comparison, Findings, is_exact
from elastic.step.hidden.counters import risen
from elastic.step.hidden.digests import data_digests, eval_batch_varies, model_digests
from elastic.step.hidden.fingerprint import fingerprint
from elastic.step.hidden.first_evaluation import try_evaluation
from elastic.step.hidden.inventory import DATA, DATA_ROOTS
from elastic.step.hidden.rehearsal import (
    GRADIENT,
    LOSS,
    Outcome,
    Rehearsal,
    any_sibling,
    become_joiner,
    brief,
    undone,
)
from elastic.step.hidden.roots import UPDATE_ROOTS, as_built, as_it_is, is_torchs, weights_of
from elastic.step.hidden.weights import parameter_digests, written_parameter
from elastic.task import JointTask, overrides

_FIRST_STEPS = (1, 2, 4, 8, 16, 32, 64)
_PASSES_BETWEEN = 500
"""A worker runs this many micro-batches, at the default pace of audits, for each pair that it
rehearses without cause."""


def start_search(context: StepContext) -> "HiddenStateSearch":
    """Call it right after the build, before the worker joins and anybody waits for it."""
    search = context.search = HiddenStateSearch(context)
    search.at_build()
    return search


class HiddenStateSearch:
    """Belongs to one build of the model. Siblings call each method together, between steps."""

    def __init__(self, context: StepContext) -> None:
        self.findings = Findings()
        self.digests: dict[str, str] = {}
        """See `BuildSummary.digests`."""
        self._context = context
        self._built = as_built(context)
        self._rehearsed: set[str] = set()
        """The paths of the changed cells that have been through a rehearsal."""
        self._scored: set[str] = set()
        """Those that have been through `eval_metrics`."""
        self._counters: set[str] = set()
        """Those that have been tried with later counts."""
        self._left: set[str] = set()
        """The paths of what micro-batches leave behind, though `after_update` may clear it."""
        self._pinned: set[str] = set()
        """The homes that cannot go back to how they were built. Only a repeat tests those."""
        self._restless = False
        """The model or the Task changed again in the last rehearsal, as no mere cache would."""
        self._first_step: int | None = None
        optimizers = context.state.optimizers
        kinds = map(type, optimizers.all + optimizers.schedulers)
        # An iterator shows no change, so only a rehearsed update tells whether one reads it.
        iterates = any(not path.startswith(DATA_ROOTS) for path in self._built.iterators)
        self._owes_update = iterates or not all(map(is_torchs, kinds))

    @property
    def doubts_update(self) -> bool:
        """An update may read what micro-batches leave behind, and none has been rehearsed yet."""
        return self._owes_update and self._update_may_read(())

    def at_build(self) -> None:
        """Take the digests, rehearse step 1, and try the evaluation."""
        context = self._context
        phases = context.phases
        context.phases = PhaseTracker()  # the worker stays in "build", with its longer time limit
        weights = weights_of(context)
        try:
            self.digests = data_digests(context, self.findings)
            results = {}
            if not context.awaits_weights:
                results = self._search(self._suspects(), eval_batch_varies(context))
                try_evaluation(context, self.findings)
        finally:
            weights.restore()
            context.phases = phases
        if results and context.mesh.position == 0:
            self.digests |= model_digests(context, self._built) | results

    def begin(self, joins: bool) -> None:
        """Once the worker has the state. A late joiner leaves the first checks to the others."""
        step = self._context.state.step
        if self._first_step is None or not joins:
            late = joins and step > _FIRST_STEPS[-1]
            self._first_step = 0 if late else step
            self._owes_update &= not late

    def after_step(self, replicas: int) -> None:
        """Look for changes in the first steps and at audits. At some audits, rehearse anyway."""
        context = self._context
        step = context.state.step
        every = context.config.faults.audit_every_steps
        if self._restless and (step == _FIRST_STEPS[-1] or step + 1 == context.source.total_steps):
            self.before_step(always=True)  # a queue may matter only once full, a teacher only late
        elif step % every == 0:
            share = max(1, context.leaves_of_step(1) // replicas)
            audits = -(-_PASSES_BETWEEN // (FaultsConfig.audit_every_steps * share))
            self.before_step(always=step // every % audits == 0)
        elif step - (self._first_step or 0) in _FIRST_STEPS:
            self.before_step()

    def before_step(self, always: bool = False, handing_over: bool = False) -> None:
        """Rehearse the next step, if something has changed that never had before.

        `handing_over` means that a worker will start from a snapshot of this one. Then an old
        change counts too, since a value that was harmless may no longer be.
        """
        context = self._context
        if self.findings.unrepeatable or context.state.step == 0:
            return
        if context.source.ends_after(context.state.step):  # only its evaluation is at stake
            always = handing_over = self._owes_update = False
        cells = self._suspects()
        lost = handing_over and any(not c.path.startswith(DATA_ROOTS + UPDATE_ROOTS) for c in cells)
        new = any(cell.path not in self._rehearsed for cell in cells)
        if any_sibling(context, always or lost or new or self._owes_update):
            self._search(cells, evaluates=bool(cells))

    def before_metrics(self, compute: Callable[[], Mapping[str, Any]], name: str | None) -> None:
        """After the batches of the set `name`. `compute` calls `eval_metrics` on their outputs."""
        context = self._context
        cells = [c for c in self._suspects() if not c.path.startswith(DATA_ROOTS + UPDATE_ROOTS)]
        if not any_sibling(context, any(cell.path not in self._scored for cell in cells)):
            return
        self._scored.update(cell.path for cell in cells)
        now = as_it_is(context, with_training_state=False, changed=cells)

        def run(reset: Sequence[Cell] | None) -> Outcome:
            context.phases.enter("check")
            with undone(context, now, reset or ()):
                step = context.state.step
                context.source.announce(step, training=False, rehearsal=True, dataset=name)
                if reset is not None:
                    become_joiner(context, {cell: cell.noted for cell in reset})
                try:
                    metrics = compute().items()
                except Exception as error:
                    return Outcome(error=brief(error))
                return Outcome({f"eval_metrics()[{k!r}]": fingerprint(v) for k, v in metrics})

        own = run(None)
        if not any_sibling(context, own.error):
            Comparison(context, self.findings, own, ()).with_joiner(
                self._movable(cells, now.pinned), run
            )

    def _suspects(self) -> list[Cell]:
        """What has changed since the build, and has not been blamed yet."""
        cells = self.findings.unblamed(self._built.changed())
        self._pinned |= self._built.threaded()
        for cell in cells:
            if cell.home == DATA and self._built.is_stuck(cell):
                self._pinned.add(DATA)
            if cell.write is None and not cell.path.startswith(DATA_ROOTS):
                self.findings.add(messages.too_large(cell), [cell])
        return [cell for cell in cells if cell.write]

    def _movable(self, cells: list[Cell], pinned: set[str]) -> list[Cell]:
        """Those that can be set to what a joiner has, and back again."""
        pinned = pinned | self._pinned
        return [c for c in cells if c.home not in pinned and not self._built.is_stuck(c)]

    def _search(self, cells: list[Cell], evaluates: bool) -> dict[str, str]:
        """Returns digests of the loss and the gradient, unless they may differ from run to run."""
        context = self._context
        step = context.state.step + 1
        while step in context.config.train.skip_steps:
            step += 1
        step = min(step, context.source.total_steps or step)
        self._rehearsed.update(cell.path for cell in cells)
        wants_update = self._owes_update or self._update_may_read(cells)
        updates = any_sibling(context, wants_update and context.state.step > 0)
        weights = parameter_digests(context)
        rehearsal = Rehearsal(
            context, self._built, step, cells, any_sibling(context, evaluates), updates
        )
        rehearsal.pinned |= self._pinned
        own = rehearsal.run()
        if warning := written_parameter(context, rehearsal, step, weights):
            self.findings.add(warning)
            self.findings.unrepeatable = True
            return {}
        if own.switched:
            self.findings.add(messages.left_in_another_mode(own.switched))
        known = {cell.path for cell in cells}
        left = [c for c in self.findings.unblamed(own.changed) if c.write and c.path not in known]
        self._left.update(cell.path for cell in left)
        self._owes_update = not updates and (wants_update or self._update_may_read(cells))
        if any_sibling(context, own.error):
            return {}
        if isinstance(context.task, JointTask) and rehearsal.joint_loss_reads_leftovers():
            self.findings.add(messages.LEFT_BY_EMBED)

        def run(reset: Sequence[Cell] | None) -> Outcome:
            values = None if reset is None else {cell: cell.noted for cell in reset}
            return rehearsal.run(values, forgets=True)

        changes = tuple(c.path for c in cells if not c.path.startswith(DATA_ROOTS + UPDATE_ROOTS))
        self._restless = any_sibling(context, any(c.path.startswith(changes) for c in own.moved))
        movable = self._movable(cells + left, rehearsal.pinned)
        hints = [f"the position of {path}" for path in self._built.iterators]
        hints += [str(cell) for cell in cells + left if cell not in movable]
        comparison = Comparison(context, self.findings, own, hints)
        comparison.with_joiner(movable, run, installs=updates)
        counters = risen([c for c in self.findings.unblamed(movable) if c.path in known], own)
        counters = [cell for cell in counters if cell.path not in self._counters]
        if counters and context.mesh.size == 1 and not self.findings.unrepeatable:
            self._counters.update(cell.path for cell in counters)
            comparison.with_later_counts(rehearsal, counters)
        results = {} if LOSS in comparison.noise else {"loss": own.digests[LOSS]}
        if is_exact(context) and not any_sibling(context, GRADIENT in comparison.noise):
            results["gradient"] = own.summed
        return results

    def _update_may_read(self, cells: Sequence[Cell]) -> bool:
        """Whether an update is worth rehearsing, which takes a copy of the training state."""
        paths = self._left.union(cell.path for cell in cells)
        if all(path.startswith(DATA_ROOTS) for path in paths):
            return False
        if overrides(self._context.task, "after_update"):
            return True
        # A module's extra state is saved, but each worker's micro-batches may leave another.
        model = self._context.state.model
        tensors = chain(
            model.named_parameters("", True, False), model.named_buffers("", True, False)
        )
        extra = model.state_dict().keys() - dict(tensors).keys()
        return bool(extra) or any(path.startswith(UPDATE_ROOTS) for path in paths)
