"""Every way out of a run saves its last finished step, if a whole and consistent replica has it."""

import errno
import json
import signal
import sys
import threading
import time

import psutil
import pytest
import torch

from elastic import Callback, ClusterError, ElasticError, ElasticTrainer, TaskError
from elastic.coordinator.scaling import Scaling
from elastic.rundir.history import read_history
from elastic.rundir.storage import Folder
from tests.support.faults import Fault, Script, around_checkpoint_files, events, me, members, until
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, GATED_MESH, Noisy, Regression, Slow, Tokens

NAME = {"name": "run"}


@pytest.fixture
def shared_memory():
    return True


@pytest.fixture
def saved(tmp_path):
    """The steps of the run's checkpoints."""
    pattern = "run/checkpoints/*/manifest.json"
    return lambda: sorted(json.loads(p.read_text())["step"] for p in tmp_path.glob(pattern))


def state(tmp_path):
    return json.loads((tmp_path / "run/run.json").read_text())["state"]


class Raising:
    """`where` raises in step `at`, on the workers in `on`."""

    where, at, on = "", 0, range(9)

    def maybe(self, method):
        progress = self.progress
        is_due = (method, progress.step) == (self.where, self.at) and not progress.rehearsal
        if is_due and me() in self.on:
            raise ValueError(f"in {method}")

    def loss(self, model, batch):
        value = super().loss(model, batch)  # BatchNorm's statistics have moved by now
        self.maybe("loss" if self.progress.training else "eval loss")
        return value

    def after_update(self, model):
        self.maybe("after_update")

    def eval_metrics(self, outputs):
        self.maybe("eval_metrics")
        return {}


class Failing(Raising, Noisy):
    pass


class FailingShards(Raising, Tokens):
    pass


def resumed(fit, task, workers=1, train=GATED, **sections):
    task.where = ""
    return fit(task, workers, run=NAME, train=train, **sections)


@pytest.mark.parametrize(
    ("where", "at", "workers", "on", "step"),
    [
        ("loss", 7, 1, [0], 6),
        ("loss", 8, 3, [1], 7),
        ("eval loss", 6, 2, [1], 6),
        ("eval_metrics", 6, 2, [0, 1], 6),
        ("after_update", 7, 2, [0], 7),
    ],
)
def test_the_task_raises(fit, baseline, saved, tmp_path, where, at, workers, on, step):
    task = Failing(where=where, at=at, on=on)
    with pytest.raises(TaskError, match=f"ValueError: in {where}"):
        fit(task, workers, run=NAME, train=GATED)
    assert (saved(), state(tmp_path)) == ([step], "failed")
    assert len(read_history(Folder.at(tmp_path / "run"))) == step
    result = resumed(fit, task)
    assert_same_bits(result, baseline)
    assert result.history["eval_loss"] == baseline.history["eval_loss"]


@pytest.mark.parametrize(
    ("mesh", "workers", "where"),
    [
        ({"shard": 2}, 2, "loss"),
        pytest.param({"shard": 2}, 2, "eval loss", marks=pytest.mark.slow),
        ({"tensor": 2}, 2, "loss"),
    ],
)
def test_one_worker_of_a_mesh_raises(fit, undisturbed, saved, mesh, workers, where):
    task = FailingShards(where=where, at=6, on=[1])
    with pytest.raises(TaskError, match=f"in {where}"):
        fit(task, workers, run=NAME, train=GATED_MESH, mesh=mesh)
    assert saved() == [5 if where == "loss" else 6]
    assert_same_bits(
        resumed(fit, task, 2, GATED_MESH, mesh=mesh),
        undisturbed(Tokens(), 2, train=GATED_MESH, mesh=mesh),
    )


def test_a_local_run_saves_too(configure, fit, baseline, saved):
    config = configure(run=NAME | {"local": True}, train=GATED)
    with pytest.raises(TaskError, match="in loss"):
        ElasticTrainer(Failing(where="loss", at=6), config).fit()
    assert saved() == [5]
    assert_same_bits(resumed(fit, Failing()), baseline)


class Spoiling(Regression):
    def setup(self, device):
        around_checkpoint_files(after=lambda: time.sleep(0.1))  # the error comes in mid-write

    def loss(self, model, batch):
        if self.progress.step == 7 and not self.progress.rehearsal:
            with torch.no_grad():
                model[0].bias.zero_()
            raise ValueError("half-way")
        return super().loss(model, batch)


@pytest.mark.parametrize("task", [Failing(where="after_update", at=7), Spoiling()])
def test_a_state_that_is_no_steps_is_not_saved(fit, saved, task):
    with pytest.raises(TaskError):
        fit(task, 1, run=NAME, train=GATED, checkpoint={"every_steps": 4})
    assert saved() == [4]


def test_the_save_after_an_error_replaces_no_checkpoint(fit, saved):
    with pytest.raises(TaskError):
        task = Failing(where="loss", at=7)
        fit(task, run=NAME, train=GATED, checkpoint={"every_steps": 4, "keep": 1})
    assert saved() == [4, 6]


@pytest.mark.parametrize("local", [False, True])
def test_a_callback_exits(configure, saved, tmp_path, local):
    config = configure(run=NAME | {"local": local}, train=GATED)
    with pytest.raises(SystemExit, match="3"):
        LocalTrainer(Noisy(), config, [Script({6: lambda _: sys.exit(3)})]).fit()
    assert (saved(), state(tmp_path)) == ([6], "stopped")


def test_the_task_exits(fit, saved):
    with pytest.raises(TaskError, match="SystemExit"):
        fit(Noisy(faults=[Fault(0, 5, "load", sys.exit)]), run=NAME, train=GATED)
    assert saved() == [5]


def test_the_run_gives_up_after_too_many_failures(fit, saved):
    task = Noisy(faults=[Fault(1, 5, "compute")])
    with pytest.raises(ClusterError, match="Giving up"):
        fit(task, 2, run=NAME, train=GATED, faults={"max_failures": 0})
    assert saved() == [5]


def test_the_saver_dies_and_another_replica_saves(fit, saved):
    task = Failing(where="loss", at=6, on=[0], faults=[Fault(0, 5, "save")])
    with pytest.raises(TaskError, match="in loss"):
        fit(task, 2, run=NAME, train=GATED)
    assert saved() == [5]


def test_a_bug_in_the_coordinator(fit, saved, monkeypatch):
    monkeypatch.setattr(Scaling, "scale_on_request", lambda *_: 1 / 0)

    def ask(trainer):
        trainer.scale(1)
        until(lambda: trainer.status().state == "stopping")

    with pytest.raises(ElasticError, match=r"(?s)bug of ours.*ZeroDivisionError"):
        fit(Noisy(), 1, {4: ask}, run=NAME, train=GATED)
    assert saved() == [4]


def test_a_loader_process_dies_under_the_last_worker(fit, baseline):
    def kill_loader(trainer):
        (child,) = psutil.Process(members(trainer)[0].pid).children()
        child.kill()

    result = fit(Noisy(), 1, {4: kill_loader}, train=GATED | {"loader_workers": 1})
    assert "loader processes died" in events(result, "drain")[0].message
    assert not events(result, "rollback")
    assert_same_bits(result, baseline)


def test_a_signal_does_not_wait_for_a_callback_that_lags(configure, saved, capfd):
    class Slow(Callback):
        seen = 0

        def on_step(self, record):
            self.seen += 1
            if self.seen == 1:
                until(lambda: self.trainer.status().step > 700)
                signal.raise_signal(signal.SIGTERM)
            time.sleep(0.05)

    slow = Slow()
    config = configure(run=NAME, train={"steps": 10**6, "micro_batch_size": 20})
    with pytest.raises(SystemExit, match="143"):
        LocalTrainer(Regression(), config, [slow]).fit()
    assert slow.seen <= 21
    assert saved()[0] > 700
    assert f"did not see {saved()[0] - slow.seen} of the steps" in capfd.readouterr().err


def test_another_replica_makes_the_last_save_if_the_first_cannot(fit, baseline):
    def full():
        raise OSError(errno.ENOSPC, "No space left on device")

    class Cramped(Noisy):
        def setup(self, device):
            if me() == 0:
                around_checkpoint_files(before=full)

    result = fit(Cramped(), 2, train=GATED)
    assert "No space left" in events(result, "warning")[0].message
    assert result.events[-1].kind == "finish"
    assert_same_bits(result, baseline)


def test_a_signal_handler_of_the_users_raises(configure, saved):
    def ring(*_):
        raise TimeoutError("time is up")

    def alarm():
        main = threading.main_thread().ident
        until(lambda: trainer._session and trainer.status().step)
        until(lambda: sys._current_frames()[main].f_code.co_name == "serve_to_the_end")
        signal.pthread_kill(main, signal.SIGUSR1)

    trainer = LocalTrainer(Slow(), configure(run=NAME, train={"steps": 10**6}))
    before = signal.signal(signal.SIGUSR1, ring)
    try:
        threading.Thread(target=alarm).start()
        with pytest.raises(TimeoutError, match="time is up"):
            trainer.fit()
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert saved()
