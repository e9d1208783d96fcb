import contextlib
import shutil
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def autoscaler_of_session():
    if sys.platform != "linux":
        pytest.skip("the autoscaler's local nodes are kept track of with Linux's prctl")
    from tests.jobs.autoscaler import Autoscaled

    # A raylet gives up on an agent that is slow to start, as one is on a very busy machine.
    for _ in range(3):
        with contextlib.closing(Autoscaled()) as cluster:
            if not (failure := cluster.failure_to_start()):
                yield cluster
                return
    pytest.fail(failure)


@pytest.fixture
def autoscaler(autoscaler_of_session):
    yield autoscaler_of_session
    for job in autoscaler_of_session.call("/api/jobs/"):
        if job["submission_id"] and job["status"] in ("PENDING", "RUNNING"):
            autoscaler_of_session.call(f"/api/jobs/{job['submission_id']}/stop", "POST")


@pytest.fixture
def project(tmp_path):
    """A user's working folder."""
    return Path(shutil.copytree(Path(__file__).parent / "project", tmp_path / "project"))
