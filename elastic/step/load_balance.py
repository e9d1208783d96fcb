"""Which replica computes which leaves. That cannot change the result, so a slow one gets fewer."""

from collections import deque
from collections.abc import Collection, Sequence
from itertools import accumulate
from statistics import median

from elastic.step.reduce.shares import Kept, Shares, balanced_counts, cut_tree

_WINDOW = 6
"""New shares must have paid in each of this many steps, so that noise moves no work."""
_WORTH_S = 0.002
_WORTH_SHARE = 0.1
"""New shares must save this much of a step, and this share of it."""
_WORTH_REFINING = 0.03
"""Enough of a step once speeds are known to differ: the first estimate may be a leaf off."""


def balanced_shares(leaves: int, costs: Sequence[float]) -> tuple[range, ...]:
    """Adjacent ranges of leaves, for work that is not summed along the tree."""
    counts = balanced_counts(leaves, costs)
    return tuple(range(end - n, end) for n, end in zip(counts, accumulate(counts), strict=True))


class LoadBalancer:
    """Every member has one, fed the same timings from the vote, so all choose the same shares."""

    def __init__(self, replicas: int) -> None:
        self._costs = (1.0,) * replicas
        self._timings: deque[Sequence[float]] = deque(maxlen=_WINDOW)
        self._idle: frozenset[int] = frozenset()
        self._kept: Kept = ()

    def sit_out(self, ranks: Collection[int]) -> None:
        """Give these replicas nothing, until the next `observe`."""
        self._idle = frozenset(ranks)

    def build_on(self, kept: Kept) -> None:
        """Leave each replica the sums that it has `kept`, until the next `observe`."""
        self._kept = kept if any(kept) else ()

    def shares(self, leaves: int) -> Shares:
        return cut_tree(leaves, self._costs, self._idle, self._kept)

    def usual_counts(self, leaves: int) -> list[int]:
        """How many leaves each replica has in a step that none sits out or builds on."""
        return [len(share) for share in cut_tree(leaves, self._costs)]

    def observe(self, leaves: int, seconds: Sequence[float]) -> bool:
        """Take each replica's compute time in a step. True if the shares change."""
        was_special = self._idle or self._kept
        self._idle = frozenset()
        self._kept = ()
        if was_special or not 1 < len(seconds) < leaves:
            return False
        current = self.usual_counts(leaves)
        self._timings.append([s / count for s, count in zip(seconds, current, strict=True)])
        if len(self._timings) < _WINDOW:
            return False
        costs = tuple(median(column) for column in zip(*self._timings, strict=True))
        proposed = balanced_counts(leaves, costs)
        worth = _WORTH_SHARE if len(set(self._costs)) == 1 else _WORTH_REFINING
        if not all(_pays(current, proposed, timing, worth) for timing in self._timings):
            return False
        self._costs = costs
        self._timings.clear()
        return True


def _pays(
    current: Sequence[int], proposed: Sequence[int], costs: Sequence[float], worth: float
) -> bool:
    now, then = (
        max(count * cost for count, cost in zip(counts, costs, strict=True))
        for counts in (current, proposed)
    )
    return now - then >= max(_WORTH_S, worth * now)
