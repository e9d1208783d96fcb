"""Which files the paths mean, and listings that would lose or double rows."""

import gzip

import pytest

from elastic import DataError
from elastic.data.shards import Shards, files
from tests.data.shards.samples import content, ids, write


def put(folder, *names):
    """The file at place `i` has the row `i`."""
    for number, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        kind = name.rpartition("/")[2].partition(".")[2]
        is_shard = kind.startswith(("json", "parquet", "tar"))
        (folder / name).write_bytes(content(kind, [number]) if is_shard else b"?")


@pytest.mark.parametrize("few", [0, 8], ids=["one listing", "a listing each"])
@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("{en,de}/**/*.jsonl", [0, 1, 2, 3]),
        ("{en,de}/*.jsonl", [0, 2]),
        ("{en,de}/**", [0, 1, 2, 3]),
        ("{en,de}", [0, 1, 2, 3]),
        ("{de,_fr}/", [2, 3, 4]),
        ("**/{3,0}.jsonl", [3, 0]),
        ("en/?.jsonl", [0]),
        ("{en,de}/?.json?", [0, 2]),
        ("en#2", [5]),
    ],
)
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_braces_and_globs_mean_what_they_do_in_a_shell(
    folder, monkeypatch, scheme, pattern, expected, few
):
    monkeypatch.setattr(files, "_FEW", few)
    put(folder, *(f"{n}.jsonl" for n in ["en/0", "en/x/1", "de/2", "de/x/3", "_fr/4", "en#2/5"]))
    assert ids(Shards(f"{scheme}{folder}/{pattern}")) == expected


@pytest.mark.parametrize(
    ("names", "pattern", "message"),
    [
        (["0.parquet", "_delta_log/0.json"], "", "is a Delta table"),
        (["0.parquet", "_delta_log/0.json"], "*.parquet", "is a Delta table"),
        (["t/data/0.parquet", "t/metadata/v1.metadata.json"], "", "t is an Iceberg table"),
        (["t/data/0.parquet", "t/metadata/v1.metadata.json"], "t/data", "t is an Iceberg table"),
        (["0.parquet", ".hoodie/hoodie.properties"], "**/*.parquet", "is a Hudi table"),
        (["0.jsonl", "0.jsonl.gz"], "", "0.jsonl and .*0.jsonl.gz"),
        (["0.tar.gz", "0.tar.zst"], "*", "0.tar.gz and .*0.tar.zst"),
        (["0.json", "1.json.gz"], "", "0.json may hold samples"),
    ],
)
def test_what_would_lose_or_double_rows_is_refused(folder, names, pattern, message):
    put(folder, *names)
    with pytest.raises(DataError, match=message):
        len(Shards(folder / pattern))
    assert ids(Shards([folder / names[0]])) == [0]


def test_a_tgz_beside_its_tar_is_refused(folder):
    write(folder, "tar", [1])
    (folder / "000.tgz").write_bytes(gzip.compress((folder / "000.tar").read_bytes()))
    with pytest.raises(DataError, match="differ only in their compression"):
        len(Shards(folder))


def test_a_description_among_json_shards_is_no_sample(folder):
    for name in ("part-0.json", "part-1.json", "meta.json"):
        (folder / name).write_text('{"id": 0}')
    with pytest.raises(DataError, match=r"meta.json may hold samples like .*part-0.json"):
        len(Shards(folder))
    assert len(Shards(folder / "part-*")) == 2


def test_a_table_beside_the_files_is_no_obstacle(folder):
    put(folder, "ours/0.jsonl", "t/0.parquet", "t/_delta_log/0.json")
    assert ids(Shards(folder / "**/*.jsonl")) == [0]


@pytest.mark.parametrize(
    ("link", "pattern"),
    [("2.jsonl", ""), ("2.jsonl", "*.jsonl"), ("disk", "**/*.jsonl"), ("2024.02", "")],
)
def test_a_link_to_nothing_is_refused(folder, link, pattern):
    write(folder, "jsonl", [1])
    for other in (".#000.jsonl", *["README.md"] * (pattern == "*.jsonl")):
        (folder / other).symlink_to("gone")
    assert ids(Shards(folder / pattern)) == [0]
    (folder / link).symlink_to("gone")
    with pytest.raises(DataError, match=f"{link} is a link to gone"):
        len(Shards(folder / pattern))


@pytest.mark.parametrize("kind", ["parquet", "tar", "jsonl.gz"])
def test_only_plain_json_lines_may_have_no_bytes(folder, kind):
    (write(folder, kind, [1]) / f"001.{kind}").touch()
    with pytest.raises(DataError, match=f"001.{kind} has 0 bytes"):
        len(Shards(folder))
