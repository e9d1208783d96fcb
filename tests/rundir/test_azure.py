"""Azure, against Azurite on loopback. `npm install azurite`, and put `azurite-blob` on the PATH."""

import base64
import os
import shutil
import subprocess

import pytest
from pyarrow import fs

from elastic.rundir.storage import Folder, unsupported_store
from tests.rundir.test_object_store import LONG, operations

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("azurite-blob"), reason="needs Azurite"),
]


@pytest.fixture(scope="module")
def container():
    key = base64.b64encode(b"for this test").decode()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", "0", "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    variables = os.environ | {"AZURITE_ACCOUNTS": f"account:{key}"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stdout if "successfully listens" in line)
            address = line.rpartition("//")[2].strip()
            # With a key, the client looks for no other credentials, and so for no metadata host.
            filesystem = fs.AzureFileSystem(
                "account",
                account_key=key,
                blob_storage_authority=address,
                dfs_storage_authority=address,
                blob_storage_scheme="http",
                dfs_storage_scheme="http",
            )
            filesystem.create_dir("container")
            yield Folder(filesystem, "container/runs", "abfs://container@account/runs")
        finally:
            server.kill()


def test_it_works_with_a_warning(container):
    assert all([each() for each in operations(container)])
    container.write("long", LONG)
    assert container.read("long") == LONG
    assert "empties a blob on Azure" in unsupported_store(container)


def test_pyarrow_still_empties_a_blob_before_it_writes(container):
    container.write("run.json", b"old")
    with container.filesystem.open_output_stream(f"{container.path}/run.json"):
        assert container.read("run.json") == b""
