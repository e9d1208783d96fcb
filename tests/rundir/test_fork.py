import shutil
from pathlib import Path

import pytest
import torch

from elastic import CheckpointError, ConfigError, KeepBest, TaskError, load_weights
from elastic.rundir.storage import Folder
from tests.support.faults import events
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import Noisy, Regression

TRAIN = {"steps": 12, "global_batch_size": 20, "micro_batch_size": 4, "eval_every_steps": 2}
SAVES = {"every_steps": 4, "keep": 9}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    config = {
        "run": {"name": "source", "storage_path": str(tmp_path_factory.mktemp("runs"))},
        "train": TRAIN,
        "checkpoint": SAVES,
    }
    result = LocalTrainer(Noisy(), config, [KeepBest(mode="max")]).fit()
    before = content(result.path)
    yield result
    assert content(result.path) == before


def content(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved(run, step):
    return str(next(Path(run).glob(f"checkpoints/step-{step:08d}-*")))


def fork(fit, origin, workers=1, script=None, train=(), **run):
    run = {"name": "fork", "fork_from": origin} | run
    return fit(Noisy(), workers, script, run=run, train=TRAIN | dict(train))


def test_a_fork_goes_on_to_its_sources_bits_and_outlives_it(fit, source, tmp_path):
    copy = shutil.copytree(source.path, tmp_path / "copy")
    origin = saved(copy, 4)
    first = fork(fit, f"file://{origin}", 2, {8: lambda trainer: trainer.stop()})
    assert first.history.slice(0, 4) == source.history.slice(0, 4)
    assert first.history["workers"].to_pylist() == 4 * [1] + 4 * [2]
    shutil.rmtree(copy)
    result = fork(fit, f"file://{origin}")
    assert_same_bits(result, source)
    (event,) = events(result, "fork")
    assert (event.step, event.message) == (4, f"Forked from {origin} at step 4")
    assert [each.step for each in events(result, "resume")] == [4, 8]
    assert "Forked from" in Path(result.path, "report.html").read_text()
    with pytest.raises(ConfigError, match=r"already holds a fork of .*copy.*another run.name"):
        fork(fit, source.path)


@pytest.mark.slow
def test_a_runs_folder_means_its_newest_checkpoint_and_best_its_best(fit, source):
    assert_same_bits(newest := fork(fit, source.path), source)
    assert events(newest, "fork")[0].step == 12
    scores = [row for row in source.history.to_pylist() if row["eval_loss"] is not None]
    step = max(scores, key=lambda row: row["eval_loss"])["step"]
    best = fork(fit, f"{source.path}/best", name="best")
    assert events(best, "fork")[0].step == step < 12
    assert_same_bits(best, source)


@pytest.mark.slow
def test_a_live_run_can_be_forked(fit):
    forks = []
    live = fit(Noisy(), 1, {6: lambda t: forks.append(fork(fit, t.checkpoint()))}, train=TRAIN)
    assert_same_bits(forks[0], live)


def test_a_checkpoint_on_its_own_gives_its_state_and_no_history(fit, source, tmp_path):
    result = fork(fit, str(shutil.copytree(saved(source.path, 8), tmp_path / "moved")))
    assert result.history["loss"].to_pylist() == source.history["loss"].to_pylist()[8:]
    assert "without a history" in events(result, "fork")[0].message


def test_a_run_of_format_1_can_be_forked(fit):
    origin = Path(__file__).parents[1] / "state" / "format-1"
    result = fit(Regression(), run={"fork_from": str(origin)}, train={"steps": 6})
    fresh = fit(Regression(), train={"steps": 6})
    assert result.history["loss"].to_pylist() == pytest.approx(fresh.history["loss"].to_pylist())


def test_a_refused_fork_gives_way_to_any_corrected_config(fit, source):
    with pytest.raises(ConfigError, match=r"at step 12, past the 8 steps"):
        fork(fit, source.path, train={"steps": 8})
    with pytest.raises(ConfigError, match=r"run.seed was 0, and is now 1"):
        fork(fit, saved(source.path, 8), seed=1)
    assert_same_bits(fork(fit, saved(source.path, 4)), source)

    with pytest.raises(ConfigError, match=r"run.seed was 0, and is now 1"):
        fork(fit, source.path, name="anew", seed=1)
    anew = fork(fit, None, name="anew", seed=1)
    assert events(anew, "start") and anew.history["loss"][0] != source.history["loss"][0]


@pytest.mark.parametrize("file", ["from-step-0000000001.parquet", "state.json", "manifest.json"])
def test_a_copy_that_was_cut_short_is_made_again(fit, source, monkeypatch, file):
    writing = Folder.writing

    def full_disk(folder, name):
        if name == file:
            raise OSError("No space left on device")
        return writing(folder, name)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "writing", full_disk)
        with pytest.raises(CheckpointError, match=r"Cannot fork .*No space left"):
            fork(fit, saved(source.path, 8))
    assert_same_bits(fork(fit, saved(source.path, 8)), source)


def test_what_cannot_be_forked_is_named(fit, source, tmp_path):
    with pytest.raises(ConfigError, match=r"is no checkpoint.*has: .*step-00000004-"):
        fork(fit, f"{source.path}/checkpoints/step-00000005")
    with pytest.raises(ConfigError, match=r"is no checkpoint.*run.init_from"):
        fork(fit, f"{saved(source.path, 4)}/model.safetensors")
    with pytest.raises(ConfigError, match=r"own folder.*another run.name"):
        fork(fit, saved(source.path, 4), name="source", storage_path=str(Path(source.path).parent))
    damaged = shutil.copytree(saved(source.path, 4), tmp_path / "damaged")
    (damaged / "state.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"run.fork_from.*state.json"):
        fork(fit, str(damaged))
    shutil.copytree(source.path, tmp_path / "taken")
    with pytest.raises(ConfigError, match=r"already holds a run that is no fork"):
        fork(fit, source.path, name="taken")


class Tuned(Regression):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model


def test_a_fork_rebuilds_the_weights_that_its_source_left_out(fit):
    base = fit(Regression(), train={"steps": 2})
    run = {"init_from": base.path}
    tuned = fit(Tuned(), run=run, checkpoint=SAVES | {"exclude": ["0.*"]})
    forked = {"name": "fork", "fork_from": saved(tuned.path, 4)}
    with pytest.raises(ConfigError, match=r"leaves out 0\..*run.init_from"):
        fit(Tuned(), run=forked)
    result = fit(Tuned(), run=forked | run)
    assert_same_bits(result, tuned)
    assert torch.equal(load_weights(result.path)["0.weight"], base.state_dict()["0.weight"])


class Failing(Noisy):
    def loss(self, model, batch):
        raise MemoryError


def test_a_fork_whose_first_step_failed_is_kept(fit, source):
    with pytest.raises(TaskError, match="MemoryError"):
        fit(Failing(), run={"name": "fork", "fork_from": saved(source.path, 8)}, train=TRAIN)

    assert_same_bits(result := fork(fit, None), source)
    assert events(result, "start") == []


def test_a_mistyped_source_deletes_no_refused_fork(fit, source, tmp_path):
    with pytest.raises(ConfigError, match=r"run.seed was 0"):
        fork(fit, saved(source.path, 8), seed=1)
    with pytest.raises(ConfigError, match="is no checkpoint"):
        fork(fit, f"{source.path}x")

    assert saved(tmp_path / "fork", 8)


def test_a_fork_has_its_own_sources_best_if_that_came_before(fit, source):
    def best(run):
        return {path.name: data for path, data in content(Path(run, "best")).items()}

    with pytest.raises(ConfigError, match=r"run.seed was 0"):
        fork(fit, source.path, name="other", seed=1)
    other = fit(Noisy(), run={"name": "plain"}, train=TRAIN)

    assert best(fork(fit, source.path).path) == best(source.path) != {}
    assert best(fork(fit, other.path, name="other").path) == {}
