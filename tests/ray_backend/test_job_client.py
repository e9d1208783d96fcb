import asyncio
import io
import shutil
import socket
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.job_submission import JobStatus

from elastic.errors import ClusterError, ConfigError
from elastic.jobs.plan import plan_job
from elastic.ray_backend import job_client
from elastic.ray_backend.job_client import DEFAULT_ADDRESS, Jobs, exit_code, jobs_address

# Unless it is replaced, Ray misses the token before it tries the address.
HEADERS = "ray.dashboard.modules.dashboard_sdk.get_auth_headers_if_auth_enabled"


def test_an_argument_beats_the_environment(monkeypatch):
    monkeypatch.delenv("RAY_API_SERVER_ADDRESS", raising=False)
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:6379")
    assert jobs_address(None) == DEFAULT_ADDRESS
    monkeypatch.setenv("RAY_ADDRESS", "http://127.0.0.1:1/")
    assert jobs_address(None) == "http://127.0.0.1:1"
    assert jobs_address("127.0.0.1:2") == "http://127.0.0.1:2"


@pytest.mark.parametrize("address", ["auto", "ray://head", "http://", "head:x", "http://a:b@head"])
def test_what_is_not_a_dashboards_url(address):
    with pytest.raises(ConfigError, match="--address"):
        jobs_address(address)


@pytest.mark.parametrize("listens", [False, True], ids=["closed", "silent"])
def test_an_address_that_does_not_answer(monkeypatch, listens):
    monkeypatch.setattr(job_client, "ANSWER_S", 0.2)
    monkeypatch.setattr(HEADERS, lambda given: {})
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        if listens:
            port.listen()
        with pytest.raises(ClusterError, match="No Ray dashboard answers"):
            Jobs(f"http://127.0.0.1:{port.getsockname()[1]}")


def test_the_users_excludes_leave_this_package_whole(monkeypatch, tmp_path):
    shipped = set()

    def dashboard(self, method, endpoint, data=None, **_):
        if method == "PUT":
            shipped.update(zipfile.ZipFile(io.BytesIO(data)).namelist())
        answer = {"job_id": "job", "submission_id": "job"}
        return SimpleNamespace(
            status_code=404 if method == "GET" else 200, text="", json=lambda: answer
        )

    monkeypatch.setattr(job_client._Client, "_do_request", dashboard)
    monkeypatch.setattr(job_client._Client, "_check_connection_and_version", lambda *_, **__: None)
    monkeypatch.setattr(
        job_client._Client, "_check_connection_and_version_with_url", lambda *_, **__: 0
    )
    monkeypatch.setattr(HEADERS, lambda given: {})
    project = shutil.copytree(Path(__file__).parents[1] / "jobs/project", tmp_path / "project")
    monkeypatch.chdir(project)
    (project / "data").mkdir()
    (project / "data" / "big.csv").write_text("1")
    (project / "env.yaml").write_text("excludes: [data, 'pool*']")
    job = plan_job("line.yaml", ["run.storage_path=/runs"], runtime_env_file="env.yaml")
    Jobs(DEFAULT_ADDRESS).submit(job)
    assert {"tasks.py", "elastic/data/source.py", "elastic/ray_backend/pool.py"} <= shipped
    assert not [name for name in shipped if "big.csv" in name or name.endswith(".pyc")]


class Flaky:
    """Ray's client, for a job whose log connection breaks (None) or goes silent (...)."""

    def __init__(self, connections):
        self.connections = connections

    async def tail_job_logs(self, job_id):
        for text in self.connections.pop(0) if self.connections else [None]:
            if text is None:
                raise RuntimeError("WebSocket connection closed unexpectedly")
            if text is ...:
                await asyncio.Event().wait()
            yield text

    def get_job_info(self, job_id):
        status = JobStatus.RUNNING if self.connections else JobStatus.SUCCEEDED
        return SimpleNamespace(status=status)


def following(monkeypatch, connections):
    monkeypatch.setattr(job_client, "_Client", lambda address: Flaky(connections))
    monkeypatch.setattr(job_client.time, "sleep", lambda seconds: None)
    return Jobs(DEFAULT_ADDRESS)


def test_the_log_is_shown_once_across_lost_connections(monkeypatch):
    log = []
    jobs = following(monkeypatch, [["a\n", "b\n", None], ["a\n"], ["a\nb\nc\n", "d\n"]])
    assert jobs.follow("job", log.append).status == JobStatus.SUCCEEDED
    assert "".join(log) == "a\nb\nc\nd\n"


def test_a_connection_that_goes_silent_does_not_outlast_the_job(monkeypatch):
    monkeypatch.setattr(job_client, "ANSWER_S", 0.01)
    assert following(monkeypatch, [["a\n", ...]]).follow("job", print).status == "SUCCEEDED"


def test_a_lasting_outage_ends_the_following(monkeypatch):
    monkeypatch.setattr(job_client, "OUTAGE_S", 0.05)
    with pytest.raises(ClusterError, match="may still run"):
        following(monkeypatch, []).follow("job", print)


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [("SUCCEEDED", 0, 0), ("FAILED", 2, 2), ("FAILED", -9, 137), ("STOPPED", None, 1)],
)
def test_exit_codes(status, code, expected):
    assert exit_code(SimpleNamespace(status=JobStatus(status), driver_exit_code=code)) == expected
