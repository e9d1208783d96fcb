"""A run on a Ray cluster whose driver dies, with and without `run.detached`."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import ray
from ray import tune

from elastic import Callback, ConfigError, ElasticTrainer, load_weights
from elastic.cli import main
from elastic.control.client import Client
from elastic.control.lookup import look_up, state_of
from elastic.ray_backend.launches import RayLaunch
from elastic.rundir.history import read_events, read_history
from elastic.rundir.storage import Folder
from tests.support.drivers import Log, actors, cluster_variables, leftovers, start_driver
from tests.support.faults import until
from tests.support.tasks import Slow

pytestmark = pytest.mark.usefixtures("ray_cluster")
ENDLESS = {"steps": 10**6, "micro_batch_size": 10}


class Run:
    def __init__(self, config, tmp_path):
        self.config, self.drivers = config, []
        self.folder = Folder.at(tmp_path / config["run"]["name"])
        self.log = Log(tmp_path / "log")

    def drive(self, task=None, log=None, **sections):
        config = self.config | {k: self.config.get(k, {}) | v for k, v in sections.items()}
        self.drivers.append(start_driver(task or Slow(), config, log or self.log))
        return self.drivers[-1]

    def when(self, condition, what):
        def check():
            if self.folder.exists("run.json"):
                status = look_up(Client(self.folder))
                return hasattr(status, "workers") and condition(status) and status

        return until(check, what, every_s=0.1)

    def goes_on(self, steps=3):
        step = self.when(lambda status: status.step, "a step").step
        return self.when(lambda status: status.step >= step + steps, "more steps")

    def kinds(self):
        return [event.kind for event in read_events(self.folder)]

    def assert_whole(self, fit):
        """Its history has every step, and its weights are an undisturbed run's."""
        steps = read_history(self.folder)["step"].to_pylist()
        assert steps == list(range(1, len(steps) + 1))
        calm = fit(Slow(pace_s=0), train=self.config["train"] | {"steps": len(steps)})
        weights = load_weights(str(self.folder))
        assert all(value.equal(weights[key]) for key, value in calm.state_dict().items())
        return len(steps)


@pytest.fixture
def start(configure, tmp_path):
    runs = []

    def start(workers=1, **sections):
        runs.append(Run(configure(workers, **{"train": ENDLESS} | sections), tmp_path))
        return runs[-1]

    yield start
    for driver in (driver for run in runs for driver in run.drivers):
        driver.kill()
    try:
        until(lambda: not leftovers(), "the run to leave nothing", 60)
    finally:
        for run in runs:
            if run.folder.exists("run.json"):
                RayLaunch(json.loads(run.folder.read("run.json"))["fit"]).destroy()


def kill(*processes):
    for process in processes:
        os.kill(process.pid, signal.SIGKILL)


def test_without_its_driver_and_coordinator_a_run_saves_and_a_resume_waits_for_that(start, fit):
    run = start()
    driver = run.drive()
    step = run.goes_on().step
    other = Log(run.log.path.with_name("other"))
    run.drive(log=other).join(120)
    assert "ConfigError: Another live run" in other.read()[-1]

    kill(driver, *actors("ElasticCoordinator"))
    resumed = run.drive()
    run.when(lambda _: "resume" in run.log.read(), "the resume")
    run.goes_on()
    kill(resumed)
    until(lambda: state_of(run.folder) == "stopped", "the end", 60)

    events = read_events(run.folder)
    ends = [event for event in events if event.kind in ("driver", "checkpoint", "stop", "resume")]
    kinds = ["driver", "checkpoint", "stop", "resume", "driver", "checkpoint", "stop"]
    assert [event.kind for event in ends] == kinds
    assert step <= ends[1].step == ends[3].step
    assert run.assert_whole(fit) == ends[-1].step


def test_a_detached_run_trains_on_and_is_picked_up(start, fit, tmp_path):
    run = start((1, 2), run={"detached": True}, faults={"silence_timeout_s": 5})
    first = run.drive()
    before = run.when(lambda s: [w.state for w in s.workers] == ["training"] * 2, "two workers")
    kill(first)
    run.goes_on()
    kill(*actors("ElasticCoordinator"))
    assert main(["scale", str(run.folder), "1"]) == 0
    run.when(lambda status: len(status.workers) == 1, "one worker")

    other = Log(tmp_path / "other")
    run.drive(log=other, train={"clip_norm": 2}).join(120)
    assert "with train.clip_norm set to None and not 2" in other.read()[-1]

    second = run.drive()
    step = run.goes_on().step
    until(lambda: step in run.log.steps(), "the rows that no driver saw")
    (frozen,) = actors("ElasticCoordinator")
    frozen.suspend()
    until(lambda: run.log.read().count("coordinator") == 2, "its driver to replace it")
    os.kill(second.pid, signal.SIGTERM)
    second.join(60)
    assert second.exitcode == 143
    assert set(run.log.steps()) == set(range(1, run.log.steps()[-1] + 1))

    command = [sys.executable, "-m", "elastic", "attach", str(run.folder)]
    variables = os.environ | cluster_variables()
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as third:
        assert "Attached to" in third.stdout.readline()
        assert run.goes_on().workers[0].pid == before.workers[0].pid
        assert main(["stop", str(run.folder)]) == 0
        output = third.stdout.read()
    assert third.returncode == 0
    assert "callbacks do not run here: Log" in output
    assert f"Stopped at step {run.assert_whole(fit)}" in output
    assert not {"death", "eviction", "rollback", "resume"} & set(run.kinds())
    assert main(["attach", str(run.folder)]) == 0


def test_callbacks_hold_a_detached_run_and_its_workers_revive_its_coordinator(start, fit):
    train = ENDLESS | {"eval_every_steps": 5}
    run = start(run={"detached": True}, train=train, faults={"silence_timeout_s": 2})
    first = run.drive()
    run.goes_on()
    kill(first)
    held = run.when(lambda status: "(Log) must see the evaluation" in status.waiting_for, "a hold")
    assert (held.state, held.step % 5) == ("waiting", 0)

    fit_id = json.loads(run.folder.read("run.json"))["fit"]
    (old,) = actors("ElasticCoordinator")
    ray.kill(RayLaunch(fit_id).actor("coordinator"))  # for good, as far as Ray is concerned
    until(lambda: [p for p in actors("ElasticCoordinator") if p != old], "a new coordinator")
    assert run.when(lambda status: status.waiting_for, "the hold").step == held.step

    second = run.drive()
    run.goes_on()
    assert main(["stop", str(run.folder)]) == 0
    second.join(60)
    assert second.exitcode == 0
    assert set(run.log.steps()) == set(range(1, run.assert_whole(fit) + 1))


def test_an_embedded_ray_cannot_detach(configure):
    config = configure(run={"detached": True})
    with pytest.raises(ConfigError, match=r"embedded Ray ends with it.*RAY_ADDRESS"):
        ElasticTrainer(Slow(), config).fit()
    assert not Path(config["run"]["storage_path"], config["run"]["name"]).exists()


@pytest.mark.parametrize("reserves", [False, True])
@pytest.mark.slow
def test_a_trial_that_tune_stops_is_saved(start, tmp_path, reserves):
    """With a callback of the user's own, and workers inside the trial's group or outside it."""
    run = start(train=ENDLESS | {"eval_every_steps": 5})
    config = run.config

    class Report(Callback):
        def on_step(self, record):
            if "eval_loss" in record:
                tune.report({"step": record["step"]})

    def trial(_):
        ElasticTrainer(Slow(), config, [Report()]).fit()

    resources = tune.PlacementGroupFactory([{"CPU": 1}] + [{"CPU": 5}] * reserves)
    options = tune.RunConfig(storage_path=str(tmp_path / "tune"), stop={"step": 10}, verbose=0)
    tune.Tuner(tune.with_resources(trial, resources), run_config=options).fit()
    until(lambda: state_of(run.folder) != "running", "the end", 60)
    saves = [event.step for event in read_events(run.folder) if event.kind == "checkpoint"]
    assert (state_of(run.folder), saves) == ("stopped", [10])
