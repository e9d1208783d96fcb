"""The order of samples, which decides users' bits."""

import random
from collections import Counter

import numpy as np
import pytest

from elastic import DataError
from elastic.data.shards import Shards
from elastic.data.shards.layout import Layout
from elastic.data.shards.order import BlockOrder
from tests.data.shards.samples import ids, write


def order_of(counts, lanes, window, batch, seed=0):
    return BlockOrder(None, 0, np.cumsum([0, *counts]), Layout(lanes, window, True), seed, batch)


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    """3,200 rows in 200 blocks."""
    return write(tmp_path_factory.mktemp("blocks"), "jsonl", [320] * 10, width=2050)


def test_the_order_is_pinned(blocks):
    order = Shards(blocks).permutation(7, 12)
    assert order.description == "200 blocks with lanes=8 and window=8"
    assert order.indices(0, range(6)) == [2716, 249, 2459, 2061, 623, 2844]
    assert order.indices(3, range(3194, 3200)) == [2787, 1250, 926, 1371, 188, 311]
    large = order_of([10**6] * 10**4, 16, 4, 1024, seed=7)
    assert large.indices(1, range(9 * 10**9, 9 * 10**9 + 3)) == [9879205047, 9879508461, 8777739468]


@pytest.mark.parametrize(("kind", "count"), [("parquet", 5), ("tar", 19), ("jsonl.gz", 1)])
def test_where_blocks_are_cut_is_pinned(folder, kind, count):
    shards = Shards(write(folder, kind, [300], width=500, group=30))
    assert shards.permutation(0, 8).description == f"{count} blocks with lanes=1 and window=64"


def test_each_epoch_is_a_permutation_however_it_is_asked_for():
    draw = random.Random(0)
    for case in range(30):
        counts = [draw.choice([1, 2, 7, 40]) for _ in range(draw.randint(1, 30))]
        counts += [9000] * (case == 0) * 3
        batch = draw.randint(1, 40)
        shape = (counts, draw.randint(1, min(batch, 16)), draw.randint(1, 5), batch)
        size = sum(counts)
        whole = order_of(*shape).indices(2, range(size))
        assert sorted(whole) == list(range(size))
        order = order_of(*shape)
        for _ in range(5):
            order.indices(draw.randrange(4), range(1))
            start, stop = sorted(draw.choices(range(size + 1), k=2))
            assert order.indices(2, range(start, stop)) == whole[start:stop]


def test_a_slice_is_permuted_within_itself(blocks):
    part = Shards(blocks)[1001:1100]
    shuffled = ids(part, part.permutation(0, 8).indices(0, range(99)))
    assert shuffled != sorted(shuffled) == list(range(1001, 1100))
    assert part.permutation(None, 8).indices(1, range(5, 9)) == [5, 6, 7, 8]


def test_small_data_that_is_sorted_by_class_is_shuffled_as_a_whole(folder):
    order = Shards(write(folder, "jsonl.gz", [200] * 10)).permutation(0, 100)
    for at in range(0, 2000, 100):
        classes = Counter(index // 200 for index in order.indices(0, range(at, at + 100)))
        assert len(classes) == 10 and max(classes.values()) < 25


def test_lanes_need_the_block_between_them_at_the_same_time():
    order = order_of([50] * 41, lanes=4, window=2, batch=4)
    steps = {}
    for position, index in enumerate(order.indices(0, range(2050))):
        steps.setdefault(index // 50, []).append(position // 4)
    assert max(max(each) - min(each) for each in steps.values()) <= 100


def test_only_a_cache_that_is_too_small_changes_the_order(blocks, host, warnings):
    def described(cache_gb, **layout):
        return Shards(blocks, cache_gb=cache_gb, **layout).permutation(0, 32).description

    assert described(0.006) == described(20) and not warnings
    assert described(0.001) == "200 blocks with lanes=8 and window=1"
    assert "cache_gb=0.001 has room for 8" in warnings.pop()
    assert described(20, lanes=8, window=1) == described(0.001)
    assert described(0.001, lanes=2, window=10) == "200 blocks with lanes=2 and window=10"
    assert "no room to fetch blocks ahead" in warnings.pop()
    with pytest.raises(DataError, match="keep 40 blocks open, which do not fit"):
        described(0.001, lanes=4, window=10)
    with pytest.raises(DataError, match=r"A block of .*\.jsonl takes .* cache_gb is 1e-05"):
        len(Shards(blocks, cache_gb=1e-5))


@pytest.mark.parametrize(("batch", "layout"), [(1, "1 and window=64"), (6, "6 and window=10")])
def test_a_batch_with_fewer_slots_than_lanes_keeps_the_blocks_open(blocks, batch, layout):
    assert Shards(blocks, lanes=16, window=4).permutation(0, batch).description.endswith(layout)
