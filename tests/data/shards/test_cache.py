"""The cache and the indexes that a node's processes share, and those in the store."""

import multiprocessing
import os
import random
import signal
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.data.shards import Shards, cache, indexing, mapped, records
from elastic.data.shards.locks import turn
from elastic.rundir.storage import Folder
from tests.data.shards.samples import disk_bytes, ids, read_epoch, settle, wait_for, write

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """`calls(name)`: how often each file was indexed, or each block fetched, in any process."""

    def spy(name, original):
        def logged(source, second, *others):
            with open(tmp_path / name, "a") as log:
                log.write(f"{source.file.name} {second}\n")
            return original(source, second, *others)

        (tmp_path / name).touch()
        monkeypatch.setattr(records, name, logged)

    for name in ("build_index", "write_block"):
        spy(name, getattr(records, name))
    return lambda name: Counter((tmp_path / name).read_text().splitlines())


def in_forks(count, work):
    """What `work(number)` returns in each."""
    results = FORK.Queue()
    forks = [FORK.Process(target=lambda n=n: results.put((n, work(n)))) for n in range(count)]
    for fork in forks:
        fork.start()
    returned = dict(results.get(timeout=60) for _ in forks)
    for fork in forks:
        fork.join()
    return [returned[number] for number in range(count)]


def test_a_nodes_processes_fetch_each_block_once_within_the_limit(folder, new_node, calls, host):
    node = new_node()
    shards = Shards(write(folder, "jsonl", [800] * 4, width=2050), cache_gb=0.0007)
    order = shards.permutation(0, 48)
    step = FORK.Barrier(3)

    def work(number):
        disk = []

        def after_step():
            disk.append(disk_bytes(node))
            step.wait(60)

        return read_epoch(shards, order, 48, 0, number, 3, after_step), max(disk)

    seen, disk = zip(*in_forks(3, work), strict=True)
    assert sorted(number for part in seen for number in part) == list(range(3200))
    assert 500_000 < max(disk) <= 700_000
    fetched = calls("write_block")
    assert len(fetched) == 200
    assert fetched.total() <= 200 + 2 * 4, "but for the next epoch's first windows"


def test_prefetching_reaches_the_next_window_and_the_next_epoch(folder, calls):
    shards = Shards(write(folder, "jsonl.gz", [10] * 12), lanes=2, window=2)
    order = shards.permutation(0, 2)

    def files(epoch, steps):
        return {order.indices(epoch, range(2 * s, 2 * s + 1))[0] // 10 for s in steps}

    def fetched():
        settle()
        return {int(line.split(".jsonl")[0][-3:]) for line in calls("write_block")}

    order.prefetch(0, range(118, 119))
    assert fetched() == (last := files(0, range(40, 60)) | files(1, range(20)))
    order.prefetch(0, range(20, 21))
    assert fetched() == last | files(0, range(40))


def test_a_cache_for_one_block_serves_an_idle_process_and_a_busy_one(folder):
    shards = Shards(write(folder, "jsonl.gz", [10] * 3), cache_gb=5e-6)
    assert ids(shards, [0]) == [0]
    assert in_forks(1, lambda _: ids(shards, [10, 20, 1])) == [[10, 20, 1]]


def test_a_wait_for_room_ends_with_its_cause(folder, monkeypatch):
    monkeypatch.setattr(cache, "ROOM_TIMEOUT_S", 0.05)
    shards = Shards(write(folder, "jsonl.gz", [10] * 2), cache_gb=5e-6)
    held = shards._files.blocks()._open(0)
    with pytest.raises(DataError, match=r"waited 0.05 s for 4,096 bytes.*Raise cache_gb"):
        shards[10]
    assert held(3)["id"] == 3


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.parametrize("during", ["build_index", "write_block"])
def test_a_process_that_dies_or_stops_holds_up_nobody(folder, new_node, monkeypatch, fate, during):
    node = new_node()
    shards = Shards(write(folder, "jsonl", [10]), cache_gb=5e-6 if fate == signal.SIGKILL else 1)
    if fate == signal.SIGSTOP:
        monkeypatch.setattr(cache, "TAKE_OVER_S", 0.05)
        monkeypatch.setattr(indexing, "ABANDONED_S", 0.05)

    def work():
        setattr(records, during, lambda *_: signal.raise_signal(fate))
        shards[0]

    (victim := FORK.Process(target=work)).start()
    try:
        os.waitid(os.P_PID, victim.pid, os.WEXITED | os.WSTOPPED | os.WNOWAIT)
        assert list(node.rglob("*.lock"))
        assert ids(shards) == list(range(10))
        assert fate == signal.SIGSTOP or not list(node.rglob("*.draft"))
    finally:
        victim.kill()
        victim.join()


def test_a_fork_does_not_keep_its_parents_lock(tmp_path):
    path = str(tmp_path / "lock")

    def open_files(_):
        return [os.path.realpath(f"/proc/self/fd/{n}") for n in os.listdir("/proc/self/fd")]

    with turn(path):
        assert path in open_files(0) and path not in in_forks(1, open_files)[0]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data.replace(b"7", b"8")])
def test_damaged_blocks_and_indexes_are_made_again(folder, tmp_path, new_node, host, damage):
    node = new_node()
    host.index_store = Folder.at(tmp_path / "store")
    rows = list(Shards(write(folder, "jsonl", [77, 7])))
    stored = {path: path.read_bytes() for path in (tmp_path / "store").iterdir()}
    mapped.readers.clear()
    for path in [*stored, *filter(os.path.isfile, node.rglob("*"))]:
        path.write_bytes(damage(path.read_bytes()))
    assert list(Shards(folder)) == rows
    assert {path: path.read_bytes() for path in stored} == stored


def test_blocks_of_data_that_is_no_longer_read_are_removed(folder, new_node):
    node = new_node()
    write(folder, "jsonl", [1, 1, 1])
    Shards(folder / "000.jsonl")[0]
    (old,) = node.glob("blocks/*")
    os.utime(old / "used", (1, 1))
    Shards(folder / "001.jsonl")[0]
    Shards(folder / "002.jsonl")[0]
    assert not list(old.iterdir()) and len(list(node.glob("blocks/*/0"))) == 2


def test_blocks_that_are_read_but_not_fetched_stay(folder, new_node):
    node = new_node()
    write(folder, "jsonl", [1, 1])
    Shards(folder / "000.jsonl")[0]
    (old,) = node.glob("blocks/*")
    os.utime(old / "used", (1, 1))
    mapped.readers.clear()
    Shards(folder / "000.jsonl")[0]
    mapped.readers.clear()
    Shards(folder / "001.jsonl")[0]
    assert (old / "0").exists()


def test_a_small_cache_does_not_evict_a_large_ones_blocks(folder, calls):
    training = Shards(write(folder, "jsonl.gz", [1] * 6))[1:]
    ids(training)
    ids(Shards(folder, cache_gb=5e-6)[:1])
    ids(training)
    assert calls("write_block").total() == 6


def test_a_block_that_stays_mapped_is_waited_for_once(folder, monkeypatch):
    monkeypatch.setattr(mapped, "HOLD_S", 0.005)
    shards = Shards(write(folder, "jsonl.gz", [1] * 8), cache_gb=1.3e-5)
    held = shards._files.blocks()._open(0)
    ids(shards, range(1, 4))
    monkeypatch.setattr(mapped, "keep", lambda *_: None)  # its timer would outlast the test
    monkeypatch.setattr(mapped, "HOLD_S", 60)
    monkeypatch.setattr(cache, "ROOM_TIMEOUT_S", 1)
    assert ids(shards, range(4, 8)) == [4, 5, 6, 7] and held(0)["id"] == 0


def test_rows_in_random_order_are_warned_of_once(folder, host, warnings):
    shards = Shards(write(folder, "jsonl.gz", [10] * 12), cache_gb=2e-5, lanes=1, window=1)
    order = shards.permutation(0, 10)
    for epoch in range(5):
        read_epoch(shards, order, 10, epoch)
    settle()
    in_file_order = Shards(folder, cache_gb=2e-5)
    for _ in range(5):
        ids(in_file_order)
    assert not warnings
    ids(shards, random.Random(0).sample(range(120), 120))
    assert ["again and again" in each and "Subset" in each for each in warnings] == [True]


def test_blocks_that_are_larger_than_their_footers_say_are_warned_of(folder, host, warnings):
    table = pa.table({"id": range(160), "chat": [["p" * 2000]] * 160})
    for number in range(8):
        pq.write_table(table[20 * number : 20 * number + 20], folder / f"{number}.parquet")
    shards = Shards(folder, cache_gb=1e-4)
    read_epoch(shards, shards.permutation(0, 80), 80)
    assert ["repeated strings" in each for each in warnings] == [True]


def test_a_cache_that_cannot_be_written_is_named(folder, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(write(folder, "jsonl", [1]) / "000.jsonl"))
    with pytest.raises(DataError, match=r"Cannot use the cache .* Set ELASTIC_CACHE_DIR"):
        len(Shards(folder))


def test_workers_of_one_node_index_each_file_once(folder, calls):
    write(folder, "tar", [20] * 12)
    assert in_forks(3, lambda _: len(Shards(folder))) == [240] * 3
    assert list(calls("build_index").values()) == [1] * 12


def test_a_node_leaves_claimed_files_to_the_node_that_reads_them(
    folder, tmp_path, new_node, calls, host, monkeypatch
):
    write(folder, "jsonl", [5] * 10)
    host.index_store = Folder.at(tmp_path / "store")
    may_read = FORK.Event()

    def slow_node():
        build = records.build_index
        records.build_index = lambda *arguments: may_read.wait(60) and build(*arguments)
        len(Shards(folder))

    (other := FORK.Process(target=slow_node)).start()
    wait_for(lambda: len(list(tmp_path.glob("store/*.claim"))) == 4)
    new_node()
    host.tick = lambda: len(calls("build_index")) == 6 and may_read.set()
    assert len(Shards(folder)) == 50
    other.join()
    new_node()
    assert len(Shards(folder)) == 50
    assert list(calls("build_index").values()) == [1] * 10
    assert not list(tmp_path.glob("store/*.claim"))


def test_the_claim_of_a_dead_node_lapses(folder, tmp_path, new_node, host, monkeypatch):
    monkeypatch.setattr(indexing, "ABANDONED_S", 0.05)
    host.index_store = Folder.at(tmp_path / "store")
    len(Shards(write(folder, "jsonl", [5])))
    for path in list((tmp_path / "store").iterdir()):
        path.rename(f"{path}.claim")
    new_node()
    ticks = []
    host.tick = lambda: ticks.append(threading.current_thread())
    assert len(Shards(folder)) == 5
    assert len(ticks) > 1 and set(ticks) == {threading.current_thread()}


def test_a_store_that_cannot_be_written_is_a_warning(folder, host, warnings):
    host.index_store = Folder.at(write(folder, "jsonl", [5, 5]) / "000.jsonl" / "store")
    assert len(Shards(folder)) == 10
    assert ["cannot keep its index" in each for each in warnings] == [True]


def test_an_index_is_built_beforehand_where_workers_look(folder, tmp_path, new_node, calls, host):
    Shards(write(folder, "tar", [5, 5])).build_index(tmp_path / "runs")
    new_node()
    host.index_store = Folder.at(tmp_path / "runs" / ".shard-indexes")
    assert len(Shards(folder)) == 10 and calls("build_index").total() == 2
    with pytest.raises(DataError, match="cannot keep its index"):
        Shards(folder).build_index(folder / "000.tar")
