"""Which replica computes which leaves. That cannot change the result, so a slow one gets fewer."""

import heapq
from collections import deque
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import accumulate
from statistics import median

_WINDOW = 6
"""New shares must have paid in each of this many steps, so that noise moves no work."""
_WORTH_S = 0.002
_WORTH_SHARE = 0.1
"""New shares must save this much of a step, and this share of it."""


@lru_cache(maxsize=64)
def balanced_shares(leaves: int, costs: tuple[float, ...]) -> tuple[range, ...]:
    """Adjacent ranges of leaves, sized so that the last replica finishes earliest.

    `costs` are each replica's seconds for a leaf. Each gets one leaf before any gets two,
    which keeps its speed measured.
    """
    counts = [int(rank < leaves) for rank in range(len(costs))]
    finishes = [(2 * cost, rank) for rank, cost in enumerate(costs)]
    heapq.heapify(finishes)
    for _ in range(leaves - sum(counts)):
        finish, rank = finishes[0]
        counts[rank] += 1
        heapq.heapreplace(finishes, (finish + costs[rank], rank))
    return tuple(range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True))


class LoadBalancer:
    """Every member has one, fed the same timings from the vote, so all choose the same shares."""

    def __init__(self, replicas: int) -> None:
        self._costs = (1.0,) * replicas
        self._timings: deque[Sequence[float]] = deque(maxlen=_WINDOW)
        self._idle: Collection[int] = ()

    def sit_out(self, ranks: Collection[int]) -> None:
        """Give these replicas nothing, until the next `observe`."""
        self._idle = ranks

    def shares(self, leaves: int) -> tuple[range, ...]:
        costs = tuple(cost for rank, cost in enumerate(self._costs) if rank not in self._idle)
        shares = list(balanced_shares(leaves, costs))
        for rank in sorted(self._idle):
            start = shares[rank - 1].stop if rank else 0
            shares.insert(rank, range(start, start))
        return tuple(shares)

    def observe(self, leaves: int, seconds: Sequence[float]) -> bool:
        """Take each replica's compute time in a step. True if the shares change."""
        idle, self._idle = self._idle, ()
        if idle or not 1 < len(seconds) < leaves:
            return False
        current = self.shares(leaves)
        self._timings.append([s / len(share) for s, share in zip(seconds, current, strict=True)])
        if len(self._timings) < _WINDOW:
            return False
        costs = tuple(median(column) for column in zip(*self._timings, strict=True))
        proposed = balanced_shares(leaves, costs)
        if not all(_pays(current, proposed, timing) for timing in self._timings):
            return False
        self._costs = costs
        self._timings.clear()
        return True


def _pays(current: Sequence[range], proposed: Sequence[range], costs: Sequence[float]) -> bool:
    now, then = (
        max(len(share) * cost for share, cost in zip(shares, costs, strict=True))
        for shares in (current, proposed)
    )
    return now - then >= max(_WORTH_S, _WORTH_SHARE * now)
