"""One worker's sums along the tree: which buffer each leaf goes to, and what it is joined with."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from elastic.step.reduce.buckets import Bucket
from elastic.step.reduce.buffer_pool import BufferPool, GradientBuffer
from elastic.step.reduce.shares import Share
from elastic.step.reduce.tree import Subtree, contains, push, size

_STAYS_ON_A_GPU = 2
"""The most leaves in a sum that is not offloaded."""


@dataclass(frozen=True)
class Addition:
    """How one leaf enters the sums. Addition commutes, so the sum grows in one buffer."""

    target: GradientBuffer
    """The buffer on the device that gets the leaf's gradients."""
    overwrites: bool
    """Whether they replace its values, rather than add to them."""
    joins: tuple[GradientBuffer, ...] = ()
    """The sums that are then added to it, in order."""
    offload_to: GradientBuffer | None = None

    def complete(
        self, pool: BufferPool, bucket: Bucket, then: Callable[[Bucket], None] | None = None
    ) -> None:
        """Once the target has all the leaf's gradients in `bucket`: join, offload, call `then`."""
        flat = self.target.flats[bucket]
        joins = deque(self.joins)
        while joins and not joins[0].is_offloaded:
            flat.add_(joins.popleft().flats[bucket])
        if not (joins or self.offload_to):
            if then:
                then(bucket)
            return
        with pool.copying(self.target, *joins):
            for other in joins:
                flat.add_(pool.on_device(other.flats[bucket]))
            if self.offload_to:
                self.offload_to.flats[bucket].copy_(flat, non_blocking=True)
            if then:
                then(bucket)


class TreeSum:
    """The sums of one attempt at a step: a stack for the subtree under way, and the finished ones.

    `kept` are sums from an earlier attempt. Each lies within one of the share's subtrees.
    """

    def __init__(
        self, pool: BufferPool, share: Share, leaves: int, kept: dict[Subtree, GradientBuffer]
    ) -> None:
        self.finished: dict[Subtree, GradientBuffer] = {}
        self._pool = pool
        self._leaves = leaves
        self._goals = deque(share.subtrees)
        self._subtrees: list[Subtree] = []
        self._stack: list[GradientBuffer] = []
        self._kept = {subtree: self._out_of_the_way(buffer) for subtree, buffer in kept.items()}
        self.add_kept()

    @property
    def is_done(self) -> bool:
        return not self._goals

    def sums(self) -> dict[Subtree, GradientBuffer]:
        """All that it holds, between two leaves."""
        return self.finished | self._kept | dict(zip(self._subtrees, self._stack, strict=True))

    def _out_of_the_way(self, buffer: GradientBuffer) -> GradientBuffer:
        if not self._pool.offloads or buffer.is_offloaded:
            return buffer
        offloaded = self._pool.take(offloaded=True)
        self._run(Addition(buffer, overwrites=False, offload_to=offloaded))
        self._pool.release(buffer)
        return offloaded

    def add_leaf(self, leaf: int) -> Addition:
        """Plan the share's next leaf. Until the plan is carried out, the sums are not whole."""
        operands = self._pop_pairs((leaf, leaf + 1))
        if operands and not operands[0].is_offloaded:
            return self._plan(operands[0].ready(), False, operands[1:])
        return self._plan(self._pool.take(), True, operands)

    def add_kept(self) -> None:
        """Add the kept sums whose turn it is. Call it after each leaf."""
        while self._goals and self._kept:
            at = self._subtrees[-1][1] if self._subtrees else self._goals[0][0]
            subtree = next((each for each in self._kept if each[0] == at), None)
            if subtree is None:
                return
            first = self._kept.pop(subtree)
            operands = self._pop_pairs(subtree)
            if not operands:
                self._keep(first)
                continue
            if first.is_offloaded and not operands[0].is_offloaded:
                first, operands[0] = operands[0], first
            if first.is_offloaded:
                first = self._fetched(first)
            self._run(self._plan(first.ready(), False, operands))

    def _fetched(self, offloaded: GradientBuffer) -> GradientBuffer:
        buffer = self._pool.take()
        with self._pool.copying(buffer):
            for bucket, flat in buffer.flats.items():
                flat.copy_(offloaded.flats[bucket], non_blocking=True)
        self._pool.release(offloaded)
        return buffer

    def on_device(self, subtree: Subtree) -> GradientBuffer:
        """A finished sum, which is brought back if it was offloaded."""
        if self.finished[subtree].is_offloaded:
            self.finished[subtree] = self._fetched(self.finished[subtree])
        return self.finished[subtree].ready()

    def _pop_pairs(self, subtree: Subtree) -> list[GradientBuffer]:
        assert contains(self._goals[0], subtree)
        return [self._stack.pop() for _ in range(push(self._subtrees, subtree, self._leaves))]

    def _plan(
        self, target: GradientBuffer, overwrites: bool, joins: list[GradientBuffer]
    ) -> Addition:
        for other in joins:
            self._pool.release(other if other.is_offloaded else other.ready())
        top = self._subtrees[-1]
        # A finished subtree makes room for the next one, and the last one is about to be sent.
        waits = len(self._goals) > 1 if top == self._goals[0] else size(top) > _STAYS_ON_A_GPU
        offload_to = None
        if waits and self._pool.offloads:
            offload_to = self._pool.take(offloaded=True)
            self._pool.release(target)
        self._keep(offload_to or target)
        return Addition(target, overwrites, tuple(joins), offload_to)

    def _keep(self, buffer: GradientBuffer) -> None:
        if self._subtrees[-1] == self._goals[0]:
            self.finished[self._subtrees.pop()] = buffer
            self._goals.popleft()
        else:
            self._stack.append(buffer)

    def _run(self, addition: Addition) -> None:
        for bucket in addition.target.flats:
            addition.complete(self._pool, bucket)
