"""A throw-away step over one micro-batch, which leaves no trace."""

import bdb
import contextlib
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch

from elastic.comm.generation import meet
from elastic.data.source import MicroBatchId
from elastic.state.snapshot import capture, digest, install
from elastic.step.backward import take_gradient
from elastic.step.clip import chunk_norm
from elastic.step.compute import forward
from elastic.step.context import StepContext
from elastic.step.gradient_digest import GradientDigest
from elastic.step.hidden.cells import ABSENT, Cell
from elastic.step.hidden.fingerprint import fingerprint
from elastic.step.hidden.inventory import Inventory
from elastic.step.hidden.roots import as_it_is, weights_that_modes_may_change
from elastic.step.joint_rehearsal import reads_what_embed_left
from elastic.step.loss_stats import LossStats, PendingLoss
from elastic.step.passes import deal, resharding
from elastic.step.step import call_after_update
from elastic.step.sums import total_sums
from elastic.task import MissingSum
from elastic.util.seeds import seed_all

Values = Mapping[Cell, Any]
BATCH = "the batch"
LOSS = "the loss"
GRADIENT = "the gradient"
EVALUATION = "the evaluation"
UPDATE = "the update"


@dataclass
class Outcome:
    digests: dict[str, str] = field(default_factory=dict)
    """By the name under which a message refers to each result."""
    sizes: dict[str, float] = field(default_factory=dict)
    """The loss and the gradient's norm, by which rounding is told from a real difference."""
    summed: str = ""
    """A digest of this worker's part of all shard ranks' gradient."""
    error: str = ""
    changed: dict[Cell, Any] = field(default_factory=dict)
    """What was not as built after the micro-batch, with the values of all but tensors."""
    switched: str = ""
    """A module that the micro-batch left in another mode, if that changes the next one's loss."""
    moved: dict[Cell, Any] = field(default_factory=dict)
    """The same for what this run has changed, at its end."""

    def differences(self, other: "Outcome") -> list[str]:
        if bool(self.error) != bool(other.error):
            return [f"whether the Task raises ({self.error or other.error})"]
        return [name for name, own in self.digests.items() if other.digests.get(name, own) != own]


def among_siblings(context: StepContext, value: Any) -> list[Any]:
    """Siblings rehearse together, so each decision is made over all their values."""
    siblings = context.mesh.siblings
    return meet(siblings, context.phases, value) if siblings.size > 1 else [value]


def any_sibling(context: StepContext, condition: object) -> bool:
    return any(among_siblings(context, bool(condition)))


def training_batch(context: StepContext, step: int) -> MicroBatchId:
    step = context.source.sampler.stand_in(step)
    return deal(context, context.source.micro_batches(step), range(1))[0].batch_id


@contextlib.contextmanager
def undone(context: StepContext, now: Inventory, cells: Iterable[Cell]) -> Iterator[None]:
    """After the block, the worker and these cells are as they were, but for pinned homes."""
    before = {cell: cell.read() for cell in cells}
    try:
        yield
    finally:
        context.state.clear_gradients()
        now.restore(before)
        context.state.buffers.restore()


def become_joiner(context: StepContext, values: Values) -> None:
    """Give the cells these values, then install a snapshot, which brings back all that it holds."""
    snapshot = capture(context.state)
    # A cell may turn out to be in the snapshot, and its tensor is about to be overwritten.
    addresses = {cell.address for cell in values}
    parts = {key: piece.tensor for key, piece in snapshot.pieces.items()}
    for key, part in parts.items():
        if part.untyped_storage().data_ptr() in addresses:
            parts[key] = part.clone()
    write(values)
    install(context.state, snapshot.tree, parts)


def read(cells: Iterable[Cell]) -> dict[Cell, Any]:
    """Their values, or ABSENT for a tensor, which would have to be copied."""
    return {cell: ABSENT if cell.address else cell.read() for cell in cells}


def write(values: Values) -> None:
    for cell, value in values.items():
        if cell.write and not (cell.address and value is ABSENT):
            cell.write(value)


class Rehearsal:
    """Runs the first micro-batch of `step`, as often as asked. Siblings do all of it together.

    With `evaluates` it also scores one micro-batch of each evaluation set. With `updates` it also
    steps the optimizers and calls `after_update`.
    """

    def __init__(
        self,
        context: StepContext,
        built: Inventory,
        step: int,
        changed: Iterable[Cell],
        evaluates: bool,
        updates: bool,
    ) -> None:
        self._updates = updates
        self._context = context
        self._built = built
        self._step = step
        self._evaluates = evaluates and bool(context.source.eval_sets)
        if self._evaluates:
            self._merged = weights_that_modes_may_change(context)
            uncopied = any(cell.write is None for cell in self._merged.cells)
            self._evaluates = not any_sibling(context, uncopied)
        self._now = as_it_is(context, updates, changed)
        self.pinned = self._now.pinned
        """The homes that keep what a run does to them."""
        context.rehearsal_is_harmless = not (updates or (self._evaluates and self._merged.cells))
        # The gradient buffers are about to be used, so nothing of an earlier attempt stays.
        context.attempt = None
        context.drop_held()

    def run(
        self, values: Values | None = None, forgets: bool = False, samples_of: int | None = None
    ) -> Outcome:
        """As this worker is, or as a joiner whose cells hold `values`.

        With `forgets`, those cells lose what the micro-batch leaves in them, as on a worker that
        did not run it. `samples_of` names another step to take the samples from.
        """
        context = self._context
        outcome = Outcome()
        context.phases.enter("check")
        batch_id = training_batch(context, samples_of or self._step)
        sets = context.source.eval_sets if self._evaluates else ()
        evaluated = [MicroBatchId(self._step, 0, training=False, dataset=name) for name in sets]
        with undone(context, self._now, values or ()), self._noting_errors(outcome):
            # An earlier load shows a dataset that keeps what it once drew for an index.
            for each in [batch_id, *evaluated]:
                self._announce(each)
                self._load(each, "load", outcome)
            self._announce(batch_id)
            if values is not None:
                become_joiner(context, values)
            start = {cell: cell.read() for cell in values or () if forgets}
            if not (loaded := self._load(batch_id, "check", outcome)):
                return outcome
            modes = self._modes()
            used, loss = self._train(batch_id, loaded, outcome)
            if values is None and context.mesh.size == 1:
                self._try_modes_left(batch_id, modes, outcome)
            write(start)
            for each in evaluated:
                self._evaluate(each, outcome)
            write(start)  # an evaluation runs loss() too, and may have left the same again
            self._announce(batch_id)
            if self._updates:
                self._update(used, loss, outcome)
            outcome.moved = read(self._now.changed())
        return outcome

    def joint_loss_reads_leftovers(self) -> bool:
        """Whether more than the embeddings pass from a JointTask's `embed` to its `joint_loss`."""
        context = self._context
        outcome = Outcome()
        first = training_batch(context, self._step)
        count = len(context.source.micro_batches(first.step))
        other = first._replace(micro_batch=(first.micro_batch + 1) % count)
        with undone(context, self._now, ()), self._noting_errors(outcome):
            self._announce(first)
            own, one, two = (self._load(each, "check", outcome) for each in (first, other, other))
            if own and one and two:
                others = (other, *one), (other, *two)
                return reads_what_embed_left(context, (first, *own), others)
        return False

    def _announce(self, batch_id: MicroBatchId) -> None:
        source = self._context.source
        source.announce(self._step, batch_id.training, rehearsal=True, dataset=batch_id.dataset)

    def _train(
        self, batch_id: MicroBatchId, loaded: tuple[Any, int], outcome: Outcome
    ) -> tuple[int, PendingLoss]:
        """Returns the bits of the parameters that got a gradient, and the loss."""
        context = self._context
        outcome.digests[BATCH] = fingerprint(loaded[0])
        loss = forward(context, batch_id, *loaded)
        # Before the shard ranks' sum, which would pass one faulty machine's bits on to all.
        own = GradientDigest() if context.mesh.shard > 1 else None
        with context.digesting(own) if own else contextlib.nullcontext():
            used = take_gradient(context, loss)
        stats = _note(outcome, LOSS, loss)
        chunks = [chunk for chunk, _ in context.gradients.totals()]
        outcome.summed = fingerprint(chunks)
        outcome.digests[GRADIENT] = own.read() if own else outcome.summed
        norm = math.hypot(*(float(chunk_norm(chunk, 2)) for chunk in chunks))
        outcome.sizes = {LOSS: stats.loss, GRADIENT: norm}
        context.state.buffers.restore()
        outcome.changed = read(self._built.changed())
        return used, loss

    def _modes(self) -> dict[str, bool]:
        return {name: each.training for name, each in self._context.state.model.named_modules()}

    def _try_modes_left(
        self, batch_id: MicroBatchId, before: dict[str, bool], outcome: Outcome
    ) -> None:
        """Modes are in a snapshot, but the next micro-batch runs in those that this one leaves."""
        switched = [name for name, mode in self._modes().items() if before.get(name, mode) != mode]
        if switched and (loaded := self._load(batch_id, "check", outcome)):
            again = Outcome()
            _note(again, LOSS, forward(self._context, batch_id, *loaded))
            self._context.state.buffers.restore()
            if again.digests[LOSS] != outcome.digests[LOSS]:
                outcome.switched = f"model.{switched[0]}".rstrip(".")

    def _evaluate(self, batch_id: MicroBatchId, outcome: Outcome) -> None:
        context = self._context
        self._announce(batch_id)
        if loaded := self._load(batch_id, "check", outcome):
            with torch.no_grad(), context.state.evaluating(), resharding(context):
                _note(outcome, EVALUATION, forward(context, batch_id, *loaded))
            self._merged.restore()
            context.state.buffers.restore()

    def _update(self, used: int, loss: PendingLoss, outcome: Outcome) -> None:
        context = self._context
        state = context.state
        # Siblings must step the same optimizers, and see the same sums.
        own = (loss.stepping, {(0, 1): {name: each.cpu() for name, each in loss.sums.items()}})
        masks, sums = zip(*among_siblings(context, own), strict=True)
        stepping = reduce(operator.or_, masks)
        for chunk, _ in context.gradients.totals():
            chunk.div_((float(loss.weight) or 1.0) * state.loss_scale.scale).nan_to_num_(
                0.0, 0.0, 0.0
            )
        seed_all(context.config.run.seed, "update", self._step)
        context.gradients.attach(used)
        state.optimizers.step(stepping)
        schedules = state.optimizers.schedules
        schedules.advance(schedules.due(stepping, ending=()), row={})
        state.clear_gradients()
        with contextlib.suppress(MissingSum):  # only other micro-batches may give that one
            added = call_after_update(context, total_sums([sums[:: context.mesh.tensor]]))
            outcome.digests.update({f"after_update()'s {k!r}": repr(v) for k, v in added.items()})
        outcome.digests[UPDATE] = digest(capture(state))

    def _load(
        self, batch_id: MicroBatchId, purpose: str, outcome: Outcome
    ) -> tuple[Any, int] | None:
        """None if any sibling could not load its micro-batch."""
        loaded = None
        try:
            loaded = self._context.source.load(batch_id, purpose)
        except bdb.BdbQuit:
            raise
        except Exception as error:
            outcome.error = brief(error)
        return loaded if all(among_siblings(self._context, loaded is not None)) else None

    @contextlib.contextmanager
    def _noting_errors(self, outcome: Outcome) -> Iterator[None]:
        """An error is left for the real step to raise. But a mesh cannot go on after one."""
        try:
            yield
        except Exception as error:
            if self._context.mesh.size > 1 or isinstance(error, bdb.BdbQuit):
                raise
            outcome.error = brief(error)
            self._context.gradients.wipe()


def _note(outcome: Outcome, name: str, loss: PendingLoss) -> LossStats:
    stats = loss.read()
    found = {name: repr((stats.loss, stats.weight))}
    found |= {f"{name}'s metric {k!r}": repr(v) for k, v in stats.metrics.items()}
    found |= {f"Loss.sums[{k!r}]": fingerprint(v) for k, v in loss.sums.items()}
    if loss.embeddings:
        found[f"{name}'s embeddings"] = fingerprint(list(loss.embeddings.values()))
    for key, value in found.items():  # each evaluation set adds to the others'
        outcome.digests[key] = outcome.digests.get(key, "") + value
    return stats


def brief(error: Exception) -> str:
    first_line = str(error).partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"
