"""Which sibling keeps a worker's copy in memory."""

import itertools
from collections import Counter

import pytest

from elastic.worker.memory_copies import keepers


@pytest.mark.parametrize("size", range(2, 7))
def test_a_copy_is_on_another_node_if_there_is_one_and_the_load_is_even(size):
    for nodes in itertools.product("abc", repeat=size):
        chosen = keepers(nodes)
        assert all(keeper != position for position, keeper in enumerate(chosen))
        crowd = max(Counter(nodes).values())
        if crowd < size:
            assert all(nodes[keeper] != node for node, keeper in zip(nodes, chosen, strict=True))
        fewest = -(-crowd // (size - crowd)) if crowd < size else 1
        assert max(Counter(chosen).values()) == fewest
