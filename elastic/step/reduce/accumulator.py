"""Summing one worker's micro-batches: out of autograd, and into flat buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain

import torch

from elastic.comm.mesh import Mesh
from elastic.comm.shards import shard_like
from elastic.step.loss_weight import Number, weighted
from elastic.step.reduce.buckets import Bucket, Slot, lay_out
from elastic.step.reduce.sparse import SparseSum
from elastic.step.reduce.tree import Subtree, buffers_needed, push


@dataclass
class _Backward:
    """One leaf's backward passes, and where their gradients go."""

    leaf: int | None
    """None for a pass whose gradients are only watched."""
    level: int
    """The level of the stack that ends up with them."""
    joins: int
    """How many subtrees on the stack the leaf completes."""
    power: Number
    """The part of the loss's weight that is still to be applied."""
    missing: dict[Bucket, int]
    """How many gradients each bucket awaits."""
    on_full: Callable[[Bucket], None] | None
    wanted: int = 0
    """The bits of the parameters whose gradients the current pass gives. Others are dropped."""
    arrived: set[Slot] = field(default_factory=set)


class GradientAccumulator:
    """A stack of flat buffers, one level for each subtree that is open or finished on this worker.

    Hooks move each gradient in as backward makes it, so that autograd never holds a second copy
    of all of them. Unless `ordered`, there is no tree, and all is added into one level.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], sparse: set[int], mesh: Mesh, ordered: bool
    ) -> None:
        self._parameters = parameters
        marked = [(1 << index, parameter) for index, parameter in enumerate(parameters)]
        self.buckets = lay_out([(bit, p) for bit, p in marked if id(p) not in sparse], mesh)
        self.slots = [slot for bucket in self.buckets for slot in bucket.slots]
        self.sparse = [SparseSum(bit, p) for bit, p in marked if id(p) in sparse]
        self.ordered = ordered
        self.arrived_twice = False
        """Reentrant checkpointing delivers a shared weight's gradient in parts. Then the sums
        are void, and the step must be redone after `stop_streaming`."""
        self.watch: Callable[[int, torch.Tensor], None] | None = None
        """Is shown each gradient as it arrives, with its parameter's number."""
        self._mesh = mesh
        self._streaming = mesh.size == 1
        self._flats: list[list[torch.Tensor]] = []
        """By level, then by bucket."""
        self._views: list[dict[Slot, torch.Tensor]] = []
        """By level: each parameter's place in `_flats`."""
        self._share = range(0)
        self._leaves = 0
        self._subtrees: list[Subtree] = []
        """By level: the leaves that it sums."""
        self._kept: tuple[Subtree, int] | None = None
        """A sum from an interrupted attempt, and the level at which it waits for its turn."""
        self._leaf: _Backward | None = None
        self._backward: _Backward | None = None
        """The pass that the hooks serve, while it runs."""
        self._hooks = [
            slot.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, slot))
            for slot in (self.slots if self._streaming else ())
        ]
        self._allocate(1)
        self._totals = {s: shard_like(self._views[0][s], s.parameter) for s in self.slots}

    def reserve(self, leaves: int) -> None:
        """Allocate what a lone worker needs, so that a lack of memory shows at the start."""
        if self.ordered:
            self._allocate(leaves.bit_length() - 1)

    def _allocate(self, depth: int) -> None:
        while len(self._flats) < depth:
            flats = {
                bucket: torch.zeros(bucket.length, dtype=bucket.dtype, device=self._mesh.device)
                for bucket in self.buckets
            }
            self._flats.append(list(flats.values()))
            self._views.append({slot: slot.view(flats[slot.bucket]) for slot in self.slots})

    def stop_streaming(self) -> None:
        """From now on, move the gradients in after backward, when they are whole."""
        self._streaming = False
        self.arrived_twice = False

    def begin(self, share: range, leaves: int, again: bool) -> range:
        """Start on `share`, of a step's `leaves`. With `again`, the last attempt's sums are intact.

        Returns the leaves whose sum is kept from that attempt, and must not be added again.
        """
        self._kept = None
        if again and self._subtrees:
            start, stop = first = self._subtrees[0]
            # The sum waits above the levels that the leaves before it need, if one is to spare.
            level = buffers_needed(range(share.start, start), leaves)
            if start in share and stop - 1 in share and level < len(self._flats):
                self._kept = (first, level)
                self._move(0, level)
        self._share = share
        self._leaves = leaves
        self._subtrees = []
        for each in self.sparse:
            each.begin(leaves)
        return range(*self._kept[0]) if self._kept else range(0)

    def _add_kept(self, before_leaf: int) -> None:
        if self._kept and self._kept[0][0] < before_leaf:
            subtree, waiting_level = self._kept
            self._kept = None
            top = len(self._subtrees)
            self._move(waiting_level, top)
            for level in range(top, top - push(self._subtrees, subtree, self._leaves), -1):
                torch._foreach_add_(self._flats[level - 1], self._flats[level])

    def _move(self, source: int, target: int) -> None:
        if source != target:
            torch._foreach_copy_(self._flats[target], self._flats[source])

    def begin_leaf(
        self, leaf: int | None, power: Number, on_full: Callable[[Bucket], None] | None
    ) -> None:
        """Then call `add`, so that each parameter is wanted once. Gradients count times `power`.

        `on_full` is told of each bucket that has all its gradients while backward still runs.
        With no `leaf`, the sums stay as they are.
        """
        if leaf is None:
            level = joins = 0
        elif self.ordered:
            self._add_kept(leaf)
            joins = push(self._subtrees, (leaf, leaf + 1), self._leaves)
            level = len(self._subtrees) - 1
            self._allocate(level + max(1, joins))
        else:
            joins = int(leaf != self._share[0])
            level = 0
        missing = {bucket: len(bucket.slots) for bucket in self.buckets}
        self._leaf = _Backward(leaf, level, joins, power, missing, on_full)

    def add(
        self,
        wanted: int,
        run_backward: Callable[[], None],
        read: Callable[[torch.Tensor], torch.Tensor | None],
    ) -> int:
        """Run a backward pass of the leaf, and add the gradients of the `wanted` parameters.

        Returns the bits of those that got one.
        """
        backward = self._leaf
        assert backward is not None
        backward.wanted = wanted
        self._backward = backward if self._streaming else None
        try:
            run_backward()
        finally:
            self._backward = None
        used = 0
        with torch.no_grad():
            for slot in self.slots:
                if not wanted & slot.bit:
                    continue
                if slot in backward.arrived:
                    used |= slot.bit
                    continue
                gradient = read(slot.parameter)
                used |= 0 if gradient is None else slot.bit
                self._store(backward, slot, gradient)
            for each in self.sparse:
                if not wanted & each.bit:
                    continue
                if self.watch and each.parameter.grad is not None:
                    self.watch(each.bit.bit_length(), each.parameter.grad)
                if backward.leaf is None:
                    each.parameter.grad = None
                elif each.take(backward.leaf, backward.power):
                    used |= each.bit
        return used

    def drop_unwanted(self) -> None:
        """Clear what the last backward pass has given to the other parameters."""
        for parameter in self._parameters:
            parameter.grad = None

    def _on_gradient(self, slot: Slot, parameter: torch.Tensor) -> None:
        """Autograd calls it, on a GPU from a thread of its own."""
        if (backward := self._backward) is None or parameter.grad is None:
            return
        if not backward.wanted & slot.bit:
            parameter.grad = None
            return
        if slot in backward.arrived:
            self.arrived_twice = True
            parameter.grad = None
            return
        backward.arrived.add(slot)
        self._store(backward, slot, parameter.grad)
        backward.missing[slot.bucket] -= 1
        if backward.on_full and not backward.missing[slot.bucket]:
            backward.on_full(slot.bucket)

    def _store(self, backward: _Backward, slot: Slot, gradient: torch.Tensor | None) -> None:
        slot.parameter.grad = None
        if self.watch and gradient is not None:
            self.watch(slot.bit.bit_length(), gradient)
        if backward.leaf is None:
            return
        top = backward.level + max(0, backward.joins - 1)
        target = self._views[top][slot]
        power = backward.power
        if gradient is None:
            if not backward.joins:
                target.fill_(-0.0)  # the one zero that changes no bit of what it is added to
        else:
            if gradient.is_sparse or gradient.dtype != target.dtype:
                gradient = gradient.to_dense().to(target.dtype)
            if isinstance(power, torch.Tensor) or not power:
                gradient = weighted(gradient, power)
                power = 1.0
            if backward.joins:
                target.add_(gradient, alpha=power)
            else:
                torch.mul(gradient, power, out=target)
        for level in range(top, backward.level, -1):
            self._views[level - 1][slot].add_(self._views[level][slot])

    def finish(self) -> None:
        """Complete this worker's sums, after its last leaf."""
        self._leaf = None
        self._add_kept(self._leaves)
        if not self.ordered and not self._share:
            for flat in self._flats[0]:
                flat.zero_()

    def sums_of_bucket(self, index: int) -> list[torch.Tensor]:
        """That bucket at each level. A reduction leaves the total in the first."""
        return [flats[index] for flats in self._flats]

    def totals(self) -> list[tuple[torch.Tensor, bool]]:
        """The reduced gradient in chunks, each with whether it counts in this worker's norm."""
        flats = zip(self._flats[0], self.buckets, strict=True)
        dense = [(flat, bucket.counted) for flat, bucket in flats]
        counted = self._mesh.owns(set())
        return dense + [(each.total[1], counted) for each in self.sparse if each.total]

    def reduced(self) -> dict[str, torch.Tensor]:
        """All of the reduced gradient, for `set_reduced` on a worker at the same position."""
        tensors = {f"bucket {index}": flat for index, flat in enumerate(self._flats[0])}
        for index, each in enumerate(self.sparse):
            if each.sums and each.total:
                tensors[f"rows {index}"], tensors[f"values {index}"] = each.total
        return tensors

    def set_reduced(self, tensors: Mapping[str, torch.Tensor]) -> None:
        device = self._mesh.device
        for index, flat in enumerate(self._flats[0]):
            flat.copy_(tensors[f"bucket {index}"])
        for index, each in enumerate(self.sparse):
            parts = [tensors.get(f"{name} {index}") for name in ("rows", "values")]
            own = [part.to(device, copy=True) for part in parts if part is not None]
            each.begin(1)
            each.add((0, 1), (own[0], own[1]) if own else None)

    def attach(self, used: int) -> None:
        """Hand the totals to the parameters. One that no micro-batch used keeps `grad = None`."""
        for slot, gradient in self._totals.items():
            if used & slot.bit:
                slot.parameter.grad = gradient.to(slot.parameter.dtype)
        for each in self.sparse:
            each.parameter.grad = each.gradient()

    def wipe(self) -> None:
        """Zero all levels. A step overwrites the gradients, but their padding enters the norm."""
        for flat in chain(*self._flats):
            flat.zero_()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
