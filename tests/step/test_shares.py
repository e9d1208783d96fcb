"""Cutting the tree into shares, what they cost in traffic, and the load balance."""

import itertools
import random

import pytest

from elastic.step.load_balance import LoadBalancer
from elastic.step.reduce.routes import hops
from elastic.step.reduce.shares import balanced_counts, cut_tree
from elastic.step.reduce.tree import joined

LENGTH = 1 << 22


def sent(shares, nodes, counts=lambda rank, peer: True):
    """Gradients that all workers send in a step, by the real routes."""
    elements = 0
    for rank, round_ in itertools.product(range(len(nodes)), shares.rounds):
        for hop in hops(rank, nodes, round_, shares.leaves, LENGTH):
            links = [link for link in hop.to_owners for _ in link.subtrees]
            links += hop.from_holders if round_ is shares.rounds[-1] else ()
            elements += sum(
                k.stop - k.start for k in links if k.peer != rank and counts(rank, k.peer)
            )
    return elements / LENGTH


@pytest.mark.parametrize("workers", range(2, 17))
def test_64_micro_batches_cost_little_more_than_a_ring(workers):
    shares = cut_tree(64, (1.0,) * workers)
    limit = 1.0 if workers.bit_count() == 1 else 1.35 if workers == 7 else 2.0
    for nodes in (("a",) * workers, tuple(map(str, range(workers)))):
        assert 1 <= sent(shares, nodes) / (2 * (workers - 1)) <= limit
    assert max(map(len, shares)) == -(-64 // workers)


def test_small_subtrees_go_out_before_the_last_round():
    rounds = cut_tree(64, (1.0,) * 7).rounds
    sizes = [[stop - start for start, stop in each.subtrees.values()] for each in rounds]
    assert sizes == [[2] * 4, [8] * 3, [8] * 4]


def test_a_nodes_subtrees_are_merged_before_they_cross_the_network():
    nodes = ("a",) * 8 + ("b",) * 8
    assert sent(cut_tree(16, (1.0,) * 16), nodes, lambda a, b: nodes[a] != nodes[b]) == 2


def test_any_cut_covers_the_tree_and_ends_as_early_as_can_be():
    draw = random.Random(0)
    for _ in range(1000):
        workers, leaves = draw.randint(1, 12), draw.randint(1, 70)
        costs = tuple(draw.choice([1.0, 1.0, 0.1, 1.07, 3.0, 40.0]) for _ in range(workers))
        shares = cut_tree(leaves, costs)
        assert sorted(leaf for share in shares for leaf in share) == list(range(leaves))
        subtrees = [subtree for share in shares for subtree in share.subtrees]
        assert joined(subtrees, leaves) == ((0, leaves),)
        assert sum(map(bool, shares)) == min(workers, leaves)
        if leaves >= workers:
            best = max(n * c for n, c in zip(balanced_counts(leaves, costs), costs, strict=True))
            assert max(len(s) * c for s, c in zip(shares, costs, strict=True)) <= best + 1e-9
        for rank, share in enumerate(shares):
            in_rounds = [each.subtrees[rank] for each in shares.rounds if rank in each.subtrees]
            assert tuple(in_rounds) == share.subtrees


def test_survivors_go_on_with_their_sums_and_split_the_dead_workers_leaves():
    kept = tuple(((start, start + 4), (start + 4, start + 5)) for start in range(8, 64, 8))
    shares = cut_tree(64, (1.0,) * 8, frozenset({7}), (*kept, ()))
    assert [share.subtrees[0] for share in shares.by_rank[:7]] == [
        (start, start + 8) for start in range(8, 64, 8)
    ]
    assert sorted(map(len, shares)) == [0, 8, 8, 8, 10, 10, 10, 10]


def test_the_balance_follows_a_lasting_difference_and_not_noise():
    balancer, rng = LoadBalancer(2), random.Random(0)
    assert not any(
        balancer.observe(16, [rng.uniform(0.8, 1.2), rng.choice([1, 1, 1, 3])]) for _ in range(200)
    )
    assert any(balancer.observe(16, [0.8, 2.4]) for _ in range(6))
    assert list(map(len, balancer.shares(16))) == [12, 4]


def test_a_first_estimate_that_is_a_leaf_off_is_refined():
    balancer = LoadBalancer(2)
    for costs, counts in (((0.015, 0.033), [11, 5]), ((0.0125, 0.0325), [12, 4])):
        for _ in range(6):
            now = balancer.usual_counts(16)
            balancer.observe(16, [n * cost for n, cost in zip(now, costs, strict=True)])
        assert balancer.usual_counts(16) == counts
