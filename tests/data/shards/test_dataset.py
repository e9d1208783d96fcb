"""The arguments of Shards, its slices, and what makes it the same data."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.data.shards import Shards
from tests.data.shards.samples import content, ids, write


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"paths": []}, "paths is empty"),
        ({"paths": None}, "a path is None"),
        ({"paths": {"a", "b"}}, "paths is a set"),
        ({"paths": "pipe:cat a.tar"}, "does not run pipe"),
        ({"columns": "text"}, "columns is 'text'"),
        ({"columns": ["a", "a"]}, "different names"),
        ({"cache_gb": 0}, "cache_gb is 0"),
        ({"cache_gb": "20"}, "cache_gb is '20'"),
        ({"lanes": 0}, "lanes is 0"),
        ({"window": 1.5}, "window is 1.5"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(DataError, match=message):
        Shards(**{"paths": "a.tar"} | arguments)


@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (["{001..003}.jsonl"], [1, 2, 3]),
        (["{003,000}.*"], [3, 0]),
        (["0{0..0}{2..3}.jsonl"], [2, 3]),
        (["002.jsonl", "00[01].jsonl"], [2, 0, 1]),
        (["{002..004}.jsonl"], "No file matches .*/004.jsonl"),
        (["{003..001}.jsonl"], "is empty"),
        (["*.tar"], "No file matches"),
        (["*.jsonl", "001.jsonl"], "001.jsonl 2 times"),
        ([""], "is JSON Lines, but .*x.parquet is Parquet"),
    ],
)
def test_paths(folder, paths, expected):
    (write(folder, "jsonl", [1] * 4) / "x.parquet").touch()
    shards = Shards([folder / path for path in paths])
    if isinstance(expected, list):
        assert ids(shards) == expected
    else:
        with pytest.raises(DataError, match=expected):
            len(shards)


def test_nothing_is_read_before_the_first_use_and_nothing_listed_after_it(folder):
    shards = Shards(folder)
    tail = shards[-5:][1:]
    write(folder, "jsonl", [6, 6])
    assert ids(tail) == [8, 9, 10, 11]
    (folder / "late.jsonl").write_bytes(content("jsonl", [12]))
    assert len(shards) == 12
    assert ids(pickle.loads(pickle.dumps(tail))) == [9, 10, 11, 12]
    with pytest.raises(IndexError, match="outside the 4 rows"):
        tail[4]
    with pytest.raises(DataError, match="adjacent rows"):
        shards[::2]


@pytest.mark.parametrize("kind", ["parquet", "jsonl.gz", "tar"])
def test_the_fingerprint_follows_the_content(folder, kind):
    shards = Shards(write(folder, kind, [5, 5]))
    moved = shutil.copytree(folder, folder.parent / "moved", copy_function=shutil.copy)
    assert Shards(moved, cache_gb=1).elastic_fingerprint == shards.elastic_fingerprint
    others = [shards, shards[:5], shards[5:], Shards(folder, ["id"])]
    others.append(Shards(sorted(folder.iterdir(), reverse=True)))
    (moved / f"000.{kind}").write_bytes(content(kind, [0, 1, 2, 3, 7]))
    others.append(Shards(moved))
    assert len({each.elastic_fingerprint for each in others}) == len(others)


def test_equal_fingerprints_give_equal_orders(folder):
    lines = content("jsonl", range(3000))
    orders = {}
    for number, data in enumerate([lines, lines.replace(b"\n", b"\r\n"), lines.rstrip()]):
        (path := folder / f"{number}.jsonl").write_bytes(data)
        order = (shards := Shards(path, window=2)).permutation(0, 8).indices(0, range(3000))
        assert orders.setdefault(shards.elastic_fingerprint, order) == order
    assert len(orders) == 2


def test_parquet_with_new_labels_has_another_fingerprint(folder):
    labels = np.arange(4000) % 10
    fingerprints = set()
    for each in (labels, labels[::-1]):
        table = pa.table({"id": range(4000), "label": each})
        pq.write_table(table, folder / "0.parquet", compression=None)
        fingerprints.add(Shards(folder).elastic_fingerprint)
    assert len(fingerprints) == 2


def overwrite(path):
    path.write_bytes(path.read_bytes().replace(b"000007", b"999999"))


def append(path):
    path.write_bytes(path.read_bytes() * 2)


@pytest.mark.parametrize("change", [overwrite, append, os.unlink])
@pytest.mark.parametrize("kind", ["parquet", "jsonl", "tar"])
def test_a_file_that_changes_is_named(folder, kind, change):
    os.utime(write(folder, kind, [5, 5]) / f"001.{kind}", (1, 1))
    shards = Shards(folder)
    assert ids(shards, [0]) == [0]
    change(folder / f"001.{kind}")
    with pytest.raises(DataError, match=f"001.{kind} has changed since it was listed"):
        shards[7]


def test_reading_does_not_import_torch(folder):
    code = "import sys, elastic.data as d; d.Shards(sys.argv[1])[0]; print('torch' in sys.modules)"
    command = [sys.executable, "-c", code, write(folder, "jsonl", [1])]
    assert subprocess.check_output(command, text=True) == "False\n"
