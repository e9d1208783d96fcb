import tracemalloc
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch

from elastic.data.batches import to_device
from elastic.data.sampler import Sampler, permute


@pytest.mark.parametrize("size", [1, 2, 17, 8192, 8193, 70_001])
def test_a_permutation_has_each_index_once(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key=5)), np.arange(size))


def test_it_mixes():
    shuffled = permute(np.arange(100_000), 100_000, key=1).astype(float)
    assert abs(np.corrcoef(shuffled, np.arange(100_000))[0, 1]) < 0.02
    assert abs(np.corrcoef(shuffled[1:], shuffled[:-1])[0, 1]) < 0.02


def test_the_order_is_part_of_the_format():
    """A resumed run must see the order that it began with."""
    assert Sampler(10, 10, 10, shuffle_seed=0).samples(1, 0) == [4, 7, 2, 3, 6, 0, 5, 9, 8, 1]
    assert Sampler(10**6, 4, 4, shuffle_seed=7).samples(300_000, 0) == [
        683897,
        109884,
        104684,
        347859,
    ]


def test_each_epoch_is_another_order_of_all_samples():
    sampler = Sampler(20_000, 3000, 700, shuffle_seed=0)
    epochs = [
        [
            i
            for step in steps
            for m in range(sampler.micro_batches(step))
            for i in sampler.samples(step, m)
        ]
        for steps in (range(1, 8), range(8, 15))
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(20_000))
    assert epochs[0] != epochs[1]


def test_shuffling_a_billion_indices_takes_no_memory_to_speak_of():
    tracemalloc.start()
    samples = Sampler(10**9, 1024, 32, shuffle_seed=0).samples(900_000, 7)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(set(samples)) == 32
    assert peak < 2 << 20


def test_batches_move_through_mappings_sequences_dataclasses_and_to():
    @dataclass(frozen=True)
    class Pair:
        x: torch.Tensor
        name: str

    class Graph:
        def to(self, device):
            return device

    one, meta = torch.ones(1), torch.device("meta")
    named = namedtuple("Named", "a b")
    batch = {
        "list": [one, (one,)],
        "pair": Pair(one, "p"),
        "named": named(one, 3),
        "graph": Graph(),
    }
    moved = to_device(batch, meta)
    tensors = (moved["list"][0], moved["list"][1][0], moved["pair"].x, moved["named"].a)
    assert all(tensor.is_meta for tensor in tensors)
    assert (moved["pair"].name, moved["named"].b, moved["graph"]) == ("p", 3, meta)
    assert batch["pair"].x.is_cpu
