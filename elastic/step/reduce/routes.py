"""Who sends which slice of a bucket to whom. Pure arithmetic, the same on every worker.

A reduction has two hops. In each, holders send slices of their subtrees to owners, who join
them along the tree; the result goes back the same way. The first hop stays within a node, so
that a node's subtrees are merged before they cross the network.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

from elastic.step.reduce.shares import Round
from elastic.step.reduce.tree import Subtree, joined

_GRAIN = 4096
"""Slices are multiples of this many elements, so a small bucket has few owners."""


@dataclass(frozen=True)
class Link:
    """Elements of a bucket that pass between this worker and a peer, once for each subtree."""

    peer: int
    start: int
    stop: int
    subtrees: tuple[Subtree, ...]


@dataclass(frozen=True)
class Hop:
    """One worker's part in one hop of a bucket's reduction."""

    held: range
    """The elements that this worker brings."""
    owned: range
    """The elements that this worker sums."""
    to_owners: tuple[Link, ...]
    from_holders: tuple[Link, ...]
    """Both lists may name the worker itself."""


@lru_cache(maxsize=1024)
def hops(
    rank: int, nodes: tuple[str, ...], round_: Round, leaves: int, elements: int
) -> tuple[Hop, ...]:
    """The route of a bucket of so many `elements`. Its owners are the same in every round."""
    whole = range(elements)
    given = round_.subtrees
    trees: list[tuple[Subtree, ...]] = [
        (given[peer],) if peer in given else () for peer in range(len(nodes))
    ]
    hosts = [list(ranks) for _, ranks in groupby(range(len(nodes)), nodes.__getitem__)]
    home = next(host for host in hosts if rank in host)
    result = []
    if len(home) > 1:
        holders = {peer: (whole, trees[peer]) for peer in home}
        result.append(_hop(rank, holders, _slices(home, elements)))
    if len(hosts) > 1:
        holders = {}
        for host in hosts:
            merged = joined((tree for peer in host for tree in trees[peer]), leaves)
            holders |= {peer: (part, merged) for peer, part in _slices(host, elements).items()}
        # In this order, what a worker owns lies within what it holds, if the nodes are alike.
        places = sorted((i / len(host), peer) for host in hosts for i, peer in enumerate(host))
        result.append(_hop(rank, holders, _slices([peer for _, peer in places], elements)))
    return tuple(result)


def peers(rank: int, nodes: tuple[str, ...], lengths: Iterable[int]) -> set[int]:
    """With whom this worker exchanges buckets of these lengths, whatever the shares."""
    empty = Round({}, 0.0)
    route = (hop for length in lengths for hop in hops(rank, nodes, empty, 0, length))
    return {link.peer for hop in route for link in hop.to_owners + hop.from_holders} - {rank}


def _slices(ranks: list[int], elements: int) -> dict[int, range]:
    grains = -(-elements // _GRAIN)
    edges = [min(elements, grains * i // len(ranks) * _GRAIN) for i in range(len(ranks) + 1)]
    return {rank: range(edges[i], edges[i + 1]) for i, rank in enumerate(ranks)}


def _hop(
    rank: int, holders: dict[int, tuple[range, tuple[Subtree, ...]]], owners: dict[int, range]
) -> Hop:
    (held, trees) = holders[rank]
    owned = owners[rank]
    to_owners = [_link(peer, held, part, trees) for peer, part in owners.items()]
    from_holders = [_link(peer, owned, *holding) for peer, holding in holders.items()]
    return Hop(
        held,
        owned,
        tuple(link for link in to_owners if link.start < link.stop),
        tuple(link for link in from_holders if link.start < link.stop),
    )


def _link(peer: int, one: range, other: range, trees: tuple[Subtree, ...]) -> Link:
    return Link(peer, max(one.start, other.start), min(one.stop, other.stop), trees)
