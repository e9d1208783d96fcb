import itertools

import pytest

from elastic.data.host import Host, current_host
from tests.data.shards.samples import settle


@pytest.fixture(autouse=True)
def new_node(tmp_path, monkeypatch):
    """`new_node()` gives Shards that are opened later an empty cache, and returns its folder."""
    numbers = itertools.count()

    def new_node():
        settle()
        cache = tmp_path / f"node-{next(numbers)}"
        monkeypatch.setenv("ELASTIC_CACHE_DIR", str(cache))
        return cache / "shards"

    new_node()
    yield new_node
    settle()


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def host(warnings):
    token = current_host.set(host := Host(warn=warnings.append))
    yield host
    current_host.reset(token)
