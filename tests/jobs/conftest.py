import contextlib
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def autoscaler_of_module():
    if sys.platform != "linux":
        pytest.skip("the autoscaler's local nodes are kept track of with Linux's prctl")
    from tests.jobs.autoscaler import Autoscaled

    with contextlib.closing(Autoscaled()) as cluster:
        cluster.wait_until_up()
        yield cluster


@pytest.fixture
def autoscaler(autoscaler_of_module):
    """The module's cluster. Jobs that a test leaves running are stopped."""
    yield autoscaler_of_module
    for job in autoscaler_of_module.call("/api/jobs/"):
        if job["submission_id"] and job["status"] in ("PENDING", "RUNNING"):
            autoscaler_of_module.call(f"/api/jobs/{job['submission_id']}/stop", "POST")


@pytest.fixture
def project(tmp_path):
    """A user's working folder."""
    return Path(shutil.copytree(Path(__file__).parent / "project", tmp_path / "project"))
