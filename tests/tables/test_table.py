import multiprocessing
import os
import pickle
import shutil
import signal
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.data import read_table
from elastic.tables import cache as caching
from elastic.tables import csv_rows
from elastic.tables.fingerprint import Fingerprint

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_rows, "_CHUNK_BYTES", 1000)
    (tmp_path / "a.csv").write_text("n,word\n" + "".join(f"{n},w{n}\n" for n in range(100)))
    return tmp_path / "a.csv"


def exit_codes(*targets):
    processes = [FORK.Process(target=target, daemon=True) for target in targets]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_rows_come_by_any_indices(path):
    table = read_table(path)
    assert len(list(table.batches())) > 5
    indices = [99, 0, np.int64(42), 42, -1]
    assert [row["n"] for row in table.__getitems__(indices)] == [99, 0, 42, 42, 99]
    assert (len(table), table[7], table.__getitems__([])) == (100, {"n": 7, "word": "w7"}, [])
    with pytest.raises(IndexError):
        table[100]


def test_a_table_survives_fork_and_pickle_without_its_cache(path, cache):
    table = read_table(path)
    shutil.rmtree(cache)
    assert exit_codes(lambda: os._exit(table[42]["n"])) == [42]
    assert pickle.loads(pickle.dumps(table))[42] == table[42]


def test_a_changed_file_is_read_anew_and_the_old_table_stays_whole(path, cache):
    old, before = read_table(path), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        path.write_text(path.read_text().replace("w", "v").replace("vord", "word"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    new = read_table(path)
    assert (old[99]["word"], new[99]["word"]) == ("w99", "v99")
    assert old.elastic_fingerprint != new.elastic_fingerprint
    assert len(list(cache.glob("*/*/rows.arrow"))) == 1


def test_of_several_processes_one_fills_an_entry(tmp_path):
    start = FORK.Barrier(4)

    def fill(folder, scratch):
        (tmp_path / str(os.getpid())).touch()
        Path(folder, "done").touch()

    def use():
        start.wait(60)
        with caching.entry("slot", 1, fill) as folder:
            assert os.listdir(folder) == ["done"]

    assert exit_codes(use, use, use, use) == [0, 0, 0, 0]
    assert len(os.listdir(tmp_path)) == 1


def test_a_killed_conversion_blocks_nobody_and_is_not_used():
    def die(folder, scratch):
        Path(folder, "half").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    assert exit_codes(lambda: caching.entry("slot", 1, die).__enter__()) == [-signal.SIGKILL]
    with caching.entry("slot", 1, lambda folder, _: Path(folder, "whole").touch()) as folder:
        assert os.listdir(folder) == ["whole"]


def test_a_frozen_conversion_is_not_waited_for(monkeypatch):
    monkeypatch.setattr(caching, "STALL_TIMEOUT_S", 0.1)
    with caching.entry("slot", 1, lambda *_: None), pytest.raises(DataError, match="nothing for"):
        caching.entry("slot", 1, lambda *_: None).__enter__()


def test_entries_unused_for_a_month_are_removed(path, cache):
    read_table(path)
    (old,) = cache.iterdir()
    read_table(path, ["n"])
    os.utime(old, (0, 0))
    read_table(path, ["word"])
    assert not old.exists()
    assert len(list(cache.iterdir())) == 2


def test_a_cache_that_cannot_be_written_names_the_setting(path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(path))
    with pytest.raises(DataError, match="Set ELASTIC_CACHE_DIR"):
        read_table(path)


def test_the_fingerprint_follows_order_and_not_batches(tmp_path):
    rows = [
        {"n": n, "s": "x" * n, "b": n > 2, "l": [0.5] * n or None, "d": {"k": n % 2 or None}}
        for n in range(6)
    ]

    def fingerprint(rows, size):
        result = Fingerprint()
        for batch in pa.Table.from_pylist(rows).to_batches(size):
            result.add(batch)
        return result.text()

    assert fingerprint(rows, 1) == fingerprint(rows, 4) == fingerprint(rows, 6)
    for name in rows[0]:
        swapped = [row | {name: other[name]} for row, other in zip(rows, rows[::-1], strict=True)]
        assert fingerprint(swapped, 6) != fingerprint(rows, 6)
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert list(read_table(tmp_path / "a.parquet")) == rows
