"""Summing one bucket over the replicas."""

import torch

from elastic.comm.generation import GenerationGroups
from elastic.step.reduce.routes import Hop, hops
from elastic.step.reduce.tree import Subtree, push


class TreeReduction:
    """An allreduce that adds along the fixed tree. Its receive buffers serve all buckets."""

    def __init__(self) -> None:
        self.has_written = False
        """Whether the caller's sums have been changed since the caller last reset this flag."""
        self._scratch: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def __call__(
        self, groups: GenerationGroups, shares: tuple[range, ...], sums: list[torch.Tensor]
    ) -> None:
        """`sums[i]` is the bucket of this worker's i-th subtree. `sums[0]` gets the total."""
        total = sums[0]
        route = hops(groups.rank, groups.nodes, shares, len(total))
        for number, hop in enumerate(route):
            sums = self._to_owners(groups, number, hop, sums, total, shares[-1].stop)
        if route and sums:
            owned = total[route[-1].owned.start : route[-1].owned.stop]
            if sums[0].data_ptr() != owned.data_ptr():
                owned.copy_(sums[0])
        for hop in reversed(route):
            groups.data.exchange(
                [
                    (k.peer, total[k.start : k.stop])
                    for k in hop.from_holders
                    if k.peer != groups.rank
                ],
                [(k.peer, total[k.start : k.stop]) for k in hop.to_owners if k.peer != groups.rank],
            )

    def _to_owners(
        self,
        groups: GenerationGroups,
        number: int,
        hop: Hop,
        sums: list[torch.Tensor],
        like: torch.Tensor,
        leaves: int,
    ) -> list[torch.Tensor]:
        """`sums` span the elements held. Returns the joined subtrees of the elements owned."""
        held = hop.held.start
        owned = hop.owned.start
        sends = [
            (link.peer, sums[index][link.start - held : link.stop - held])
            for link in hop.to_owners
            if link.peer != groups.rank
            for index in range(len(link.subtrees))
        ]
        count = len({subtree for link in hop.from_holders for subtree in link.subtrees})
        spare = iter(self._spare(number, count, len(hop.owned), like))
        parts: dict[Subtree, torch.Tensor] = {}
        in_place = set()
        receives = []
        for link in hop.from_holders:
            for index, subtree in enumerate(link.subtrees):
                if link.peer == groups.rank:
                    own = sums[index][link.start - held : link.stop - held]
                    if len(own) == len(hop.owned):
                        parts[subtree] = own
                        in_place.add(subtree)
                        continue
                if subtree not in parts:
                    parts[subtree] = next(spare)
                target = parts[subtree][link.start - owned : link.stop - owned]
                if link.peer == groups.rank:
                    target.copy_(own)
                else:
                    receives.append((link.peer, target))
        groups.data.exchange(sends, receives)
        self.has_written = True
        return _join(parts, in_place, leaves)

    def _spare(self, hop: int, count: int, length: int, like: torch.Tensor) -> torch.Tensor:
        scratch = self._scratch.get((hop, like.dtype))
        if scratch is None or len(scratch) < count * length:
            scratch = self._scratch[hop, like.dtype] = like.new_empty(count * length)
        return scratch[: count * length].view(count, length)


def _join(parts: dict[Subtree, torch.Tensor], own: set[Subtree], leaves: int) -> list[torch.Tensor]:
    """Join pairs, into this worker's first buffer where it can: that saves a last copy."""
    subtrees: list[Subtree] = []
    stack: list[tuple[torch.Tensor, bool]] = []
    for subtree in sorted(parts):
        right = parts[subtree]
        right_own = subtree in own
        for _ in range(push(subtrees, subtree, leaves)):
            left, left_own = stack.pop()
            right = right.add_(left) if right_own and not left_own else left.add_(right)
            right_own |= left_own
        stack.append((right, right_own))
    return [tensor for tensor, _ in stack]
