import bz2
import gzip
import io
import json
import lzma
import tarfile
import zipfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.data import read_table
from elastic.tables.files import find_files

ROWS = [{"id": index, "word": f"w{index % 3}"} for index in range(18)]
CSV = ("id,word\n" + "".join(f"{row['id']},{row['word']}\n" for row in ROWS)).encode()
TABLE = pa.Table.from_pylist(ROWS)


def zipped(data, *names):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in names or ["data.csv"]:
            archive.writestr(name, data)
    return buffer.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        member = tarfile.TarInfo("data.csv")
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def written(writer):
    with writer(buffer := io.BytesIO(), TABLE.schema) as sink:
        sink.write_table(TABLE)
    return buffer.getvalue()


FILES = {
    "a.csv.gz": gzip.compress(CSV),
    "a.csv.bz2": bz2.compress(CSV),
    "a.csv.xz": lzma.compress(CSV),
    "a.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "a.csv.lz4": pa.compress(CSV, "lz4", asbytes=True),
    "two streams.csv.bz2": bz2.compress(CSV[:30]) + bz2.compress(CSV[30:]),
    "padded.csv.xz": lzma.compress(CSV[:30]) + bytes(8) + lzma.compress(CSV[30:]) + bytes(4),
    "pzstd.csv.zst": b"P*M\x18\4\0\0\0size" + pa.compress(CSV, "zstd", asbytes=True),
    "a.zip": zipped(CSV),
    "unpacked by the browser.csv.gz": CSV,
    "a [1].CSV": CSV,
    "a.parquet": written(pq.ParquetWriter),
    "parquet-with-no-suffix": written(pq.ParquetWriter),
    "a.parquet.gz": gzip.compress(written(pq.ParquetWriter)),
    "a.feather": written(pa.ipc.new_file),
    "stream.arrow": written(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_rows_and_fingerprint(read, tmp_path, name):
    assert read(FILES[name], name) == read(CSV) == ROWS
    tables = [read_table(tmp_path / each) for each in (name, "data.csv")]
    assert tables[0].elastic_fingerprint == tables[1].elastic_fingerprint


@pytest.mark.parametrize("tail", ["", "/", "/*.parquet", "/**/part-[0-2].parquet"])
@pytest.mark.parametrize("scheme", ["", "file://"])
def test_files_of_1_0_and_17_rows_are_one_table(tmp_path, scheme, tail):
    pq.write_table(TABLE.slice(0, 1), tmp_path / "part-0.parquet")
    pq.write_table(TABLE.slice(0, 0), tmp_path / "part-1.parquet")
    last = {"Word": TABLE["word"][1:].dictionary_encode(), "id": TABLE["id"][1:].cast("int32")}
    pq.write_table(pa.table(last), tmp_path / "part-2.parquet", row_group_size=5)
    for other in ("_SUCCESS", ".part-0.parquet", "README.md", "info.json"):
        (tmp_path / other).write_text("not data")
    assert list(read_table(f"{scheme}{tmp_path}{tail}")) == ROWS


@pytest.mark.parametrize(
    ("pattern", "found"),
    [
        ("*.csv", ["a.csv", "b [1].csv"]),
        ("**.csv", ["a.csv", "b [1].csv"]),
        ("**/*.csv", ["a.csv", "b [1].csv", "in/c.csv", "link/c.csv"]),
        ("[ai]*/**", ["a.csv", "in/c.csv"]),
        ("b [[]1].*", ["b [1].csv"]),
        ("**/*[!x]?.csv", ["b [1].csv"]),
        ("_*", ["_d.csv"]),
        ("~*", ["~$a.csv"]),
        ("*/.*", ["in/.e.csv", "link/.e.csv"]),
        ("**/_old/*", ["_old/f.csv"]),
    ],
)
def test_a_glob_finds_hidden_names_only_if_it_spells_them(tmp_path, pattern, found):
    shown = ["a.csv", "b [1].csv", "in/c.csv"]
    for name in [*shown, "_d.csv", "~$a.csv", "in/.e.csv", "_old/f.csv", "_old/_old/g.csv"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "link").symlink_to("in")
    paths = [file.path for file in find_files(f"{tmp_path}/{pattern}")]
    assert paths == [f"{tmp_path}/{name}" for name in found]


def test_partition_folders_become_columns(tmp_path):
    pq.write_to_dataset(TABLE, tmp_path, partition_cols=["word"])
    assert sorted(read_table(tmp_path), key=lambda row: row["id"]) == ROWS


def test_a_bucket_is_read_and_its_credentials_stay_out_of_messages(monkeypatch):
    from moto.server import ThreadedMotoServer

    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    try:
        port = server.get_host_and_port()[1]
        query = f"?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{port}"
        bucket, _ = pa.fs.FileSystem.from_uri(
            f"s3://me:hush@data{query}&allow_bucket_creation=true"
        )
        bucket.create_dir("data")
        with bucket.open_output_stream("data/in/a.csv.gz", compression=None) as file:
            file.write(FILES["a.csv.gz"])
        for path in ("in", "in/a.csv.gz", "*/*.gz"):
            assert list(read_table(f"s3://me:hush@data/{path}{query}")) == ROWS
        with pytest.raises(DataError, match="No file matches s3://data/other"):
            read_table(f"s3://me:hush@data/other{query}")
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({}, {}, "holds no table"),
        ({"a.csv": CSV, "b.parquet": FILES["a.parquet"]}, {}, "both csv and parquet"),
        ({"a.csv": CSV, "b.csv": b"id\n1\n"}, {}, "b.csv, line 1 has no column 'word'"),
        ({"a.csv": b"id\n1\n", "b.csv": CSV}, {}, "column 'word' that .*a.csv, line 1 lacks"),
        ({"a.csv": CSV}, {"columns": ["wrod"]}, "Did you mean 'word'"),
        ({"a.csv": CSV}, {"types": {"word": "int"}}, "line 2: 'w0'"),
        ({"a.csv": CSV}, {"encoding": "klingon"}, "encoding must be"),
        ({"a.csv.gz": FILES["a.csv.gz"][:-9]}, {}, "Cannot read .*a.csv.gz"),
        ({"a.csv.zst": FILES["a.csv.zst"][:-9]}, {}, "Cannot read .*a.csv.zst"),
        ({"a.csv.xz": FILES["a.csv.xz"][:-9]}, {}, "Cannot read .*a.csv.xz"),
        ({"a.csv.xz": FILES["a.csv.xz"] + b"?" + FILES["a.csv.xz"][1:]}, {}, "Cannot read"),
        ({"a.csv.bz2": FILES["a.csv.bz2"] + b"?" + FILES["a.csv.bz2"][1:]}, {}, "Cannot read"),
        ({"a.csv.zst": b"\x28\xb5\x2f\xfd\0\xa8\x11\0\0a\n"}, {}, "--long"),
        ({"a.parquet": FILES["a.parquet"][:-9]}, {}, "a.parquet is damaged"),
        ({"a.parquet": b""}, {}, "a.parquet is damaged"),
        ({"a.csv": zipped(b"", "[Content_Types].xml")}, {}, "is a spreadsheet"),
    ],
)
def test_what_is_not_one_table_is_refused(tmp_path, files, options, message):
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        read_table(tmp_path, **options)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_tar_archive_is_refused(read, pack):
    with pytest.raises(DataError, match=r"is a tar archive\. Unpack"):
        read(pack(tarred(CSV)), "a.tar.gz")


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_missing_holds_in_every_format_and_for_numbers_by_value(tmp_path, name):
    columns = {"i": [-999, 1], "f": [-999.0, 0.5], "s": ["gone", "a"], "q": ["-999.0", "2"]}
    table = pa.table(columns)
    (tmp_path / "a.csv").write_text("i;f;s;q\n-999;-999,0;gone;-999,00\n1;0,5;a;2\n")
    (tmp_path / "a.jsonl").write_text(json.dumps(table.to_pylist()).replace("-999,", '"gone",'))
    pq.write_table(table.set_column(1, "f", table["f"].cast("float32")), tmp_path / "a.parquet")
    rows = read_table(tmp_path / name, missing=[-999, "gone", 0.25], types={"q": "float"})
    assert list(rows) == [dict.fromkeys(columns), {"i": 1, "f": 0.5, "s": "a", "q": 2}]
