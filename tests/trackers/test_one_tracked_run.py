"""One tracked run for one of ours, with each step once, whatever happens to it."""

import os
import shutil
import signal
import subprocess
import sys

import pytest
import yaml

from elastic import Callback, ElasticTrainer, TaskError
from elastic.rundir.history import read_history
from elastic.rundir.storage import Folder
from tests.support.faults import Script, events, kill, saved, until
from tests.support.local import LocalTrainer
from tests.support.tasks import GATED, Regression


@pytest.fixture
def train(configure, stores):
    """`train(steps, ...)`: a local run, whose config names both trackers."""

    def train(steps, name="a", callbacks=(), task=None, run=None, track=None, **keys):
        config = configure(
            run={"name": name, "local": True} | (run or {}),
            train={"steps": steps, "micro_batch_size": 20, "eval_every_steps": 2} | keys,
            track=stores[0].keys | stores[1].keys | (track or {}),
            control={"enabled": False},
        )
        return ElasticTrainer(task or Regression(), config, callbacks).fit()

    return train


def sent(trackers, step):
    """An action: wait until the trackers have that step."""

    def has(tracker):
        return (mark := tracker._sender._mark) and mark.step >= step

    return lambda _: until(lambda: all(map(has, trackers)), "the trackers")


def test_a_rollback_doubles_no_step(configure, stores):
    trackers = [store.tracker() for store in stores]
    script = Script({6: [saved(4), sent(trackers, 6), kill(0)]})
    config = configure(train=GATED | {"steps": 8}, checkpoint={"every_steps": 4})
    result = LocalTrainer(Regression(), config, [*trackers, script]).fit()
    assert script.steps == [1, 2, 3, 4, 5, 6, 5, 6, 7, 8]
    assert events(result, "warning") == []
    for store in stores:
        (run,) = store.runs()
        run.assert_has(result.history)
        assert (run.name, run.state) == ("run-0", "finished")


def test_a_resume_goes_on_and_a_fork_or_a_new_start_is_another_run(train, stores):
    train(2, track={"mlflow": False, "wandb": False})
    assert [store.runs() for store in stores] == [[], []]
    train(8, callbacks=[Script({4: lambda trainer: trainer.stop()})])
    assert [run.state for store in stores for run in store.runs()] == ["stopped"] * 2
    first = train(6, track={"name": "renamed", "tags": {"team": "x"}})
    fork = train(8, name="b", run={"fork_from": first.path})
    shutil.rmtree(first.path)
    anew = train(2, task=Regression(lr=0.5))
    for store in stores:
        runs = store.runs()
        assert [run.name for run in runs] == ["renamed", "b", "a"]
        for run, result in zip(runs, [first, fork, anew], strict=True):
            run.assert_has(result.history)
    data = stores[0].raw()[0].data
    assert (data.params["train.steps"], data.tags["now.train.steps"]) == ("8", "6")
    assert data.tags["team"] == "x"


def test_steps_that_repeat_with_other_values_are_warned_of(train, stores):
    train(2)
    shutil.rmtree(f"{train(4).checkpoint.path}")
    trackers = [store.tracker() for store in stores]
    script = Script({6: sent(trackers, 6)})
    result = train(8, callbacks=[*trackers, script], lr_scale=3)
    warnings = [e.message for e in events(result, "warning") if "Step 4 has repeated" in e.message]
    assert sorted(warning.split(". ")[1].split()[0] for warning in warnings) == ["MLflow", "WandB"]
    for store in stores:  # the callbacks stand in for the config's trackers
        assert [step for step, _ in store.runs()[0].curves["loss"]] == list(range(1, 9))


class Failing(Regression):
    def loss(self, model, batch):
        assert self.progress.step < 4
        return super().loss(model, batch)


def test_a_failed_run_shows_as_failed(train, stores, tmp_path):
    with pytest.raises(TaskError):
        train(8, task=Failing())
    for store in stores:
        (run,) = store.runs()
        assert (run.state, len(run.curves["loss"])) == ("failed", 3)
    assert stores[0].raw()[0].info.status == "FAILED"


def test_steps_after_another_callbacks_error_come_from_the_history(train, stores, tmp_path):
    class Raising(Callback):
        def on_step(self, record):
            raise KeyError

    with pytest.raises(KeyError):
        train(8, callbacks=[Raising()])
    history = read_history(Folder.at(tmp_path / "a"))
    assert len(history) >= 1
    for store in stores:
        store.runs()[0].assert_has(history)


@pytest.mark.slow
def test_a_killed_command_and_its_resume_leave_each_step_once(configure, stores, tmp_path):
    """The trackers are ahead of the checkpoint, and W&B's file has lost its end."""
    config = configure(
        task={"_target_": "tests.support.tasks.Slow", "pace_s": 0.005},
        run={"local": True},
        train={"steps": 10**6, "micro_batch_size": 20},
        checkpoint={"every_steps": 100},
        track=stores[0].keys | stores[1].keys,
    )
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(config))
    command = [sys.executable, "-m", "elastic", "train", tmp_path / "run.yaml"]

    def has_a_block():
        return any(file.stat().st_size > 100_000 for file in tmp_path.glob("wandb/*/*/*.wandb"))

    with subprocess.Popen(command, env=os.environ, stdout=subprocess.DEVNULL) as process:
        try:
            until(has_a_block, "W&B to write")
        finally:
            process.send_signal(signal.SIGKILL)
    reached = [store.runs()[0].curves["loss"][-1][0] for store in stores]
    subprocess.run([*command, f"train.steps={max(reached) + 400}"], check=True)
    for store in stores:
        (run,) = store.runs()
        run.assert_has(read_history(Folder.at(tmp_path / "run-0")))
