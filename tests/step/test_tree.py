"""The real accumulator and reducer, on threads: at sizes that processes would not allow."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue
from types import SimpleNamespace

import pytest
import torch

from elastic.comm.group import Group, GroupBroken
from elastic.step.reduce import buckets, buffer_pool
from elastic.step.reduce.accumulator import GradientAccumulator
from elastic.step.reduce.reducer import GradientReducer
from elastic.step.reduce.shares import Share, cut_tree

MESH = SimpleNamespace(size=1, device=torch.device("cpu"), owns=lambda dims: True)
LENGTHS = (7, 9000, 300, 20000, 33)


@pytest.fixture(params=["cpu", "as on a gpu"], autouse=True)
def offloads(request, monkeypatch):
    monkeypatch.setitem(buckets.BUCKET_BYTES, "cpu", 30_000)
    monkeypatch.setitem(buckets.BUCKET_BYTES, "cuda", 30_000)
    monkeypatch.setattr(buffer_pool, "is_accelerator", lambda device: request.param != "cpu")
    return request.param != "cpu"


def tree_sum(leaves):
    if len(leaves) == 1:
        return leaves[0]
    half = 1 << (len(leaves) - 1).bit_length() - 1
    return tree_sum(leaves[:half]) + tree_sum(leaves[half:])


def bits(tensor):
    return tensor.view(torch.int32)


class Leaves:
    """Each leaf's gradients and weight. Some parameters are unused, and some weights are 0."""

    def __init__(self, count, draw):
        generator = torch.Generator().manual_seed(count)
        self.powers = [draw.choice([1.0, 4.0, 4.0, 0.0]) for _ in range(count)]
        self.as_tensor = [draw.random() < 0.5 for _ in range(count)]
        self.gradients = [
            {
                index: torch.randn(length, generator=generator) / bool(power)
                for index, length in enumerate(LENGTHS)
                if draw.random() < 0.9 or not index
            }
            for power in self.powers
        ]

    def total(self, index):
        nothing = torch.full((LENGTHS[index],), -0.0)
        pairs = zip(self.gradients, self.powers, strict=True)
        return tree_sum([g[index] * p if p and index in g else nothing for g, p in pairs])


class Wired(Group):
    """A group of threads. After `lasts` exchanges it breaks for all, and leaves garbage."""

    def __init__(self, rank, size, wires, broken, lasts):
        super().__init__(rank, size)
        self.wires, self.broken, self.lasts = wires, broken, lasts
        self.exchanges = self.sent = 0
        self.depth = 1 + size % 2

    def start(self, sends, receives):
        self.exchanges += 1
        if self.exchanges == self.lasts:
            self.abort()
        for peer, tensor in sends:
            self.sent += len(tensor)
            self.wires[self.rank, peer].put(tensor.clone())
        return lambda: self.receive(receives)

    def receive(self, receives):
        for peer, tensor in receives:
            message = None if self.broken.is_set() else self.wires[peer, self.rank].get(timeout=30)
            if message is None or self.broken.is_set():
                tensor.fill_(7.0)
                raise GroupBroken("aborted")
            assert message.shape == tensor.shape
            tensor.copy_(message)

    def abort(self):
        self.broken.set()
        for wire in self.wires.values():
            wire.put(None)

    connect = exchange = allreduce = None


class Worker:
    def __init__(self):
        self.parameters = [torch.zeros(length, requires_grad=True) for length in LENGTHS]
        self.gradients = GradientAccumulator(self.parameters, set(), MESH, ordered=True)
        self.reducer = GradientReducer(self.gradients, MESH)
        self.computed = []

    def attempt(self, group, nodes, shares, leaves, again, stop_after):
        groups = SimpleNamespace(
            rank=group.rank, size=group.size, nodes=nodes, data=group, control=group
        )
        share = shares[group.rank]
        kept = self.gradients.begin(share, shares.leaves, again)
        self.reducer.begin(groups, shares)
        self.computed = []
        with contextlib.suppress(GroupBroken):
            for leaf in (leaf for leaf in share if leaf not in kept):
                self.add(leaves, leaf, self.reducer.send_early if leaf == [*share][-1] else None)
                self.reducer.after_leaves(len(self.computed))
                if len(self.computed) == stop_after:
                    group.abort()
                if group.broken.is_set():
                    return
            self.reducer.finish(groups, shares)

    def add(self, leaves, leaf, on_full):
        given = leaves.gradients[leaf]
        loss = sum((self.parameters[index] * each).sum() for index, each in given.items())
        power = leaves.powers[leaf]
        self.gradients.begin_leaf(
            leaf, torch.tensor(power) if leaves.as_tensor[leaf] else power, on_full
        )
        self.gradients.add(-1, loss.backward, lambda parameter: parameter.grad)
        self.gradients.tree.add_kept()
        self.computed.append(leaf)

    def assert_total(self, leaves):
        views = self.gradients.total.views
        for slot, view in views.items():
            assert torch.equal(bits(view), bits(leaves.total(slot.bit.bit_length() - 1)))
        in_buckets = sum(chunk.count_nonzero() for chunk, _ in self.gradients.totals())
        assert in_buckets == sum(view.count_nonzero() for view in views.values())

    def buffers_on_device(self):
        return sum(not buffer.is_offloaded for buffer in self.gradients.pool.all)


def attempt(workers, nodes, shares, leaves, again=False, lasts=None, stop_after=None):
    """Returns the workers' groups."""
    size = len(workers)
    wires = {(a, b): SimpleQueue() for a in range(size) for b in range(size)}
    broken = threading.Event()
    groups = [Wired(rank, size, wires, broken, lasts) for rank in range(size)]
    with ThreadPoolExecutor(size) as threads:
        arguments = (nodes, shares, leaves, again, stop_after)
        list(threads.map(lambda w, group: w.attempt(group, *arguments), workers, groups))
    return groups


@pytest.mark.parametrize("seed", range(25))
def test_any_shares_on_any_nodes_give_the_bits_of_the_one_tree_across_deaths(seed, offloads):
    draw = random.Random(seed)
    workers = [Worker() for _ in range(draw.randint(2, 8))]
    leaves = Leaves(count := draw.randint(1, 40), draw)
    for deaths_left in reversed(range(draw.randint(1, min(3, len(workers))))):
        nodes = tuple(sorted(draw.choice("abc") for _ in workers))
        costs = tuple(draw.choice([1.0, 1.0, 3.0]) for _ in workers)
        kept = tuple(worker.gradients.kept() for worker in workers)
        shares = cut_tree(count, costs, kept=kept)
        cut = draw.choice([{"lasts": draw.randint(1, 12)}, {"stop_after": draw.randint(1, 6)}])
        attempt(workers, nodes, shares, leaves, again=True, **(cut if deaths_left else {}))
        if deaths_left:
            assert all(worker.reducer.abandon() for worker in workers)
            workers.pop(draw.randrange(len(workers))).reducer.close()
    computed = [leaf for worker in workers for leaf in worker.computed]
    reused = [leaf for own in kept for subtree in own for leaf in range(*subtree)]
    assert sorted(computed + reused) == list(range(count))
    for _ in range(2):  # the next step finds the buffers as this one has left them
        for worker in workers:
            worker.assert_total(leaves)
            assert not offloads or worker.buffers_on_device() <= 2
        attempt(workers, nodes, cut_tree(count, costs), leaves)
    for worker in workers:
        worker.reducer.close()


@pytest.mark.parametrize("count", [1, 3, 4, 21, 64])
def test_a_gpu_has_two_buffers_for_any_number_of_micro_batches(count, offloads):
    worker, leaves = Worker(), Leaves(count, random.Random(0))
    worker.gradients.reserve(count)
    worker.gradients.begin(Share(((0, count),)), count, again=False)
    for leaf in range(count):
        worker.add(leaves, leaf, None)
    worker.gradients.finish()
    worker.assert_total(leaves)
    levels = max(1, count.bit_length() - 1)
    assert len(worker.gradients.pool.all) == levels
    assert worker.buffers_on_device() == (min(2, levels) if offloads else levels)


@pytest.mark.parametrize(("nodes", "stages"), [("aaaa", 2), ("aabb", 4)])
def test_a_step_is_one_exchange_for_each_bucket_and_a_few_to_finish(nodes, stages):
    workers, leaves = [Worker() for _ in nodes], Leaves(8, random.Random(0))
    groups = attempt(workers, tuple(nodes), cut_tree(8, (1.0,) * 4), leaves)
    assert {group.exchanges for group in groups} == {len(workers[0].gradients.buckets) + stages - 1}


def test_a_lone_member_sends_a_joiner_its_sum_and_gets_nothing_back():
    workers, leaves = [Worker(), Worker()], Leaves(5, random.Random(0))
    groups = attempt(workers, ("a", "b"), cut_tree(5, (1.0, 1.0), frozenset({0})), leaves)
    for worker in workers:
        worker.assert_total(leaves)
    whole = sum(bucket.length for bucket in workers[0].gradients.buckets)
    assert [group.sent for group in groups] == [0, whole]


def test_own_sums_outlast_a_reduction_that_breaks_half_way():
    workers, leaves = [Worker(), Worker()], Leaves(8, random.Random(0))
    attempt(workers, ("a", "a"), cut_tree(8, (1.0, 1.0)), leaves, lasts=3)
    assert all(worker.reducer.abandon() for worker in workers)
    assert [worker.gradients.kept() for worker in workers] == [((0, 4),), ((4, 8),)]
