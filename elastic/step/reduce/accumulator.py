"""Summing one worker's micro-batches: out of autograd, and into flat buffers."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from elastic.comm.mesh import Mesh
from elastic.step.loss_weight import Number
from elastic.step.reduce.buckets import Bucket, Slot, lay_out
from elastic.step.reduce.buffer_pool import BufferPool
from elastic.step.reduce.deposit import BatchedDeposit, Deposit
from elastic.step.reduce.shares import Share
from elastic.step.reduce.sparse import SparseSum
from elastic.step.reduce.tree import Subtree, contains
from elastic.step.reduce.tree_sum import Addition, TreeSum


@dataclass
class _Backward:
    """One leaf's backward passes, and where their gradients go."""

    leaf: int | None
    """None for a pass whose gradients are only watched."""
    addition: Addition
    deposit: Deposit
    power: Number
    """The part of the loss's weight that is still to be applied."""
    missing: dict[Bucket, int]
    """How many gradients each bucket awaits."""
    on_full: Callable[[Bucket], None] | None
    wanted: int = 0
    """The bits of the parameters whose gradients the current pass gives. Others are dropped."""
    arrived: set[Slot] = field(default_factory=set)


class GradientAccumulator:
    """Sums the leaves of this worker's share along the tree, into one buffer for each subtree.

    Hooks move each gradient in as backward makes it, so that autograd never holds a second copy
    of all of them. Unless `ordered`, there is no tree, and all is added into one buffer.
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
        self.pool = BufferPool(self.buckets, mesh.device)
        self.total = self.pool.take()
        """Where the reduction leaves the step's gradient. It is chosen with the last leaf."""
        self.tree = TreeSum(self.pool, Share(()), 0, {})
        self._mesh = mesh
        self._streaming = mesh.size == 1
        self._share = Share(())
        self._leaves = 0
        self._is_blank = True
        """No leaf of this attempt has begun."""
        self._has_total = True
        self._leaf: _Backward | None = None
        self._backward: _Backward | None = None
        """The pass that the hooks serve, while it runs."""
        self._hooks = [
            slot.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, slot))
            for slot in (self.slots if self._streaming else ())
        ]

    def reserve(self, leaves: int) -> None:
        """Allocate what a lone worker needs, so that a lack of memory shows at the start."""
        if self.ordered:
            self.pool.reserve(leaves.bit_length() - 1)

    def stop_streaming(self) -> None:
        """From now on, move the gradients in after backward, when they are whole."""
        self._streaming = False
        self.arrived_twice = False

    def begin(self, share: Share, leaves: int, again: bool) -> set[int]:
        """Start on `share`, of a step's `leaves`. With `again`, the last attempt's sums are intact.

        Returns the leaves whose sum is kept from that attempt, and must not be added again.
        """
        kept = {
            subtree: buffer
            for subtree, buffer in (self.tree.sums() if again else {}).items()
            if any(contains(own, subtree) for own in share.subtrees)
        }
        self._share = share
        self._leaves = leaves
        self._is_blank = True
        self._leaf = None
        self._has_total = not self.ordered
        if self.ordered:
            self.pool.release_all(but=list(kept.values()))
            self.tree = TreeSum(self.pool, share, leaves, kept)
        for each in self.sparse:
            each.begin(leaves)
        return {leaf for subtree in kept for leaf in range(*subtree)}

    def begin_leaf(
        self, leaf: int | None, power: Number, on_full: Callable[[Bucket], None] | None
    ) -> None:
        """Then call `add`, so that each parameter is wanted once. Gradients count times `power`.

        `on_full` is told of each bucket that has all its gradients while backward still runs.
        With no `leaf`, the sums stay as they are.
        """
        if leaf is not None and self.ordered:
            addition = self.tree.add_leaf(leaf)
            if self.tree.is_done:
                self._choose_total()
        else:
            addition = Addition(self.total, overwrites=self._is_blank)
        self._is_blank &= leaf is None
        kind = BatchedDeposit if self.pool.offloads else Deposit
        self._leaf = _Backward(
            leaf=leaf,
            addition=addition,
            deposit=kind(addition.target, addition.overwrites, power),
            power=power,
            missing={bucket: len(bucket.slots) for bucket in self.buckets},
            on_full=on_full if self._streaming else None,
        )

    def _choose_total(self) -> None:
        """A buffer of its own if one is free, so that the sums outlast a broken reduction."""
        self._has_total = True
        subtrees = self._share.subtrees
        if not subtrees:
            self.total = self.pool.take()
            return
        last = self.tree.on_device(subtrees[-1])
        is_whole = subtrees == ((0, self._leaves),)
        self.total = last if is_whole else self.pool.take_if_free() or last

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
            backward.deposit.finish()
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

    def _store(self, backward: _Backward, slot: Slot, gradient: torch.Tensor | None) -> None:
        slot.parameter.grad = None
        if self.watch and gradient is not None:
            self.watch(slot.bit.bit_length(), gradient)
        if backward.leaf is None:
            return
        backward.deposit.add(slot, gradient)
        bucket = slot.bucket
        backward.missing[bucket] -= 1
        if backward.missing[bucket]:
            return
        addition = backward.addition
        backward.deposit.flush(bucket)
        if addition.joins or addition.offload_to or backward.on_full:
            backward.deposit.finish()
        addition.complete(self.pool, bucket, backward.on_full)

    def finish(self) -> None:
        """Complete this worker's sums, after its last leaf."""
        self._leaf = None
        if not self._has_total:
            self._choose_total()
        if not self.ordered and self._is_blank:
            self.total.zero()
        self.pool.finish_copies()

    def kept(self) -> tuple[Subtree, ...]:
        """The subtrees whose sums this worker holds."""
        return tuple(self.tree.sums())

    def drop_total(self) -> None:
        """After a broken reduction, which has written to the total. The other sums stay."""
        finished = self.tree.finished.items()
        self.tree.finished = {tree: each for tree, each in finished if each is not self.total}
        self.total.zero()

    def totals(self) -> list[tuple[torch.Tensor, bool]]:
        """The reduced gradient in chunks, each with whether it counts in this worker's norm."""
        dense = [(flat, bucket.counted) for bucket, flat in self.total.flats.items()]
        counted = self._mesh.owns(set())
        return dense + [(each.total[1], counted) for each in self.sparse if each.total]

    def reduced(self) -> dict[str, torch.Tensor]:
        """All of the reduced gradient, for `set_reduced` on a worker at the same position."""
        tensors = {f"bucket {index}": flat for index, flat in enumerate(self.total.flats.values())}
        for index, each in enumerate(self.sparse):
            if each.sums and each.total:
                tensors[f"rows {index}"], tensors[f"values {index}"] = each.total
        return tensors

    def set_reduced(self, tensors: Mapping[str, torch.Tensor]) -> None:
        device = self._mesh.device
        for index, flat in enumerate(self.total.flats.values()):
            flat.copy_(tensors[f"bucket {index}"])
        for index, each in enumerate(self.sparse):
            parts = [tensors.get(f"{name} {index}") for name in ("rows", "values")]
            own = [part.to(device, copy=True) for part in parts if part is not None]
            each.begin(1)
            each.add((0, 1), (own[0], own[1]) if own else None)

    def attach(self, used: int) -> None:
        """Hand the totals to the parameters. One that no micro-batch used keeps `grad = None`."""
        for slot, gradient in self.total.gradients.items():
            if used & slot.bit:
                slot.parameter.grad = gradient.to(slot.parameter.dtype)
        for each in self.sparse:
            each.parameter.grad = each.gradient()

    def wipe(self) -> None:
        """Drop all sums, and zero the total: a step leaves its padding, which enters the norm."""
        self.tree = TreeSum(self.pool, Share(()), 0, {})
        self.pool.finish_copies()
        self.total.zero()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
