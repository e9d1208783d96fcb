"""GCS, against an emulator on loopback. Put `gcp-storage-emulator`, from PyPI, on the PATH."""

import gc
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

from elastic.rundir.storage import Folder
from elastic.rundir.upload import upload
from tests.rundir.test_object_store import LONG, operations

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("gcp-storage-emulator"), reason="needs the emulator"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}", "--quiet"]
    command += ["--in-memory", "--default-bucket=bucket"]
    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("gcs")) as server:
        try:
            # Anonymous, so the client looks for no credentials, and so for no metadata host.
            options = f"endpoint_override=127.0.0.1:{port}&scheme=http"
            yield Folder.at(f"gs://anonymous@bucket/runs?{options}")  # retries await the server
        finally:
            server.kill()


def test_every_operation(folder):
    assert all([each() for each in operations(folder)])
    with pytest.raises(FileNotFoundError):
        folder.read("absent")


def test_a_file_is_read_whole_or_in_ranges(folder):
    folder.write("long", LONG)
    assert folder.read("long") == LONG
    folder.write("short", b"0123456789")  # a long one's unread stream would block the emulator
    with folder.reading_ranges("short") as (path, fetch):
        fetch([(2, 5)])
        assert Path(path).read_bytes() == bytes(2) + b"234" + bytes(5)


def test_an_interrupted_upload_leaves_the_old_file(folder):
    def blocks():
        yield b"a part"
        raise KeyboardInterrupt

    folder.write("a", b"old")
    with pytest.raises(KeyboardInterrupt):
        upload(folder.filesystem, f"{folder.path}/a", blocks)
    gc.collect()
    assert folder.read("a") == b"old"
