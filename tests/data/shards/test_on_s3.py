"""Shards on an object store: what is fetched, and what is waited out."""

import pytest

from elastic import DataError
from elastic.data.shards import Shards
from elastic.rundir.storage import Folder
from tests.data.shards.samples import content, disk_bytes, files, ids, read_epoch, settle
from tests.support.s3 import SECRET, Trouble, s3_bucket


@pytest.fixture(scope="module")
def server():
    with s3_bucket(trouble := Trouble()) as uri:
        yield uri, trouble


@pytest.fixture
def trouble(server):
    yield server[1]
    server[1].calm()


@pytest.fixture
def upload(server, request):
    """`upload(files)` gives their folder's URI, and their size."""
    uri, trouble = server
    name = "".join(filter(str.isalnum, request.node.name))

    def upload(contents):
        contents = dict(contents)
        for file, data in contents.items():
            (Folder.at(trouble.direct) / name).write(file, data)
        trouble.reset_counts()
        return uri.replace("?", f"/{name}?"), sum(map(len, contents.values()))

    return upload


def sent(trouble, kind):
    settle()
    total = sum(size for (_, key), size in trouble.sent.items() if key.endswith(kind))
    trouble.reset_counts()
    return total


@pytest.mark.parametrize(
    "kind", ["jsonl", *(pytest.param(each, marks=pytest.mark.slow) for each in ["parquet", "tar"])]
)
def test_four_nodes_fetch_little_more_than_the_data(upload, trouble, new_node, host, kind):
    uri, size = upload(files(kind, [49] * 8, width=8400, group=4))
    host.index_store = Folder.at(trouble.direct) / "indexes"
    len(Shards(uri))
    assert sent(trouble, kind) <= (0.05 * size if kind == "parquet" else size)
    seen = []
    disk = []
    for node in range(4):
        cache = new_node()
        shards = Shards(uri, cache_gb=size / 8e9)
        order = shards.permutation(0, 16)
        seen += read_epoch(
            shards, order, 16, 0, node, 4, lambda cache=cache: disk.append(disk_bytes(cache))
        )
    assert sorted(seen) == list(range(392))
    assert 0.9 * size < sent(trouble, kind) < 1.25 * size
    assert size / 10 < max(disk) <= size / 8


def test_a_joiner_fetches_only_its_blocks(upload, trouble, new_node, host):
    uri, size = upload(files("tar", [60] * 3, width=12_000))
    host.index_store = Folder.at(trouble.direct) / "indexes"
    len(Shards(uri))
    node = new_node()
    trouble.reset_counts()
    shards = Shards(uri.replace("?", "/{000..002}.tar?"))
    order = shards.permutation(0, 64)
    assert sent(trouble, "tar") == 0
    assert ids(shards, wanted := order.indices(5, range(128, 129))) == wanted
    assert 0 < sent(trouble, "tar") < size / 50
    for path in node.rglob("*"):
        assert SECRET not in str(path) and (
            path.is_dir() or SECRET.encode() not in path.read_bytes()
        )
    assert SECRET not in repr(shards)


def test_only_the_wanted_columns_are_fetched(upload, trouble):
    uri, size = upload(files("parquet", [100], width=10_000, group=25))
    assert ids(Shards(uri, ["id"])) == list(range(100))
    assert sent(trouble, "parquet") < size / 100


@pytest.mark.parametrize("kind", ["jsonl.zst", pytest.param("parquet", marks=pytest.mark.slow)])
def test_passing_errors_are_waited_out(upload, trouble, kind):
    uri, _ = upload(files(kind, [20, 20]))
    faults = []

    def rule(request):
        if request.method == "GET" and request.key.endswith(kind) and faults:
            return faults.pop()

    trouble.rule = rule
    shards = Shards(uri)
    for use, expected in [(len, 40), (ids, list(range(40)))]:
        faults += ["drop_in_response", "throttle", "error", "drop_before", "throttle"]
        assert use(shards) == expected and not faults


def test_a_refusal_names_the_file_and_no_credentials(upload, trouble):
    uri, _ = upload(files("jsonl", [5]))
    order = (shards := Shards(uri)).permutation(0, 1)
    trouble.rule = lambda request: "deny"
    order.prefetch(0, range(1))
    with pytest.raises(DataError, match=r"Cannot read s3://bucket/runs/\w+/000.jsonl") as reading:
        shards[0]
    with pytest.raises(DataError, match="Cannot open s3://bucket/runs") as opening:
        len(Shards(uri))
    assert SECRET not in f"{reading.value} {opening.value}"
    trouble.calm()
    assert ids(shards, [4]) == [4]


def test_an_index_that_has_proved_wrong_is_built_again(upload, trouble, host, monkeypatch):
    for module in ("files", "source"):  # as for two writes within a second
        monkeypatch.setattr(f"elastic.data.shards.{module}.change_time", lambda *_: 0)
    host.index_store = Folder.at(trouble.direct) / "indexes"
    uri, _ = upload({"a.jsonl": content("jsonl", [1])})
    len(Shards(uri))
    upload({"a.jsonl": content("jsonl", [2])})
    with pytest.raises(DataError, match=r"a\.jsonl has changed"):
        Shards(uri)[0]
    assert ids(Shards(uri)) == [2]
