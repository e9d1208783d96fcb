"""`Folder` on a real S3 server, behind a proxy that fails chosen requests."""

import os
import random
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pyarrow
import pytest
from pyarrow import fs

from elastic.rundir import retries, storage, upload
from elastic.rundir.download import BLOCK
from elastic.rundir.storage import Folder, unsupported_store
from tests.support.s3 import DROPS, Trouble, s3_bucket

LONG = random.Random(0).randbytes(2 * BLOCK + 5)


@pytest.fixture
def trouble():
    return Trouble()


@pytest.fixture
def uri(trouble):
    with s3_bucket(trouble) as uri:
        yield uri


@pytest.fixture
def direct(uri, trouble):
    return Folder.at(trouble.direct)


@pytest.fixture
def folder(uri, monkeypatch):
    """Without pyarrow's own retries, which hide a fault for six seconds."""
    monkeypatch.setattr(retries, "_FIRST_PAUSE_S", 0.001)
    usual = Folder.at(uri)
    once = {"retry_strategy": fs.AwsDefaultS3RetryStrategy(max_attempts=0)}
    filesystem = fs.S3FileSystem(**usual.filesystem.__reduce__()[1][0] | once)
    return Folder(filesystem, usual.path, usual.location)


def once(action, when):
    """A rule for the first request that `when` accepts. `action` is a fault, or a function."""
    left = [action]

    def rule(request):
        if when(request) and left:
            action = left.pop()
            return action() if callable(action) else action

    return rule


def is_get(request):
    return request.method == "GET"


def is_part(number):
    return lambda request: request.query.get("partNumber") == [str(number)]


def operations(folder):
    """Every operation, on files of its own, each with a check of its outcome."""
    for name in ("read", "reading", "original", "doomed"):
        folder.write(name, name.encode())
    (folder / "tree").write("leaf", b"")
    (folder / "listed").write("a", b"")

    def reading():
        with folder.reading("reading") as path:
            return Path(path).read_bytes() == b"reading"

    def writing():
        with folder.writing("writing") as path:
            Path(path).write_bytes(b"drafted")
        return folder.read("writing") == b"drafted"

    copies = folder / "copies"
    return [
        reading,
        writing,
        lambda: folder.exists("read"),
        lambda: (folder / "listed").names() == ["a"],
        lambda: folder.read("read") == b"read",
        lambda: folder.write("written", b"new") or folder.read("written") == b"new",
        lambda: copies.copy("original", folder) or copies.read("original") == b"original",
        lambda: folder.delete("doomed") or not folder.exists("doomed"),
        lambda: folder.delete("tree") or not folder.exists("tree"),
    ]


def test_every_operation_outlasts_a_burst_that_pyarrow_does_not(uri, trouble):
    work = operations(Folder.at(uri))
    trouble.burst(7)
    with ThreadPoolExecutor(len(work)) as pool:
        assert all([future.result() for future in [pool.submit(each) for each in work]])


def test_every_operation_survives_random_trouble(folder, trouble):
    trouble.throttle = 0.08
    trouble.drop = 0.15
    for _ in range(3):
        assert all([each() for each in operations(folder)])
    assert set(trouble.faults) == {"throttle", *DROPS}


def test_retries_back_off_and_end(folder, trouble, caplog):
    trouble.throttle = 1
    state = random.getstate()
    began = time.monotonic()
    with caplog.at_level("INFO"), retries.limited(0.5), pytest.raises(OSError, match="SLOW_DOWN"):
        folder.write("a", b"")
    assert 0.5 <= time.monotonic() - began < 5
    assert 2 <= trouble.requests.total() <= 11  # pauses of at least 0.5 ms, doubling
    assert "Trying again" in caplog.text
    assert random.getstate() == state


@pytest.mark.parametrize("fault", ["deny", "full", "invalid"])
def test_a_lasting_error_is_not_retried(folder, trouble, fault):
    trouble.rule = lambda request: fault
    for call in (lambda: folder.write("a", b""), lambda: folder.read("a"), folder.names):
        trouble.reset_counts()
        with pytest.raises(OSError, match="AWS Error"):
            call()
        assert trouble.requests.total() == 1


def test_what_is_missing_is_not_waited_for(folder, trouble):
    with pytest.raises(FileNotFoundError):
        folder.read("absent")
    with pytest.raises(OSError, match="NO_SUCH_BUCKET"):
        Folder(folder.filesystem, "absent/runs", "s3://absent/runs").write("a", b"")
    assert trouble.requests.total() == 2


@pytest.mark.parametrize("new", [b"short", b"L" * 900, b"S" * 500, b""], ids=len)
def test_a_file_that_is_replaced_between_head_and_get_is_read_again(folder, direct, trouble, new):
    direct.write("run.json", b"o" * 500)
    trouble.rule = once(lambda: direct.write("run.json", new), is_get)
    assert folder.read("run.json") == new


def is_second_block(request):
    return request.headers.get("Range", "").startswith(f"bytes={BLOCK}-")


def test_blocks_of_two_versions_are_never_joined(folder, direct, trouble):
    direct.write("a", LONG)
    trouble.rule = once(lambda: direct.write("a", LONG[::-1]), is_second_block)
    assert folder.read("a") == LONG[::-1]
    trouble.rule = once(lambda: direct.write("a", LONG), is_second_block)
    with pytest.raises(OSError, match="replaced"):
        list(folder.blocks("a"))


def test_a_file_that_is_deleted_under_a_read_is_not_found(folder, direct, trouble):
    direct.write("a", b"o" * 500)
    trouble.rule = once(lambda: direct.delete("a"), is_get)
    with pytest.raises(FileNotFoundError):
        folder.read("a")


def test_a_long_read_goes_on_where_it_broke(folder, direct, trouble):
    direct.write("a", LONG)
    trouble.rule = once("drop_in_response", is_second_block)
    assert folder.read("a") == LONG
    assert trouble.sent["GET", "runs/a"] == len(LONG) + BLOCK // 2


@pytest.mark.parametrize("in_flight", [upload.IN_FLIGHT, 2 * BLOCK])
def test_an_upload_with_a_failed_part_leaves_the_old_file(folder, trouble, monkeypatch, in_flight):
    monkeypatch.setattr(upload, "IN_FLIGHT", in_flight)
    folder.write("a", b"old")
    trouble.rule = once("deny", is_part(1))
    kept = len(upload._unfinished)
    with pytest.raises(OSError, match="ACCESS_DENIED"):
        folder.write("a", LONG)
    assert (folder.read("a"), len(upload._unfinished)) == (b"old", kept)
    trouble.rule = once("drop_in_request", is_part(1))
    folder.write("a", LONG)
    assert folder.read("a") == LONG


def test_an_upload_that_the_store_has_forgotten_begins_again(folder, trouble):
    trouble.rule = once("forget", lambda r: r.method == "POST" and "uploadId" in r.query)
    folder.write("a", b"new")
    assert (folder.read("a"), trouble.requests["POST", "runs/a"]) == (b"new", 4)


INTERRUPTED = """
import sys
from elastic.rundir.upload import upload
from elastic.rundir.storage import Folder

def blocks():
    yield b"a part"
    raise KeyboardInterrupt

upload(Folder.at(sys.argv[1]).filesystem, "bucket/runs/a", blocks)
"""


def test_an_interrupted_upload_leaves_the_old_file_even_at_exit(uri, direct):
    direct.write("a", b"old")
    ended = subprocess.run([sys.executable, "-c", INTERRUPTED, uri], capture_output=True)
    assert ended.returncode == -signal.SIGINT, ended.stderr
    assert direct.read("a") == b"old"


def test_a_signal_while_an_upload_begins_leaves_the_old_file(uri, direct, trouble):
    direct.write("a", b"old")
    code = "import sys, elastic.rundir.storage as s; s.Folder.at(sys.argv[1]).write('a', b'new')"
    trouble.rule = once(lambda: child.send_signal(signal.SIGINT), lambda r: "uploads" in r.query)
    child = subprocess.Popen([sys.executable, "-c", code, uri], stderr=subprocess.DEVNULL)
    assert child.wait() == -signal.SIGINT
    assert direct.read("a") == b"old"


def test_an_upload_reads_no_further_than_it_may_queue(folder, trouble, monkeypatch):
    monkeypatch.setattr(upload, "IN_FLIGHT", 20 << 20)
    before = pyarrow.total_allocated_bytes()
    held = []
    all_read = threading.Event()

    def blocks():
        for _ in range(6):
            yield bytes(10 << 20)
            held.append(pyarrow.total_allocated_bytes() - before)
        all_read.set()

    def slow_link(request):
        if is_part(1)(request) or is_part(2)(request):
            all_read.wait(0.5)  # a reader that does not wait for the link gets there sooner

    trouble.rule = slow_link
    upload.upload(folder.filesystem, "bucket/runs/a", blocks)
    assert max(held) <= 30 << 20  # the last part may not have been freed yet
    assert folder.read("a") == bytes(60 << 20)


def is_copy(request):
    return "x-amz-copy-source" in request.headers


def test_a_copy_stays_in_the_store_unless_it_is_too_large(folder, trouble, monkeypatch):
    folder.write("a", LONG)
    (folder / "small").copy("a", folder)
    assert trouble.sent["GET", "runs/a"] == 0
    monkeypatch.setattr(storage, "_LARGEST_S3_COPY", len(LONG) - 1)
    trouble.rule = once("invalid", is_copy)
    (folder / "large").copy("a", folder)
    assert not trouble.faults
    assert trouble.requests["PUT", "runs/large/a"] == 2
    assert (folder / "small").read("a") == (folder / "large").read("a") == LONG


HOLDER = """
import sys
from elastic.rundir.storage import Folder

with Folder.at(sys.argv[1]).writing("a") as path, open(path, "w"):
    print(path, flush=True)
    sys.stdin.read()
"""


def test_the_draft_of_a_killed_process_goes_and_that_of_a_live_one_stays(
    uri, folder, tmp_path, monkeypatch
):
    def write():
        with folder.writing("b") as path:
            Path(path).touch()

    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    variables = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, "-c", HOLDER, uri], env=variables, **pipes) as holder:
        draft = Path(holder.stdout.readline().strip())
        write()
        assert draft.is_file()
        holder.kill()
    write()
    assert not list(tmp_path.iterdir())


def test_only_paths_s3_and_gcs_are_supported(folder, tmp_path):
    gcs = Folder.at("gs://anonymous@bucket/runs?endpoint_override=127.0.0.1:1&scheme=http")
    assert [unsupported_store(each) for each in (folder, gcs, Folder.at(tmp_path))] == [""] * 3
    assert gcs.filesystem.__reduce__()[1][0]["retry_time_limit"].total_seconds() < retries.LIMIT_S
    other = Folder.at("fsspec+memory:///unsupported")
    assert "fsspec+memory:///unsupported is not on a supported store" in unsupported_store(other)
    assert all([each() for each in operations(other)])
    other.parent.delete(other.name)
