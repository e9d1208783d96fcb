"""What `trainer.evaluate()` refuses to score, and what it leaves behind then."""

import json
import os
import pickle
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import pytest
from safetensors.torch import save_file
from torch import nn

from elastic import CheckpointError, ConfigError, ElasticError, ElasticTrainer, Task, TaskError
from elastic.rundir.storage import Folder
from elastic.util.processes import ProcessId
from tests.evaluation.scoring import Evaluator, Predicting, eval_columns
from tests.support.faults import Script
from tests.support.local import FORKS

LOCAL = {"local": True}


class Unlaunched(Evaluator):
    def _open_host(self, hash_seed):
        raise AssertionError("a cluster was started")


def test_mistakes_are_named_before_a_cluster_starts(trained, configure, tmp_path):
    class Unevaluated(Predicting):
        eval_dataset = Task.eval_dataset

    def refuses(error, words, checkpoint=None, task=None, **run):
        config = configure(run={"storage_path": str(tmp_path / "new" / "runs"), **run})
        with pytest.raises(error, match=words):
            Unlaunched(task or Predicting(), config).evaluate(checkpoint)
        assert not list(tmp_path.iterdir())

    refuses(ConfigError, "Set run.name", name=None)
    refuses(CheckpointError, "nothing to evaluate: .*/runs/absent", name="absent")
    refuses(CheckpointError, "nothing to evaluate: .*/best", "best")
    refuses(ConfigError, "Cannot evaluate 12", 12)
    refuses(TaskError, "has no eval_dataset", trained.path, Unevaluated())


def test_it_is_refused_during_fit(configure):
    trainer = Evaluator(Predicting(), configure(run=LOCAL), [Script({1: Evaluator.evaluate})])
    with pytest.raises(ElasticError, match=r"fit\(\) is already running"):
        trainer.fit()


@pytest.mark.parametrize(
    ("layers", "words"),
    [
        ([(8, 24), (24, 1), (1, 1)], "lacks 2 of the model's keys, such as 4.weight"),
        ([(8, 24)], "has 2 weights that the model lacks, such as 2."),
        ([(8, 5), (5, 1)], r"has shape \(24.*\) in .*, but \(5"),
    ],
)
def test_weights_that_do_not_fit_are_not_scored(layers, words, trained, evaluate, tmp_path):
    class Other(Predicting):
        def model(self):
            return nn.Sequential(*(m for each in layers for m in (nn.Linear(*each), nn.Tanh())))

    save_file(trained.state_dict(), file := tmp_path / "model.safetensors")
    for source in (trained.checkpoint.path, str(file)):
        with pytest.raises(ConfigError, match=words) as raised:
            evaluate(Other(), source, run=LOCAL)
        assert source in str(raised.value)


def test_an_eval_dataset_of_none_is_named(trained, evaluate):
    class Empty(Predicting):
        def eval_dataset(self):
            return None

    with pytest.raises(TaskError, match="nothing to evaluate"):
        evaluate(Empty(), trained.path)


def test_a_damaged_checkpoint_gives_way_to_an_older_one_aloud(trained, evaluate, tmp_path, caplog):
    run = Path(shutil.copytree(trained.path, tmp_path / "copy"))
    newest = max(run.glob("checkpoints/*"))
    os.truncate(newest / "model.safetensors", 100)
    with pytest.raises(CheckpointError, match=f"{newest}: model.safetensors"):
        evaluate(Predicting(), newest, run=LOCAL)
    evaluation = evaluate(Predicting(), run, run=LOCAL)
    assert evaluation.metrics == eval_columns(trained.history.to_pylist()[7])
    assert "An older checkpoint is evaluated" in caplog.text


def test_scores_that_somebody_has_replaced_are_not_unpickled(trained, evaluate, monkeypatch):
    read = Folder.read

    def replaced(folder, name):
        if name.startswith("scores"):
            folder.write(name, pickle.dumps(({}, {})))
        return read(folder, name)

    monkeypatch.setattr(Folder, "read", replaced)
    with pytest.raises(CheckpointError, match="was changed after a worker wrote it"):
        evaluate(Predicting(), trained.path, run=LOCAL)


def test_the_folder_of_a_killed_process_goes_and_that_of_a_live_one_stays(
    trained, configure, tmp_path
):
    ended = FORKS.Process()
    ended.start()
    ended.join()
    for digit, pid in [("a", ended.pid), ("b", os.getpid())]:
        owner = json.dumps(asdict(replace(ProcessId.own(), pid=pid)))
        Folder.at(tmp_path / f".evaluation-{digit * 12}").write("owner.json", owner.encode())
    ElasticTrainer(Predicting(), configure(run=LOCAL)).evaluate(trained.path)
    assert os.listdir(tmp_path) == [f".evaluation-{'b' * 12}"]
