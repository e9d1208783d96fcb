"""The stores that MLflow's users have: its default database, and a server that may go down."""

import contextlib
import math
import os
import signal
import socket
import sqlite3
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from elastic import ConfigError, ElasticTrainer, Loss, MLflow
from tests.support.faults import Script, events, until
from tests.support.tasks import Regression
from tests.support.trackers import MLflowStore

pytestmark = pytest.mark.slow


class Diverged(Regression):
    def loss(self, model, batch):
        return Loss(super().loss(model, batch), metrics={"nan": math.nan, "acc@1": 0.5})

    def eval_metrics(self, outputs):
        return {"say": "hello"}


@pytest.fixture
def train(configure):
    def train(steps, track, *callbacks):
        keys = {"steps": steps, "micro_batch_size": 20, "eval_every_steps": 2}
        config = configure(run={"name": "a", "local": True}, train=keys, track=track)
        return ElasticTrainer(Diverged(), config, callbacks).fit()

    return train


@contextlib.contextmanager
def server(folder, port):
    command = [sys.executable, "-m", "mlflow", "server", "--workers=1", f"--port={port}"]
    command += ["--host=127.0.0.1", f"--backend-store-uri=sqlite:///{folder}/served.db"]
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}

    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=folder, env=variables, start_new_session=True) as process:
        try:
            until(is_up, "MLflow's server", 120)
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_the_default_database_takes_a_run_and_its_resume(train, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(3, {"mlflow": True})
    result = train(6, {"mlflow": True})
    assert events(result, "warning") == []
    (run,) = MLflowStore(tmp_path, f"sqlite:///{tmp_path}/mlflow.db").runs()
    run.assert_has(result.history)
    assert [math.isnan(value) for _, value in run.curves["nan"]] == [True] * 6


def test_drivers_that_start_together_take_turns_to_make_a_database(tmp_path, monkeypatch):
    both = threading.Barrier(2)
    met = []

    def migrating(uri):
        with contextlib.suppress(threading.BrokenBarrierError):
            met.append(both.wait(timeout=1))

    monkeypatch.setattr("mlflow.MlflowClient", migrating)
    trackers = [MLflow(f"sqlite:///{tmp_path}/new/shared.db") for _ in range(2)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(MLflow._check, trackers))
    assert met == []


def test_a_database_file_that_is_broken_is_an_error(train, tmp_path):
    with contextlib.closing(sqlite3.connect(tmp_path / "half.db")) as half_made:
        half_made.execute("create table _alembic_tmp_experiments (id integer)")
    with pytest.raises(ConfigError, match=r"cannot use its store.*already exists"):
        train(1, {"mlflow_uri": f"sqlite:///{tmp_path}/half.db"})


def test_a_server_that_dies_and_comes_back_gets_each_step_once(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    store = MLflowStore(tmp_path, f"http://127.0.0.1:{port}")
    tracker = store.tracker()
    with contextlib.ExitStack() as up:

        def start(_=None):
            up.enter_context(server(tmp_path, port))

        def die(_):
            until(lambda: (mark := tracker._sender._mark) and mark.step == 2, "two steps")
            up.close()

        def failed(_):
            until(lambda: tracker._sender._trouble, "the outage")

        start()
        result = train(8, {}, tracker, Script({2: die, 4: [failed, start]}))
        (warning,) = events(result, "warning")
        assert "Cannot send to MLflow" in warning.message
        (run,) = store.runs()
        run.assert_has(result.history)
        assert run.state == "finished"
    assert len(list(tmp_path.glob("mlartifacts/**/eval_say/*.txt"))) == 4
