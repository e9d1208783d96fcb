"""A run on a real S3 server on loopback."""

import json
import time
from types import SimpleNamespace

import pytest
from moto.server import ThreadedMotoServer
from pyarrow.fs import S3FileSystem

from elastic import ConfigError
from elastic.rundir import lease
from elastic.rundir.storage import Folder
from tests.support.faults import events, kill
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"endpoint_override": endpoint, "scheme": "http", "region": "us-east-1"}
    s3 = S3FileSystem(access_key="id", secret_key="hunter2", allow_bucket_creation=True, **options)
    s3.create_dir("bucket")
    yield "s3://id:hunter2@bucket/runs?" + "&".join(
        f"{key}={value}" for key, value in options.items()
    )
    s3.delete_dir_contents("bucket")  # moto keeps its buckets from server to server
    server.stop()


def test_save_roll_back_prune_and_resume(fit, undisturbed, bucket):
    sections = {
        "run": {"name": "run", "storage_path": bucket},
        "train": GATED,
        "checkpoint": {"keep": 1},
    }
    script = {4: [lambda t: t.checkpoint(), kill(0)], 8: lambda trainer: trainer.stop()}
    fit(Noisy(), 1, script, **sections)
    result = fit(Noisy(), 2, **sections)
    assert [event.step for event in events(result, "rollback") + events(result, "resume")] == [4, 8]
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))
    run = Folder.at(bucket) / "run"
    assert len((run / "checkpoints").names()) == 1
    assert result.path.startswith("s3://bucket/runs/run?")
    assert not any(
        b"hunter2" in run.read(name) for name in ("config.yaml", "events.jsonl", "report.html")
    )


def test_a_lease_without_locks_refuses_a_live_run_and_outlasts_a_dead_one(bucket):
    run = Folder.at(bucket) / "leased"
    first = lease.Lease(run)
    with pytest.raises(ConfigError, match="Another live run"):
        lease.Lease(run, abandoned=SimpleNamespace(wait=lambda seconds: first.renew()))
    with pytest.raises(InterruptedError):
        lease.Lease(run, abandoned=SimpleNamespace(wait=lambda seconds: True))
    stale = json.loads(run.read("run.json")) | {"heartbeat": time.time() - lease.LAPSE_S}
    run.write("run.json", json.dumps(stale).encode())
    lease.Lease(run)
    with pytest.raises(ConfigError, match="Another live run"):
        first.renew()


def test_a_fork_from_a_bucket_keeps_its_credentials_out(fit, bucket):
    source = fit(Noisy(), run={"name": "run", "storage_path": bucket}, train={"steps": 4})
    run = {"name": "fork", "storage_path": bucket, "fork_from": bucket.replace("?", "/run?")}
    result = fit(Noisy(), run=run, train={"steps": 6})
    assert result.history.slice(0, 4) == source.history
    assert result.metrics["step"] == 6
    folder = Folder.at(bucket) / "fork"
    files = ("config.yaml", "settings.yaml", "fork.json", "events.jsonl", "report.html")
    assert not any(b"hunter2" in folder.read(name) for name in files)
