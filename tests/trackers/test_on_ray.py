"""Real Tune sweeps, and the trackers of a detached run."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from ray import tune
from ray.tune.schedulers import ASHAScheduler

from elastic import Callback, ConfigError, ElasticTrainer, KeepBest, Loss, Tune, load_weights
from elastic.cli import main
from elastic.control.lookup import state_of
from elastic.rundir.history import read_events, read_history
from elastic.rundir.storage import Folder
from tests.support.drivers import cluster_variables, leftovers, start_driver
from tests.support.faults import until
from tests.support.tasks import Regression, Slow

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("ray_cluster")]
TRAIN = {"steps": 16, "global_batch_size": 20, "micro_batch_size": 10, "eval_every_steps": 4}


def sweep(tmp_path, trial, resources, values=(0,), failures=None, **options):
    return tune.Tuner(
        tune.with_resources(trial, resources),
        param_space={"value": tune.grid_search(list(values))},
        tune_config=tune.TuneConfig(max_concurrent_trials=1, **options),
        run_config=tune.RunConfig(
            storage_path=str(tmp_path / "tune"), failure_config=failures, verbose=0
        ),
    ).fit()


def test_a_sweep_stops_its_bad_trial_which_saves(tmp_path, stores, fit):
    config = {"train": TRAIN, "scaling": {"min_workers": 2}, "track": {"tune": True}}
    config["track"] |= stores[0].keys

    def trial(chosen):
        ElasticTrainer(Regression(lr=chosen["value"]), config, [KeepBest()]).fit()

    asha = ASHAScheduler("step", "eval_loss", "min", max_t=16, grace_period=8, reduction_factor=2)
    results = sweep(tmp_path, trial, Tune.resources(config), [0.02, 1e-6], scheduler=asha)
    assert not results.errors
    tracked = {run.name: run for run in stores[0].runs()}
    for result, state, steps in zip(results, ["finished", "stopped"], [16, 8], strict=True):
        run = Folder.at(result.metrics["run_path"])
        assert Path(run.path) == Path(result.path, "runs", result.metrics["trial_id"])
        assert json.loads(run.read("run.json"))["state"] == state
        assert list(result.metrics_dataframe["step"]) == list(range(4, steps + 1, 4))
        assert [e.step for e in read_events(run) if e.kind == "checkpoint"][-1] == steps
        assert result.metrics["workers"] == 2
        assert tracked[run.name].state == state
        tracked[run.name].assert_has(read_history(run))
        calm = fit(Regression(lr=result.config["value"]), train=TRAIN | {"steps": steps})
        weights = load_weights(str(run))
        assert all(value.equal(weights[key]) for key, value in calm.state_dict().items())
    until(lambda: not leftovers(), "the sweep to leave nothing", 60)


@pytest.mark.parametrize("bundles", [[{"CPU": 6}], [{"CPU": 1}, {"CPU": 1}]])
def test_a_trial_without_room_says_how_to_give_it(tmp_path, configure, bundles):
    config = configure(2)

    def trial(_):
        ElasticTrainer(Regression(), config).fit()

    (error,) = sweep(tmp_path, trial, tune.PlacementGroupFactory(bundles)).errors
    assert f"room for {len(bundles) - 1} of the 2 workers" in str(error)
    assert "Tune.resources(config)" in str(error)


def test_local_trials_report_steps_and_are_warned_of_a_shared_folder(tmp_path, configure):
    class Unscored(Regression):
        def eval_dataset(self):
            return None

        def loss(self, model, batch):
            return Loss(super().loss(model, batch), metrics={"done": 1.0})

    config = configure(run={"local": True})

    def trial(chosen):
        settings = config | {"train": config["train"] | {"steps": chosen["value"]}}
        ElasticTrainer(Unscored(), settings, [Tune(every_steps=2)]).fit()

    first, second = sweep(tmp_path, trial, Tune.resources(config), [5, 8])
    assert list(first.metrics_dataframe["step"]) == [2, 4, 5]
    assert list(second.metrics_dataframe["step"]) == [6, 8]
    assert first.metrics["task/done"] == 1
    warnings = [
        e.message for e in read_events(Folder.at(tmp_path / "run-0")) if e.kind == "warning"
    ]
    assert len([warning for warning in warnings if "another trial's run" in warning]) == 1


def test_each_fit_of_a_trial_is_a_run_that_a_retry_resumes(tmp_path):
    config = {"train": TRAIN, "run": {"local": True}, "track": {"tune": True}}

    def trial(_):
        for lr in (0.02, 0.001):
            ElasticTrainer(Regression(lr=lr), config).fit()
        if not (tmp_path / "tried").exists():
            (tmp_path / "tried").touch()
            raise RuntimeError("The first try fails.")

    retry = tune.FailureConfig(max_failures=1)
    (result,) = sweep(tmp_path, trial, Tune.resources(config), failures=retry)
    assert not result.error
    runs = [Folder.at(each) for each in sorted(Path(result.path, "runs").iterdir())]
    trial_id = result.metrics["trial_id"]
    assert [run.name for run in runs] == [trial_id, f"{trial_id}-2"]
    for run in runs:
        kinds = [event.kind for event in read_events(run)]
        assert [each for each in kinds if each in ("start", "resume", "warning")] == [
            "start",
            "resume",
        ]


def test_a_store_in_a_trials_working_folder_is_an_error(tmp_path, stores):
    config = {"train": TRAIN, "run": {"local": True}}

    def trial(_):
        for track in ({"mlflow": True}, {"wandb_mode": "offline"}):
            try:
                ElasticTrainer(Regression(), config | {"track": track}).fit()
            except ConfigError as error:
                assert "Tune trial's working folder" in str(error)
            else:  # pytest's own failure is no Exception, and would not reach Tune
                raise AssertionError(track)
        lasting = stores[0].keys | stores[1].keys | {"tune": True}
        ElasticTrainer(Regression(), config | {"track": lasting}).fit()

    assert not sweep(tmp_path, trial, Tune.resources(config)).errors
    assert [store.runs()[0].state for store in stores] == ["finished"] * 2


def test_trackers_do_not_hold_a_detached_run_and_attach_feeds_them(tmp_path, configure, stores):
    config = configure(
        run={"detached": True},
        train={"steps": 10**6, "micro_batch_size": 10, "eval_every_steps": 5},
        track=stores[0].keys | stores[1].keys,
    )
    run = Folder.at(tmp_path / "run-0")

    def tracked():
        found = stores[0].folder.glob("*/*/metrics/workers")
        return sum(len(file.read_text().splitlines()) for file in found)

    def trains_on():
        step = max(tracked(), len(read_history(run)))
        until(lambda: len(read_history(run)) > step + 20, "steps without a driver", every_s=0.2)

    driver = start_driver(Slow(), config, Callback())
    try:
        until(tracked, "the first steps")
        driver.kill()
        trains_on()
        step = len(read_history(run))
        command = [sys.executable, "-m", "elastic", "attach", str(run)]
        variables = os.environ | cluster_variables()
        with subprocess.Popen(command, env=variables, stdout=subprocess.DEVNULL) as attached:
            try:
                until(lambda: tracked() > step, "the steps that no driver saw")
            finally:
                attached.terminate()
        assert [store.runs()[0].state for store in stores] == ["running"] * 2
        trains_on()
    finally:
        driver.kill()
        main(["stop", str(run)])
    until(lambda: state_of(run) == "stopped" and not leftovers(), "the end")
    assert main(["attach", str(run)]) == 0
    for store in stores:
        (each,) = store.runs()
        each.assert_has(read_history(run))
        assert each.state == "stopped"
