"""A run on a real S3 server on loopback."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from elastic import ConfigError
from elastic.rundir import lease
from elastic.rundir.storage import Folder
from tests.support.faults import events, kill, settled
from tests.support.reference import assert_same_bits
from tests.support.s3 import Trouble, s3_bucket
from tests.support.tasks import GATED, Noisy


@pytest.fixture
def bucket():
    with s3_bucket() as uri:
        yield uri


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


def test_renewals_from_several_threads_never_overlap():
    """pyarrow reads by HEAD and then GET, and a write in between would tear the read."""
    trouble, methods = Trouble(), []
    with s3_bucket(trouble) as uri, ThreadPoolExecutor(4) as threads:
        held = lease.Lease(Folder.at(uri) / "run")
        trouble.rule = lambda request: methods.append(request.method)
        held.renew()
        one = list(methods)
        methods.clear()
        list(threads.map(lambda _: held.renew(), range(12)))
    assert methods == 12 * one
    assert not held.warnings


def test_a_coordinator_that_lives_on_stops_before_its_successor_writes(bucket, monkeypatch):
    run = Folder.at(bucket) / "leased"
    claim = lease.Claim(epoch=1, lasting=True)
    old, waits, written = lease.Lease(run, claim=claim), [], []
    new = lease.Lease(run, SimpleNamespace(wait=waits.append), replace(claim, epoch=2))
    assert sum(waits) > lease.LAPSE_S / 2
    monkeypatch.setattr(lease, "LAPSE_S", 0)  # as after that wait
    with pytest.raises(ConfigError, match="Another live run"):
        old.guarded(lambda: written.append("old"))
    late = json.loads(run.read("run.json")) | {"owner": "the old one", "epoch": 1}
    run.write("run.json", json.dumps(late).encode())
    new.guarded(lambda: written.append("new"))
    assert written == ["new"]


def test_a_run_and_its_joiner_sit_out_a_store_that_throttles(fit, undisturbed):
    trouble = Trouble(seed=1)

    def throttle(trainer):
        trouble.burst(7)  # longer than pyarrow's own retries
        trainer.cluster.resize(2)
        trainer.checkpoint()

    with s3_bucket(trouble) as uri:
        script = {4: [throttle, settled(2)]}
        result = fit(
            Noisy(), (1, 2), script, {"capacity": 1}, run={"storage_path": uri}, train=GATED
        )
        assert_same_bits(result, undisturbed(Noisy(), train=GATED))
    assert not events(result, "warning")


def test_a_fork_from_a_bucket_keeps_its_credentials_out(fit, bucket):
    source = fit(Noisy(), run={"name": "run", "storage_path": bucket}, train={"steps": 4})
    run = {"name": "fork", "storage_path": bucket, "fork_from": bucket.replace("?", "/run?")}
    result = fit(Noisy(), run=run, train={"steps": 6})
    assert result.history.slice(0, 4) == source.history
    assert result.metrics["step"] == 6
    folder = Folder.at(bucket) / "fork"
    files = ("config.yaml", "settings.yaml", "fork.json", "events.jsonl", "report.html")
    assert not any(b"hunter2" in folder.read(name) for name in files)
