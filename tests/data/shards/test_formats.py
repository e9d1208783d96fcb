"""Files as they are written and saved, and damaged ones."""

import datetime
import gzip
import subprocess
import sys
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.data.shards import Shards
from tests.data.shards.samples import PACKERS, content, ids, row, sample, tar, write


@pytest.mark.parametrize(
    "kind", ["parquet", "jsonl", *(f"jsonl.{each}" for each in PACKERS), "tar", "tar.gz", "tar.zst"]
)
def test_rows_come_in_file_order(folder, kind):
    write(folder, kind, [1, 0, 70, 29], width=1500)
    (folder / "_SUCCESS").touch()
    (folder / f"._000.{kind}").write_bytes(b"\0\5\26\7")
    if kind == "jsonl":
        (folder / "empty.jsonl").touch()
    (folder / "dataset_info.json").write_text("{}")
    shards = Shards(folder)
    make = sample if kind.startswith("tar") else row
    assert list(shards) == [make(number, 1500) for number in range(100)]
    assert shards[-1] == shards[99] and shards[99] is not shards[99]
    assert set(Shards(folder, ["id"])[5]) - {"__key__"} == {"id"}


@pytest.mark.parametrize(
    "save",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n") + b"\n",
        bytes.rstrip,
        lambda data: gzip.compress(data[:999]) + gzip.compress(data[999:]),
    ],
    ids=["BOM", "CRLF", "blank lines", "no last newline", "gzip in two parts, by another name"],
)
def test_json_lines_as_people_save_them(folder, save):
    clean = content("jsonl", range(50), width=2000)
    (folder / "clean.jsonl").write_bytes(clean)
    (folder / "saved.jsonl").write_bytes(save(clean))
    saved = Shards(folder / "saved.jsonl")
    assert list(saved) == [row(number, 2000) for number in range(50)]


def member(name, kind):
    info = tarfile.TarInfo(name)
    info.type = kind
    return info, b""


@pytest.mark.parametrize("form", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT, tarfile.USTAR_FORMAT])
def test_tar_samples_are_webdatasets(folder, form):
    from webdataset.tariterators import group_by_keys, tar_file_iterator

    members = [member("v1.0", tarfile.DIRTYPE), ("README", b"no dot"), ("__meta__/a.txt", b"")]
    for number in range(30):
        key = f"v1.0/{'ü' * 50}/{'long' * 15}{number}"
        members += [(f"{key}.JPG", bytes([number]) * 4096), (f"{key}.seg.png", b"")]
    (folder / "a.tar").write_bytes(tar(members, form))
    with (folder / "a.tar").open("rb") as file:
        theirs = list(group_by_keys(m | {"__url__": ""} for m in tar_file_iterator(file)))
    assert len(theirs) == 30
    assert [each | {"__url__": ""} for each in Shards(folder)] == theirs


def test_tar_files_from_macos_and_joined_with_cat(folder):
    first = tar([("./._0.id", b"?"), ("./0.id", b"0"), ("./._0.x", b"?"), ("./0.x", b"")])
    second = tar([("__MACOSX/._1.id", b"?"), (".DS_Store", b"?"), ("1.id", b"1")])
    (folder / "a.tar").write_bytes(first + second[:4096])
    expected = [{"__key__": "./0", "id": b"0", "x": b""}, {"__key__": "1", "id": b"1"}]
    assert list(Shards(folder)) == expected


def test_parquet_columns_of_any_type_and_order(folder):
    rows = [
        {"a.b": n, "a": {"b": [n, None]}, "at": datetime.date(2020, 1, 1 + n), "raw": b"\0" * n}
        | {"tokens": [[], None, [1, None], [2**40, n]][n % 4], "kind": "xy"[n % 2]}
        | {"ids": list(range(n % 3, n))}
        for n in range(20)
    ]
    table = pa.Table.from_pylist(rows)
    table = table.set_column(5, "kind", table["kind"].dictionary_encode())
    pq.write_table(table[:10], folder / "0.parquet", row_group_size=3)
    pq.write_table(table[10:].select(table.column_names[::-1]), folder / "1.parquet")
    assert [list(each.items()) for each in Shards(folder)] == [list(r.items()) for r in rows]
    assert list(Shards(folder, ["raw", "a"])[13].items()) == [
        (k, rows[13][k]) for k in ("raw", "a")
    ]


def test_repeated_strings_take_no_more_room_than_the_footer_says(folder):
    pq.write_table(pa.table({"prompt": ["p" * 5000] * 1000}), folder / "0.parquet")
    assert Shards(folder, cache_gb=1e-4)[999] == {"prompt": "p" * 5000}


LINES = content("jsonl", range(3))
TAR = content("tar", range(3))
LONG_TAR = content("tar", range(30))
PARQUET = content("parquet", range(30))
DAMAGED = {
    "a.jsonl, line 5: not valid JSON at character 7": LINES + b'\n{"id": \n' + LINES,
    "b.jsonl, line 4: it holds a list": LINES + b"[1]",
    "c.jsonl, line 1: byte 26 is not UTF-8": LINES.decode().encode("cp1252"),
    "d.jsonl, line 1: .*UTF-8": LINES.decode().encode("utf-16"),
    "e.jsonl, line 1: .*bare carriage return": LINES.replace(b"\n", b"\r"),
    "f.json, line 1: .*one whole object": b'[\n {"id": 1}\n]',
    "g.jsonl.gz is damaged or cut short after": gzip.compress(LINES)[:-9],
    "h.jsonl.zst is damaged or cut short after": PACKERS["zst"](LINES)[:-3],
    "i.jsonl holds no samples": b"\n\n",
    "j.jsonl is a zip archive": b"PK\x03\x04",
    "k.jsonl.zst .*--long": b"\x28\xb5\x2f\xfd\0\xa8\x11\0\0{}",
    "l.jsonl.bz2 is damaged": PACKERS["bz2"](LINES) + b"?" + PACKERS["bz2"](LINES)[1:],
    "m.jsonl.xz is damaged": PACKERS["xz"](LINES) + b"?" + PACKERS["xz"](LINES)[1:],
    "a.tar is cut short in the member 'a/1.id', at byte 2,048": TAR[:2600],
    "b.tar is cut short at byte 2,048": TAR[:2048],
    "c.tar has no tar header at byte 1,024": TAR[:1024] + b"?" + TAR[1025:],
    "d.tar has no tar header at byte 0": LINES,
    "e.tar: the members of the sample '1' are not next": tar(
        (name, b"") for name in ["1.jpg", "2.jpg", "1.cls", "2.cls"]
    ),
    "f.tar: .*'1.jpg' twice": tar([("1.jpg", b"")] * 2),
    "g.tar: the member '1.cls' is a hard link": tar([member("1.cls", tarfile.LNKTYPE)]),
    "h.tar has only zeros from byte 20,480": LONG_TAR[:20480].ljust(len(LONG_TAR), b"\0"),
    "i.tar has only zeros from byte 4,096": LONG_TAR[:4096] + bytes(4096) + LONG_TAR[8192:],
    "j.tar has only zeros from byte 0": bytes(len(LONG_TAR)),
    "a.parquet does not end with a Parquet footer": PARQUET[:-1],
    "b.parquet is damaged in its footer": PARQUET[:-300] + b"\xff" * 292 + PARQUET[-8:],
    "c.parquet is damaged in row group 0 to 2": PARQUET[:4] + b"\xff" * 20 + PARQUET[24:],
    "a.csv has no known format": b"id\n1\n",
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named_with_its_place(folder, message):
    path = folder / message.split()[0].rstrip(",:")
    path.write_bytes(DAMAGED[message])
    with pytest.raises(DataError, match=f"^{folder}/{message}"):
        ids(Shards(path))


@pytest.mark.parametrize(
    ("kind", "place"), [("parquet", ""), ("jsonl", ", line 1: it"), ("tar", ": the sample 'a/0'")]
)
def test_a_missing_column_is_named(folder, kind, place):
    with pytest.raises(DataError, match=f"000.{kind}{place} has no column 'label', only .*'text'"):
        len(Shards(write(folder, kind, [3]), ["id", "label"]))


@pytest.mark.skipif(sys.platform != "linux", reason="needs GNU tar")
def test_archives_that_tar_has_concatenated_are_whole(folder):
    (folder / "b.tar").write_bytes(content("tar", range(20, 25)))
    for count in range(1, 7):
        joined = folder / f"a{count}.tar"
        joined.write_bytes(content("tar", range(count)))
        subprocess.run(["tar", "-Af", joined, folder / "b.tar"], check=True)
        assert ids(Shards(joined)) == [*range(count), *range(20, 25)]


def test_parquet_files_with_different_columns_need_a_choice(folder):
    pq.write_table(pa.table({"id": [3]}), write(folder, "parquet", [3]) / "1.parquet")
    with pytest.raises(DataError, match=r"1.parquet has the columns \['id'\], but .*000.parquet"):
        len(Shards(folder))
    assert ids(Shards(folder, ["id"])) == [0, 1, 2, 3]
