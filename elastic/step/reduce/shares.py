"""Cutting a step's tree into the replicas' shares. Pure arithmetic, the same on every worker.

Each subtree of a share costs one gradient's traffic. So shares are made of few, large subtrees,
which need not be adjacent: 64 leaves on 7 replicas are seven subtrees of 8 and four of 2. The
subtrees go out in *rounds*, as they are finished. A replica computes its small ones first, so
that they travel while it computes the large one.
"""

import heapq
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from elastic.step.reduce.tree import Subtree, contains, halves, size

Kept = tuple[tuple[Subtree, ...], ...]
"""By rank, the subtrees that a replica has summed in an interrupted attempt at the step."""

_ROUND_SPAN = 1 / 8
"""Subtrees that end within this fraction of a step's compute go out together."""


@dataclass(frozen=True)
class Share:
    """One replica's leaves, in the order in which it computes them."""

    subtrees: tuple[Subtree, ...]

    def __iter__(self) -> Iterator[int]:
        return chain.from_iterable(range(*subtree) for subtree in self.subtrees)

    def __len__(self) -> int:
        return sum(map(size, self.subtrees))


@dataclass(frozen=True, eq=False)
class Round:
    """Subtrees that go out together, at most one from each replica."""

    subtrees: dict[int, Subtree]
    """By rank."""
    due: float
    """When the last of them should be finished, in the unit of the costs."""


@dataclass(frozen=True, eq=False)
class Shares:
    """Every replica's share of a step, by rank."""

    leaves: int
    costs: tuple[float, ...]
    by_rank: tuple[Share, ...]
    rounds: tuple[Round, ...]

    def __getitem__(self, rank: int) -> Share:
        return self.by_rank[rank]

    def __iter__(self) -> Iterator[Share]:
        return iter(self.by_rank)


def balanced_counts(leaves: int, costs: Sequence[float]) -> list[int]:
    """How many leaves each replica takes, so that the last one finishes earliest.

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
    return counts


@lru_cache(maxsize=64)
def cut_tree(
    leaves: int, costs: tuple[float, ...], idle: frozenset[int] = frozenset(), kept: Kept = ()
) -> Shares:
    """Shares of few subtrees, which end as early as any shares could. The `idle` ranks get none."""
    ranks = [rank for rank in range(len(costs)) if rank not in idle]
    held = [(each, rank) for rank in ranks for each in (kept[rank] if kept else ())]
    done = {leaf for subtree, _ in held for leaf in range(*subtree)}
    counts = balanced_counts(leaves - len(done), [costs[rank] for rank in ranks])
    end = max(count * costs[rank] for count, rank in zip(counts, ranks, strict=True))
    room = {r: max(n, int(end / costs[r])) for n, r in zip(counts, ranks, strict=True)}
    work: dict[int, list[tuple[Subtree, int]]] = {rank: [] for rank in ranks}
    loose = _continue_kept((0, leaves), held, room, work)
    _pack(loose, room, work)
    for own in work.values():
        own.sort(key=lambda each: (each[1] == size(each[0]), each[1]))  # kept ones, then by size
    by_rank = (Share(tuple(each for each, _ in work.get(rank, ()))) for rank in range(len(costs)))
    return Shares(leaves, costs, tuple(by_rank), _rounds(work, costs, end))


def _continue_kept(
    subtree: Subtree,
    held: list[tuple[Subtree, int]],
    room: dict[int, int],
    work: dict[int, list[tuple[Subtree, int]]],
) -> list[Subtree]:
    """Give each replica the largest subtrees around its kept sums. Returns the other subtrees.

    `work` gets each subtree with the number of its leaves that are still to be computed.
    """
    held = [(each, rank) for each, rank in held if contains(subtree, each)]
    if not held:
        return [subtree]
    held = [(each, rank) for each, rank in held if each == subtree][:1] or held
    rank, *others = {rank for _, rank in held}
    missing = size(subtree) - sum(size(each) for each, _ in held)
    if others or missing > room[rank]:
        return [each for half in halves(subtree) for each in _continue_kept(half, held, room, work)]
    room[rank] -= missing
    work[rank].append((subtree, missing))
    return []


def _pack(
    subtrees: list[Subtree], room: dict[int, int], work: dict[int, list[tuple[Subtree, int]]]
) -> None:
    """Place the largest subtree first, and halve one that fits nowhere.

    Equal subtrees go to the ranks in order, so that a node's workers get those that join.
    """
    pending = sorted((-size(each), each) for each in subtrees)
    remaining = sum(map(size, subtrees))
    roomiest = sorted((-free, rank) for rank, free in room.items())
    empty = deque(each for each in roomiest if not work[each[1]])
    busy = [each for each in roomiest if work[each[1]]]
    while pending:
        _, subtree = heapq.heappop(pending)
        count = size(subtree)
        spare = remaining - count - len(empty)  # every empty rank is owed a leaf
        if empty and count <= -empty[0][0] and (spare >= -1 or count == 1):
            lack, rank = empty.popleft()
        elif busy and count <= -busy[0][0] and (spare >= 0 or count == 1):
            lack, rank = heapq.heappop(busy)
        else:
            for half in halves(subtree):
                heapq.heappush(pending, (-size(half), half))
            continue
        work[rank].append((subtree, count))
        remaining -= count
        heapq.heappush(busy, (lack + count, rank))


def _rounds(
    work: dict[int, list[tuple[Subtree, int]]], costs: Sequence[float], end: float
) -> tuple[Round, ...]:
    finishes = []
    for rank, own in work.items():
        time = 0.0
        for place, (subtree, count) in enumerate(own):
            time += count * costs[rank]
            finishes.append((time, place, rank, subtree))
    rounds: list[Round] = []
    for time, _, rank, subtree in sorted(finishes, reverse=True):
        if not rounds or rank in rounds[-1].subtrees or rounds[-1].due - time > _ROUND_SPAN * end:
            rounds.append(Round({}, time))
        rounds[-1].subtrees[rank] = subtree
    return tuple(reversed(rounds))
