from collections import Counter

import pytest

from elastic.ray_backend.placement import choose_nodes


@pytest.mark.parametrize(
    ("count", "size", "present", "room", "expected"),
    [
        pytest.param(4, 2, "", {"a": 3, "b": 3}, "aabb", id="whole replicas"),
        pytest.param(4, 2, "", {"a": 2, "b": 4}, "bbbb", id="few nodes"),
        pytest.param(1, 2, "aab", {"a": 5, "b": 1, "c": 8}, "b", id="beside its sibling"),
        pytest.param(4, 4, "a", {"a": 1, "b": 4}, "bbbb", id="not where it cannot be whole"),
        pytest.param(4, 4, "", {"a": 1, "b": 2, "c": 2}, "bbcc", id="too big for a node"),
        pytest.param(4, 2, "", {"a": 2, "b": 0}, "aa", id="the rest wait for any node"),
    ],
)
def test_where_new_workers_go(count, size, present, room, expected):
    assert "".join(choose_nodes(count, size, Counter(present), room)) == expected
