"""Summing one bucket over the replicas: an allreduce that adds along the fixed tree."""

from collections.abc import Generator

import torch

from elastic.comm.generation import GenerationGroups
from elastic.comm.group import Messages
from elastic.step.reduce.buckets import Bucket
from elastic.step.reduce.buffer_pool import BufferPool
from elastic.step.reduce.pipeline import Pipeline, Stages
from elastic.step.reduce.routes import Hop, Link, hops
from elastic.step.reduce.shares import Round
from elastic.step.reduce.tree import Subtree, push

Parts = dict[Subtree, tuple[torch.Tensor, bool]]
"""One slice of the sums of these subtrees, each with whether it may be overwritten."""


class TreeReduction:
    """One attempt's reduction. All members call `collect` for the same rounds and buckets.

    A worker's own sums are only read, unless the caller gives one of them as the `total`.
    """

    def __init__(self, groups: GenerationGroups, pool: BufferPool, leaves: int) -> None:
        self.has_written = False
        """Whether any `total` has been changed."""
        self._groups = groups
        self._pool = pool
        self._leaves = leaves
        self._pipeline = Pipeline(groups.data)
        self._collected: dict[Bucket, Parts] = {}
        """This worker's slice of the earlier rounds' subtrees."""

    def collect(
        self, bucket: Bucket, round_: Round, own: torch.Tensor | None, total: torch.Tensor | None
    ) -> None:
        """Send `own`, the bucket of this worker's subtree in the round, to the slices' owners.

        The last round has a `total`, which gets the sum of all rounds by the next `drain`.
        """
        is_whole = (0, self._leaves) in round_.subtrees.values()
        if is_whole and self._groups.size == 2 and total is not None:
            self._pipeline.add(self._hand_on(total, has_it=own is not None))
        else:
            self._pipeline.add(self._stages(bucket, round_, own, total))

    def drain(self) -> None:
        self._pipeline.drain()

    def _hand_on(self, total: torch.Tensor, has_it: bool) -> Stages:
        """One of two replicas has the whole sum in its total, as when the other has just joined."""
        message = [(1 - self._groups.rank, total)]
        self.has_written = not has_it
        yield (message, []) if has_it else ([], message)

    def _stages(
        self, bucket: Bucket, round_: Round, own: torch.Tensor | None, total: torch.Tensor | None
    ) -> Stages:
        groups = self._groups
        route = hops(groups.rank, groups.nodes, round_, self._leaves, bucket.length)
        parts: Parts = {}
        if own is not None:
            parts[round_.subtrees[groups.rank]] = (self._pool.on_device(own), False)
        for hop in route[:-1]:
            parts = self._join((yield from self._to_owners(bucket, hop, parts)))
        parts = yield from self._to_owners(bucket, route[-1], parts)
        for subtree, (part, is_scratch) in self._collected.pop(bucket, {}).items():
            parts[subtree] = (self._pool.on_device(part), is_scratch)
        if total is None:
            self._collected[bucket] = {
                subtree: (self._pool.set_aside(part), is_scratch)
                for subtree, (part, is_scratch) in self._join(parts).items()
            }
            return
        self.has_written = True
        owned = route[-1].owned
        self._join(parts, total[owned.start : owned.stop])
        for hop in reversed(route):
            yield self._of_peers(hop.from_holders, total), self._of_peers(hop.to_owners, total)

    def _of_peers(self, links: tuple[Link, ...], flat: torch.Tensor) -> Messages:
        return [(k.peer, flat[k.start : k.stop]) for k in links if k.peer != self._groups.rank]

    def _to_owners(
        self, bucket: Bucket, hop: Hop, parts: Parts
    ) -> Generator[tuple[Messages, Messages], None, Parts]:
        """`parts` span the elements held. Returns every holder's subtrees of the elements owned."""
        rank = self._groups.rank
        held = hop.held.start
        owned = hop.owned.start
        sends = [
            (link.peer, parts[subtree][0][link.start - held : link.stop - held])
            for link in hop.to_owners
            if link.peer != rank
            for subtree in link.subtrees
        ]
        found: Parts = {}
        receives = []
        for link in hop.from_holders:
            for subtree in link.subtrees:
                if link.peer == rank:
                    whole, is_scratch = parts[subtree]
                    own = whole[link.start - held : link.stop - held]
                    if len(own) == len(hop.owned):
                        found[subtree] = (own, is_scratch)
                        continue
                if subtree not in found:
                    scratch = torch.empty(
                        len(hop.owned), dtype=bucket.dtype, device=self._pool.device
                    )
                    found[subtree] = (scratch, True)
                target = found[subtree][0][link.start - owned : link.stop - owned]
                if link.peer == rank:
                    target.copy_(own)
                else:
                    receives.append((link.peer, target))
        yield sends, receives
        return found

    def _join(self, parts: Parts, total: torch.Tensor | None = None) -> Parts:
        """Join the pairs among `parts`. The sum of the whole tree goes to `total`."""
        subtrees: list[Subtree] = []
        stack: list[tuple[torch.Tensor, bool]] = []
        for subtree in sorted(parts):
            right, is_scratch = parts[subtree]
            for remaining in reversed(range(push(subtrees, subtree, self._leaves))):
                left, left_is_scratch = stack.pop()
                out = right if is_scratch else left if left_is_scratch else None
                if total is not None and not remaining and subtrees[-1] == (0, self._leaves):
                    out = total
                right, is_scratch = torch.add(left, right, out=out), True
            stack.append((right, is_scratch))
        if total is not None and stack and stack[0][0].data_ptr() != total.data_ptr():
            total.copy_(stack[0][0])  # one replica has computed the whole tree
        return dict(zip(subtrees, stack, strict=True))
