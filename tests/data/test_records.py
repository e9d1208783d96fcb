"""How a stream's records are copied, and compared between workers."""

import array
import datetime
import io
import uuid
from collections import Counter, OrderedDict, UserDict, deque
from collections.abc import MutableMapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from PIL import Image

from elastic import TaskError
from elastic.data.copies import copied
from elastic.data.digest import digest
from elastic.data.source import MicroBatchId
from tests.data.kinds import SIZE, Plain, Resumable
from tests.data.test_streams import Reading


@dataclass(slots=True)
class Example:
    value: object


class Private:
    def __init__(self, value):
        self._value = value


@pytest.mark.parametrize(
    "record",
    [
        lambda n: Example([Example({"ids": [n]})]),
        lambda n: f"/data/{n}.jpg",
        lambda n: f"/* {n} */",
        lambda n: Path(f"/data/{n}.jpg"),
        lambda n: uuid.UUID(int=n),
        lambda n: datetime.date(2000, 1, 1 + n),
        lambda n: bytearray([n]),
        lambda n: io.BytesIO(bytes([n])),
        lambda n: pd.Series({"a": n, "b": "x"}),
        lambda n: pa.array([n]),
        lambda n: torch.tensor([0, n + 1]).to_sparse(),
        lambda n: {"bag": {f"word{n}": 1}},
        lambda n: {n: 1},
        lambda n: deque([n]),
        lambda n: array.array("i", [n]),
        lambda n: range(n, 10**12),
        lambda n: pa.scalar(n),
        lambda n: SimpleNamespace(image=Image.new("L", (2, 2), n)),
    ],
)
def test_the_digest_tells_records_apart_and_not_their_copies(record):
    assert digest(record(0)) == digest(copied(record(0))) != digest(record(1))


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="needs NumPy 2")
def test_the_digest_sees_numpys_long_strings():
    first, same, other = (np.array(["x" * 40 + end], "T") for end in "aab")
    assert digest(first) == digest(same) != digest(other)


def test_a_nodes_own_folder_is_no_difference_and_opaque_records_get_a_warning():
    assert digest("/home/a/1.jpg") == digest("/mnt/1.jpg")
    for record in (Private, lambda n: {"key": Private(n)}):
        assert "show nothing" in Reading(lambda r=record: map(r, range(9))).warnings[0]


@pytest.mark.parametrize("wrap", [Example, lambda row: OrderedDict(value=row)])
def test_a_record_that_holds_a_view_is_copied_without_the_memory_behind_it(wrap):
    record = copied(wrap(torch.ones(1000, 2)[0]))
    row = record["value"] if isinstance(record, dict) else record.value
    assert row.untyped_storage().nbytes() == 8


class Row(MutableMapping):
    def __init__(self, store):
        self._store = store

    def __getitem__(self, key):
        return self._store[key]

    def __setitem__(self, key, value):
        raise AssertionError("A mapping may be a file, and must not be written to")

    __delitem__ = __setitem__

    def __iter__(self):
        return iter(self._store)

    def __len__(self):
        return len(self._store)


class Corpus:
    def __init__(self, rows):
        self.rows = rows


def refilling(wrap):
    buffer = torch.zeros(1)
    record = wrap(buffer)
    for n in range(SIZE):
        buffer.fill_(n)
        yield record


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda x: {"n": x}, lambda r: r["n"]),
        (lambda x: Row({"n": x}), lambda r: r["n"]),
        (lambda x: UserDict(n=x), lambda r: r["n"]),
        (lambda x: {"n": deque([x])}, lambda r: r["n"][0]),
        (lambda x: SimpleNamespace(a=SimpleNamespace(n=x)), lambda r: r.a.n),
        (lambda x: Example(Example(Example([x]))), lambda r: r.value.value.value[0]),
    ],
)
def test_a_buffer_that_is_filled_again_and_a_sample_that_is_changed_do_no_harm(wrap, unwrap):
    reading = Reading(lambda: refilling(wrap), shuffle=False)
    unwrap(reading.source.load(MicroBatchId(1, 0))[0][1]).add_(100)
    assert [int(unwrap(row)) for row in reading.samples(6)] == list(range(SIZE))


@pytest.mark.parametrize(
    "wrap",
    [Private, lambda x: {"id": 1, "x": Private(x.numpy())}, lambda x: Example(Corpus([x]))],
)
def test_a_buffer_that_is_filled_again_where_no_copy_reaches_is_refused(wrap):
    with pytest.raises(TaskError, match=r"dataset\(\) changes a record after giving it"):
        Reading(lambda: refilling(wrap))


@pytest.mark.parametrize("item", [Counter("aab"), array.array("i", [1]), pd.Series([1])])
def test_a_copy_is_equal_and_its_own(item):
    clone = copied(SimpleNamespace(item=item)).item
    assert clone is not item and repr(clone) == repr(item)


def test_a_copy_shares_a_dataset_and_a_handle():
    class Decoder:
        def __del__(self):
            """It would free its native memory."""

    record = SimpleNamespace(a=Corpus([1]), b=Plain(), c=Decoder(), d=Private([1]))
    clone = copied(record)
    assert all(getattr(clone, name) is getattr(record, name) for name in "abc")
    assert clone.d._value is record.d._value


def test_a_copy_of_a_view_of_a_row_shares_the_columns():
    class View(Row):
        def __getitem__(self, key):
            return self._store[key][0]

    view = View({"x": np.zeros(9)})
    assert copied(view)._store is view._store


def test_a_file_in_memory_can_be_read_in_each_copy():
    record = {"a": io.BytesIO(b"a"), "b": Example(io.BytesIO(b"b")), "c": io.StringIO("c")}
    for _ in range(2):
        a, b, c = copied(record).values()
        assert (a.read(), b.value.read(), c.read()) == (b"a", b"b", "c")


def test_a_record_may_refer_to_its_dataset_as_that_moves_on():
    class Referring(Resumable):
        def __iter__(self):
            return (SimpleNamespace(n=row["n"], source=self) for row in super().__iter__())

    assert [row.n for row in Reading(Referring, shuffle=False).samples(6)] == list(range(SIZE))


def test_the_digests_in_released_cursors_still_hold():
    record = {"text": "é", "ids": [1, 2], "x": np.arange(2, dtype="<i4"), "e": Example(0.5)}
    assert digest(record) == "379cea552717d865"
