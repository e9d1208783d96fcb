"""This worker's gradients: out of autograd, into flat sums, and over to the other replicas."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain

import torch

from elastic.comm.generation import GenerationGroups
from elastic.comm.mesh import Mesh
from elastic.comm.shards import shard_like
from elastic.step.loss_weight import Number, weighted
from elastic.step.reduce.buckets import Slot, lay_out
from elastic.step.reduce.overlap import OverlapThread
from elastic.step.reduce.routes import peers
from elastic.step.reduce.sparse import SparseSum, reduce_sparse
from elastic.step.reduce.tree import Subtree, buffers_needed, push
from elastic.step.reduce.tree_reduction import TreeReduction


class Gradients:
    """A stack of flat buffers, one for each subtree that is open or finished on this worker.

    Hooks move each gradient in as backward makes it, so that autograd never holds a second copy
    of all of them, and during the last backward each finished bucket goes out at once.
    """

    def __init__(
        self, parameters: Sequence[torch.Tensor], sparse: set[int], mesh: Mesh, ordered: bool
    ) -> None:
        marked = [(1 << index, parameter) for index, parameter in enumerate(parameters)]
        self.buckets = lay_out([(bit, p) for bit, p in marked if id(p) not in sparse], mesh)
        self.slots = [slot for bucket in self.buckets for slot in bucket.slots]
        self.sparse = [SparseSum(bit, p) for bit, p in marked if id(p) in sparse]
        self.streaming = mesh.size == 1
        """Whether the hooks are in use. Without them, gradients move in after backward."""
        self.arrived_twice = False
        """Reentrant checkpointing delivers a shared weight's gradient in parts. Then the sums
        are void, and the step must be redone without streaming."""
        self._mesh, self._ordered = mesh, ordered
        self._flats: list[list[torch.Tensor]] = []
        self._views: list[dict[Slot, torch.Tensor]] = []
        self._tree = TreeReduction()
        self._overlap = OverlapThread(mesh.device)
        self._arrived: set[Slot] | None = None
        self._nodes: list[Subtree] = []
        self._hooks = [
            slot.parameter.register_post_accumulate_grad_hook(partial(self._on_gradient, slot))
            for slot in (self.slots if self.streaming else ())
        ]
        self._allocate(1)
        self._final = {s: shard_like(self._views[0][s], s.parameter) for s in self.slots}

    def reserve(self, leaves: int) -> None:
        """Allocate what a lone worker needs, so that a lack of memory shows at the start."""
        if self._ordered:
            self._allocate(leaves.bit_length() - 1)

    def _allocate(self, depth: int) -> None:
        while len(self._flats) < depth:
            flats = {
                bucket: torch.zeros(bucket.length, dtype=bucket.dtype, device=self._mesh.device)
                for bucket in self.buckets
            }
            self._flats.append(list(flats.values()))
            self._views.append({slot: slot.view(flats[slot.bucket]) for slot in self.slots})

    def link(self, groups: GenerationGroups) -> None:
        """Connect to the peers that these buckets' routes use. All members call it at once."""
        if self._ordered:
            used = peers(groups.rank, groups.nodes, {bucket.length for bucket in self.buckets})
            groups.data.link(used, used)

    def begin(self, groups: GenerationGroups, shares: tuple[range, ...], again: bool) -> range:
        """`again` is for a step whose last attempt `discard` found intact.

        Returns the leaves whose sum is kept from that attempt, and must not be added again.
        """
        share, leaves = shares[groups.rank], shares[-1].stop
        self._kept: tuple[Subtree, int] | None = None
        if again and self._nodes and (node := self._nodes[0])[0] in share and node[1] - 1 in share:
            # It waits above the buffers that the leaves before it need, if there is one to spare.
            level = buffers_needed(range(share.start, node[0]), leaves)
            if level < len(self._flats):
                self._kept = (node, level)
                self._move(0, level)
        self._groups, self._shares, self._nodes = groups, shares, []
        self._sent, self._tree.has_written = 0, False
        for each in self.sparse:
            each.begin(leaves)
        return range(*self._kept[0]) if self._kept else range(0)

    def _add_kept(self, before_leaf: int) -> None:
        if self._kept and self._kept[0][0] < before_leaf:
            (node, source), top, self._kept = self._kept, len(self._nodes), None
            self._move(source, top)
            for level in range(top, top - push(self._nodes, node, self._shares[-1].stop), -1):
                torch._foreach_add_(self._flats[level - 1], self._flats[level])

    def _move(self, source: int, target: int) -> None:
        if source != target:
            torch._foreach_copy_(self._flats[target], self._flats[source])

    def add(
        self,
        leaf: int,
        power: Number,
        backward: Callable[[], None],
        read: Callable[[torch.Tensor], torch.Tensor | None],
    ) -> int:
        """Run one leaf's backward and add its gradients. Returns the bits of those it made."""
        share = self._shares[self._groups.rank]
        self._add_kept(leaf)
        if self._ordered:
            self._joins = push(self._nodes, (leaf, leaf + 1), self._shares[-1].stop)
            self._level = len(self._nodes) - 1
            self._allocate(self._level + max(1, self._joins))
        else:
            self._joins, self._level = int(leaf != share[0]), 0
        self._power = power
        self._missing = {bucket: len(bucket.slots) for bucket in self.buckets}
        self._overlaps = leaf == share[-1] and self._groups.size > 1
        arrived: set[Slot] = set()
        self._arrived = arrived if self.streaming else None
        try:
            backward()
        finally:
            self._arrived = None
        used = 0
        with torch.no_grad():
            for slot in self.slots:
                if slot in arrived:
                    used |= slot.bit
                    continue
                gradient = read(slot.parameter)
                used |= 0 if gradient is None else slot.bit
                self._store(slot, gradient)
            for each in self.sparse:
                used |= each.bit if each.take(leaf, power) else 0
        return used

    def _on_gradient(self, slot: Slot, parameter: torch.Tensor) -> None:
        if self._arrived is None or parameter.grad is None:
            return
        if slot in self._arrived:
            self.arrived_twice, parameter.grad = True, None
            return
        self._arrived.add(slot)
        self._store(slot, parameter.grad)
        self._missing[slot.bucket] -= 1
        # The last bucket is left to `reduce`: by then there is nothing to overlap it with.
        while (
            self._overlaps
            and self._sent < len(self.buckets) - 1
            and not self._missing[self.buckets[self._sent]]
        ):
            self._overlap.submit(partial(self._reduce_bucket, self._sent))
            self._sent += 1

    def _store(self, slot: Slot, gradient: torch.Tensor | None) -> None:
        slot.parameter.grad = None
        top = self._level + max(0, self._joins - 1)
        target, power = self._views[top][slot], self._power
        if gradient is None:
            if not self._joins:
                target.fill_(-0.0)  # the one zero that changes no bit of what it is added to
        else:
            if gradient.is_sparse or gradient.dtype != target.dtype:
                gradient = gradient.to_dense().to(target.dtype)
            if isinstance(power, torch.Tensor) or not power:
                gradient, power = weighted(gradient, power), 1.0
            if self._joins:
                target.add_(gradient, alpha=power)
            else:
                torch.mul(gradient, power, out=target)
        for level in range(top, self._level, -1):
            self._views[level - 1][slot].add_(self._views[level][slot])

    def reduce(self) -> None:
        """Send what is left, in order. Afterwards `totals` hold the sum over all leaves."""
        groups = self._groups
        self._add_kept(self._shares[-1].stop)
        if not self._ordered and not self._shares[groups.rank]:
            for flat in self._flats[0]:
                flat.zero_()
        self._overlap.finish()
        if groups.size > 1:
            for index in range(self._sent, len(self.buckets)):
                self._reduce_bucket(index)
        reduce_sparse(groups.control, self.sparse, self._shares[-1].stop)

    def _reduce_bucket(self, index: int) -> None:
        if self._ordered:
            self._tree(self._groups, self._shares, [flats[index] for flats in self._flats])
        else:
            self._groups.data.allreduce(self._flats[0][index])

    def totals(self) -> list[tuple[torch.Tensor, bool]]:
        """The reduced gradient in chunks, each with whether it counts in this worker's norm."""
        flats = zip(self._flats[0], self.buckets, strict=True)
        dense = [(flat, bucket.counted) for flat, bucket in flats]
        counted = self._mesh.owns(set())
        return dense + [(each.total[1], counted) for each in self.sparse if each.total]

    def attach(self, used: int) -> None:
        """Hand the totals to the parameters. One that no micro-batch used keeps `grad = None`."""
        for slot, gradient in self._final.items():
            if used & slot.bit:
                slot.parameter.grad = gradient.to(slot.parameter.dtype)
        for each in self.sparse:
            each.parameter.grad = each.gradient()

    def discard(self) -> bool:
        """After a failure, once the group is closed. True if this worker's sums are intact."""
        self._overlap.discard()
        simple = self._ordered and self._mesh.size == 1 and not (self.sparse or self.arrived_twice)
        if simple and not self._tree.has_written:
            return True
        self.wipe()
        return False

    def wipe(self) -> None:
        """The next step overwrites the gradients, but garbage between them would enter the norm."""
        for flat in chain(*self._flats):
            flat.zero_()

    def close(self) -> None:
        self._overlap.close()
        for hook in self._hooks:
            hook.remove()
