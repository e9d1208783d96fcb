"""A tracker that fails or hangs costs a warning: no step of training, and in the end no row."""

import os
import socket
import subprocess
import sys
import threading

import pytest
import yaml

from elastic import ElasticTrainer, MLflow
from tests.support.faults import Script, events, until
from tests.support.tasks import Regression


@pytest.fixture
def train(configure):
    def train(steps, *callbacks):
        config = configure(
            run={"name": "a", "local": True},
            train={"steps": steps, "micro_batch_size": 20, "eval_every_steps": 2},
            control={"enabled": False},
        )
        return ElasticTrainer(Regression(), config, callbacks).fit()

    return train


@pytest.fixture
def silent_server():
    """The address of a port that takes connections, and never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield f"127.0.0.1:{server.getsockname()[1]}"


def test_a_store_that_fails_in_mid_batch_gets_each_value_once(train, stores, monkeypatch):
    from mlflow.store.tracking.file_store import FileStore

    monkeypatch.setattr("elastic.callbacks.sender._MOST_ROWS", 2)  # the rest from the history
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "s3cret")
    write = FileStore._log_run_metric
    failures = []
    is_back = threading.Event()

    def failing(store, info, metric):
        if (metric.key, metric.step) == ("lr", 2) and not is_back.is_set():
            failures.append(metric)
            raise OSError("Bearer s3cret is refused")
        write(store, info, metric)

    monkeypatch.setattr(FileStore, "_log_run_metric", failing)
    script = Script({2: lambda _: until(lambda: len(failures) >= 2), 8: lambda _: is_back.set()})
    result = train(10, stores[0].tracker(), script)
    (warning,) = events(result, "warning")
    assert (
        "Cannot send to MLflow (MlflowException: Bearer <redacted> is refused)" in warning.message
    )
    stores[0].runs()[0].assert_has(result.history)


def test_an_artifact_store_that_fails_does_not_hold_up_the_numbers(configure, stores, monkeypatch):
    class Talking(Regression):
        def eval_metrics(self, outputs):
            return {"say": "hello"}

    def refuse(*_):
        raise PermissionError("no access")

    monkeypatch.setattr("mlflow.MlflowClient.log_text", refuse)
    script = Script()
    config = configure(run={"local": True}, train={"steps": 2}, track=stores[0].keys)
    result = ElasticTrainer(Talking(), config, [script]).fit()
    stores[0].runs()[0].assert_has(result.history)
    (warning,) = [event for event in script.events if event.kind == "warning"]
    assert "has refused text (PermissionError: no access)" in warning.message


def test_a_silent_server_is_given_up_and_a_resume_sends_all(
    train, stores, silent_server, monkeypatch, capfd
):
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    script = Script()
    result = train(4, MLflow(f"http://me:s3cret@{silent_server}", timeout_s=0.3), script)
    assert len(result.history) == 4
    assert "MLflow may lack some of the steps up to 4" in script.events[-1].message
    assert "s3cret" not in "".join(capfd.readouterr())
    train(4, stores[0].tracker())
    stores[0].runs()[0].assert_has(result.history)


@pytest.mark.slow
@pytest.mark.parametrize("has_key", [False, True])
def test_the_command_ends_although_wandbs_server_is_silent(
    configure, silent_server, tmp_path, recent_wandb, has_key
):
    config = configure(
        task={"_target_": "tests.support.tasks.Slow"},
        run={"local": True},
        train={"steps": 30},
        track={"wandb_dir": str(tmp_path), "timeout_s": 1},
    )
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    variables = os.environ | {"WANDB_MODE": "online", "WANDB_BASE_URL": f"http://{silent_server}"}
    variables |= {"WANDB_API_KEY": "5ec2e7" + "0" * 34} if has_key else {}
    command = [sys.executable, "-m", "elastic", "train", tmp_path / "run.yaml"]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=80)
    said = done.stdout + done.stderr
    assert done.returncode == (0 if has_key else 2), said
    assert ("WandB may lack some of the steps up to 30" if has_key else "has no key") in said
    assert "5ec2e7" not in said
