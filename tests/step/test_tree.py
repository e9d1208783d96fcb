"""The tree, the routes and the load balance, at sizes that processes would not allow."""

import random
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch

from elastic.step.load_balance import LoadBalancer, balanced_shares
from elastic.step.reduce.routes import hops
from elastic.step.reduce.tree import subtrees
from elastic.step.reduce.tree_reduction import TreeReduction


def tree_sum(leaves):
    if len(leaves) == 1:
        return leaves[0].clone()
    half = 1 << (len(leaves) - 1).bit_length() - 1
    return tree_sum(leaves[:half]) + tree_sum(leaves[half:])


@pytest.mark.parametrize("seed", range(40))
def test_any_shares_on_any_nodes_give_the_bits_of_the_one_tree(seed):
    rng = random.Random(seed)
    size, count, length = rng.randint(2, 9), rng.randint(1, 21), 256 * rng.choice([1, 40, 333])
    nodes = tuple(sorted(rng.choice("abc") for _ in range(size)))
    shares = balanced_shares(count, tuple(rng.choice([1.0, 1.0, 3.0]) for _ in range(size)))
    leaves = list(torch.randn(count, length, generator=torch.Generator().manual_seed(seed)))
    wires = {(a, b): SimpleQueue() for a in range(size) for b in range(size)}

    def work(rank):
        def exchange(sends, receives):
            for peer, tensor in sends:
                wires[rank, peer].put(tensor.clone())
            for peer, tensor in receives:
                message = wires[peer, rank].get(timeout=30)
                assert message.shape == tensor.shape
                tensor.copy_(message)

        groups = SimpleNamespace(rank=rank, nodes=nodes, data=SimpleNamespace(exchange=exchange))
        sums = [tree_sum(leaves[a:b]) for a, b in subtrees(shares[rank], count)]
        sums += [torch.full((length,), torch.nan)]
        TreeReduction()(groups, shares, sums)
        return sums[0]

    with ThreadPoolExecutor(size) as threads:
        assert all(torch.equal(total, tree_sum(leaves)) for total in threads.map(work, range(size)))


def test_a_nodes_subtrees_are_merged_before_they_cross_the_network():
    nodes, length = ("a",) * 8 + ("b",) * 8, 1 << 20
    crossing = sum(
        (link.stop - link.start) * len(link.subtrees)
        for rank in range(8)
        for stage in hops(rank, nodes, balanced_shares(16, (1.0,) * 16), length)
        for link in stage.to_owners
        if nodes[link.peer] == "b"
    )
    assert crossing == length // 2


def test_a_share_is_few_subtrees():
    assert subtrees(range(0, 11), 11) == ((0, 11),)
    assert subtrees(range(3, 9), 11) == ((3, 4), (4, 8), (8, 9))
    assert subtrees(range(8, 11), 11) == ((8, 11),)


def test_the_balance_follows_a_lasting_difference_and_not_noise():
    balancer, rng = LoadBalancer(2), random.Random(0)
    assert not any(
        balancer.observe(16, [rng.uniform(0.8, 1.2), rng.choice([1, 1, 1, 3])]) for _ in range(200)
    )
    assert any(balancer.observe(16, [0.8, 2.4]) for _ in range(6))
    assert balancer.shares(16) == (range(12), range(12, 16))
