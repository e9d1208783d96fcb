"""Odd names, text, secrets, missing libraries and settings that cannot work."""

import math
import subprocess
import sys
from pathlib import Path

import pytest

from elastic import ConfigError, ElasticTrainer, Loss, MLflow, Tune, WandB
from elastic.config import load_config
from tests.support.faults import events
from tests.support.tasks import Regression
from tests.support.trackers import MLflowStore

ODD = ["acc@1", "acc#1", "loss/aux", "a/b", "../up", "_step", "日本語" * 50, "line\nbreak", "."]


class Odd(Regression):
    def __init__(self, hf_token):
        self.hf_token = hf_token

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        metrics = {name: float(number) for number, name in enumerate(ODD)}
        return Loss(loss, metrics=metrics | {"nan": math.nan}, outputs={"x": batch[1]})

    def eval_metrics(self, outputs):
        return {"say": f"<b>\x1b step {self.progress.step}"}


def local(configure, **sections):
    train = {"steps": 2, "micro_batch_size": 20}
    return configure(run={"local": True}, train=train, control={"enabled": False}, **sections)


def test_every_metric_arrives_and_no_secret(configure, stores, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["train.py", "--password=s3cret-argument"])
    tags = {"api_key": "s3cret-tag", "data": "s3://me:s3cret-uri@bucket", "odd@": "1"}
    config = local(configure, track=stores[0].keys | stores[1].keys | {"tags": tags})
    result = ElasticTrainer(Odd("s3cret-token"), config).fit()
    assert events(result, "warning") == []
    for store in stores:
        (run,) = store.runs()
        run.assert_has(result.history)
        assert run.curves["a/b"] == [(1, 3), (2, 3)]
        assert math.isnan(run.curves["nan"][0][1])
        for number in range(2, len(ODD)):
            curve = [(1, pytest.approx(number)), (2, pytest.approx(number))]
            assert list(run.curves.values()).count(curve) == 1, ODD[number]
        assert len([name for name in run.curves if name.startswith("acc")]) == 2
    (text,) = stores[0].folder.glob("*/*/artifacts/text/eval_say/step-00000002.txt")
    assert text.read_text() == "<b>\x1b step 2"
    assert stores[1].runs()[0].curves["eval_say"] == [(2, "<b>\\x1b step 2")]
    assert stores[0].raw()[0].data.params["task.hf_token"] == "<redacted>"
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [path for path in files if b"s3cret" in path.read_bytes()] == []
    assert "s3cret" not in "".join(capfd.readouterr())


def test_no_library_is_imported_until_its_tracker_is_made():
    code = "import sys, elastic.driver.tracking; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"mlflow", "wandb", "ray"} & set(imported) == set()


@pytest.mark.parametrize("library", ["mlflow", "wandb"])
def test_a_missing_library_is_named_before_anything_starts(configure, monkeypatch, library):
    monkeypatch.setitem(sys.modules, library, None)
    config = local(configure, track={library: True})
    trainer = ElasticTrainer(Regression(), config)
    with pytest.raises(ConfigError, match=rf"pip install 'elastic-trainer\[{library}\]'"):
        trainer.fit()
    assert list(Path(config["run"]["storage_path"]).iterdir()) == []


def test_an_old_wandb_is_named(configure, monkeypatch):
    monkeypatch.setattr("wandb.__version__", "0.19.11")
    with pytest.raises(ConfigError, match=r"needs wandb 0\.32 or later, and this is 0\.19\.11"):
        ElasticTrainer(Regression(), local(configure, track={"wandb": True})).fit()


@pytest.mark.parametrize(
    ("track", "problem"),
    [
        ({"mlflow_uri": "htp://me:s3cret@127.0.0.1"}, "MLflow cannot use its store.*htp://.*127"),
        ({"wandb_mode": "offline", "project": "a/b"}, "WandB cannot use its settings.*a/b"),
        ({"tune": True}, "only inside the function of a Ray Tune trial"),
        ({"project": "mine"}, "track.project is given without a tracker"),
        ({"wandb_mode": "dry"}, "track.wandb_mode must be online or offline"),
        ({"uri": "x"}, "Did you mean track.mlflow_uri"),
    ],
)
def test_settings_that_cannot_work_are_an_error(configure, recent_wandb, track, problem):
    config = local(configure, track=track)
    with pytest.raises(ConfigError, match=problem) as caught:
        ElasticTrainer(Regression(), config).fit()
    assert "s3cret" not in str(caught.value)
    assert list(Path(config["run"]["storage_path"]).iterdir()) == []


@pytest.mark.parametrize(
    ("kind", "key", "value"),
    [
        (MLflow, "tags", ["a"]),
        (MLflow, "timeout_s", 0),
        (WandB, "mode", 1),
        (Tune, "every_steps", 0),
    ],
)
def test_a_wrong_argument_is_named(kind, key, value):
    with pytest.raises(ConfigError, match=f"{kind.__name__}: {key} is"):
        kind(**{key: value})


def test_a_trackers_own_key_switches_it_on_unless_it_is_switched_off(configure):
    def used(*overrides):
        track = load_config(configure(), overrides).track
        return track.uses_mlflow, track.uses_wandb

    assert used() == (False, False)
    assert used("track.mlflow_uri=x") == used("track.mlflow=true") == (True, False)
    assert used("track.wandb_group=x", "track.mlflow_uri=x", "track.mlflow=no") == (False, True)


@pytest.mark.slow
def test_the_experiment_that_mlflow_was_told_of_takes_the_run(configure, stores, monkeypatch):
    experiment = stores[0].client().create_experiment("mine")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", experiment)  # as mlflow.set_experiment() does
    ElasticTrainer(Regression(), local(configure, track=stores[0].keys)).fit()
    assert [run.info.experiment_id for run in stores[0].raw()] == [experiment]


def test_a_folder_that_wandb_cannot_write_is_an_error(configure, recent_wandb, tmp_path):
    (tmp_path / "file").touch()
    track = {"wandb_mode": "offline", "wandb_dir": str(tmp_path / "file" / "below")}
    with pytest.raises(ConfigError, match=r"WandB cannot write to .*below"):
        ElasticTrainer(Regression(), configure(run={"local": True}, track=track)).fit()


@pytest.mark.slow
def test_a_trials_resources_need_no_batch_size():
    config = {"train": {"epochs": 1}, "scaling": {"max_workers": 2, "use_gpu": False}}
    assert Tune.resources(config).required_resources == {"CPU": 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text_gpt", "chat"])
def test_a_trials_resources_need_no_task(name):
    assert Tune.resources(name).required_resources["CPU"] == 2


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["file://", "sqlite:///"])
def test_an_experiment_that_takes_no_runs_is_an_error(configure, tmp_path, monkeypatch, scheme):
    store = MLflowStore(tmp_path, f"{scheme}{tmp_path}/store")
    monkeypatch.chdir(tmp_path)
    store.client().delete_experiment(deleted := store.client().create_experiment("elastic"))
    config = local(configure, track=store.keys)
    for chosen, problem in [("", "'elastic' is deleted"), (deleted, "is deleted"), ("77", "id 77")]:
        monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", chosen)
        with pytest.raises(ConfigError, match=rf"{problem}.*track\.project"):
            ElasticTrainer(Regression(), config).fit()
    assert list(tmp_path.rglob("run.json")) == []


@pytest.mark.slow
def test_wandbs_own_choice_of_a_folder_is_checked_too(configure, stores, tmp_path, monkeypatch):
    import wandb

    wandb.teardown()  # it reads its variables once
    (tmp_path / "file").touch()
    monkeypatch.setenv("WANDB_DIR", str(tmp_path / "file" / "below"))
    try:
        with pytest.raises(ConfigError, match=r"WandB cannot write to .*below"):
            ElasticTrainer(Regression(), local(configure, track={"wandb": True})).fit()
    finally:
        wandb.teardown()


@pytest.mark.slow
@pytest.mark.parametrize(
    "track",
    [
        {"mlflow": True},
        {"mlflow_uri": "sqlite:///mlflow.db?timeout=9"},
        {"mlflow_uri": "mlruns"},
        {"mlflow_uri": "file:mlruns"},
        {"wandb_mode": "offline", "wandb_dir": "logs"},
    ],
)
def test_a_store_in_a_jobs_working_folder_is_an_error(configure, tmp_path, monkeypatch, track):
    (folder := tmp_path / "runtime_resources" / "working_dir_files").mkdir(parents=True)
    monkeypatch.chdir(folder)
    with pytest.raises(
        ConfigError, match=r"Ray job's working folder.*track\.(mlflow_uri|wandb_dir)"
    ):
        ElasticTrainer(Regression(), local(configure, track=track)).fit()
    assert list(folder.iterdir()) == []
