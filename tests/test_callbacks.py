import math
import shutil
from pathlib import Path

import pytest
import torch

from elastic import ConfigError, EarlyStopping, KeepBest, Loss, load_weights
from elastic.rundir.storage import Folder
from tests.state.test_s3 import bucket  # noqa: F401
from tests.support.faults import Fault, Script, die, events, until
from tests.support.local import LocalTrainer
from tests.support.tasks import Regression


class Scored(Regression):
    """Its evaluation at step i gives `scores[i - 1]`."""

    def eval_metrics(self, outputs):
        return {"score": self.scores[self.progress.step - 1]}


@pytest.fixture
def run(configure, tmp_path):
    def run(scores, *hooks, name="run", faults=(), storage=tmp_path, **checkpoint):
        config = configure(
            run={"name": name, "storage_path": str(storage)},
            train={"steps": len(scores), "eval_every_steps": 1},
            checkpoint={"keep": 1, **checkpoint},
        )
        return LocalTrainer(Scored(scores=scores, faults=faults), config, hooks).fit()

    return run


def stop_at(step):
    return Script({step: lambda trainer: trainer.stop()})


def kept_steps(result):
    return [int(path.name.split("-")[1]) for path in Path(result.path).glob("best/checkpoints/*")]


# The best is step 4. Step 5 is better only by a little, and step 8 comes too late.
SCORES = [5, math.nan, 6, 3, 2.95, 4, 3, 1, 1]


def stopping():
    return EarlyStopping("eval_score", patience=3, min_delta=0.1)


def test_early_stopping_ends_at_the_step_where_patience_runs_out(run):
    assert run(SCORES, stopping()).metrics["step"] == 7
    rising = EarlyStopping("eval_score", "max", patience=2)
    assert run(SCORES, rising, name="max").metrics["step"] == 5


def test_early_stopping_counts_repeated_steps_once(run, tmp_path):
    def die_once_saved():
        until(lambda: list(tmp_path.glob("run/checkpoints/*/manifest.json")))
        die()

    faults = [Fault(0, 6, "compute", die_once_saved)]
    result = run(SCORES, stopping(), faults=faults, every_steps=4)
    assert [event.step for event in events(result, "rollback")] == [4]
    assert result.metrics["step"] == 7


def test_early_stopping_remembers_across_resumes(run):
    assert run(SCORES, stopping(), stop_at(5)).metrics["step"] == 5
    assert run(SCORES, stopping()).metrics["step"] == 7
    assert run(SCORES, stopping()).metrics["step"] == 7


def test_the_best_checkpoint_outlives_pruning_a_rollback_and_a_resume(run):
    scores = [5, math.nan, 2, 4, 3, 2, 2.5]
    run(scores, KeepBest("eval_score"), stop_at(5), faults=[Fault(0, 4, "compute")])
    result = run(scores, best := KeepBest("eval_score"))
    assert len(events(result, "rollback")) == 1
    assert (best.step, best.value, kept_steps(result)) == (3, 2, [3])
    three_steps = run(scores[:3], name="three").state_dict()
    torch.testing.assert_close(load_weights(f"{result.path}/best"), three_steps, rtol=0, atol=0)


def test_a_failed_copy_leaves_the_old_best_and_a_resume_makes_it_good(run, tmp_path, monkeypatch):
    copy, scores = Folder.copy, [3, 1, 2]

    def filling_up(target, name, source):
        if "step-00000002" in source.name and name == "manifest.json":
            raise OSError("No space left on device")
        copy(target, name, source)

    with monkeypatch.context() as patch:
        patch.setattr(Folder, "copy", filling_up)
        (warning,) = events(run(scores, KeepBest("eval_score"), stop_at(2)), "warning")
    assert "cannot keep step 2: No space left on device. It still has step 1" in warning.message
    one_step = run(scores[:1], name="one").state_dict()
    torch.testing.assert_close(load_weights(tmp_path / "run/best"), one_step, rtol=0, atol=0)
    assert kept_steps(run(scores, KeepBest("eval_score"))) == [2]


@pytest.mark.parametrize(("name", "kept"), [("score.json", [1]), ("manifest.json", [1, 3])])
def test_damage_in_the_best_folder_costs_no_weights(run, name, kept):
    scores = [1, 3, 2]
    (best,) = Path(run(scores, KeepBest("eval_score"), stop_at(2)).path).glob("best/*/*")
    (best / name).unlink()
    result = run(scores, KeepBest("eval_score"))
    assert name in events(result, "warning")[0].message
    assert [int(each.name.split("-")[1]) for each in sorted(best.parent.iterdir())] == kept


def test_the_last_step_can_be_the_best(run):
    result = run([1, 2, 3], KeepBest("eval_score", "max"))
    shutil.rmtree(Path(result.path, "checkpoints"))
    assert kept_steps(result) == [3]
    assert load_weights(f"{result.path}/best")


def test_both_resume_from_s3(run, bucket):  # noqa: F811
    run(SCORES, stopping(), KeepBest("eval_score"), stop_at(4), storage=bucket)
    result = run(SCORES, stopping(), KeepBest("eval_score"), storage=bucket)
    assert result.metrics["step"] == 7
    (kept,) = (Folder.at(bucket) / "run/best/checkpoints").names()
    assert kept.startswith("step-00000005")
    assert load_weights(bucket.replace("?", "/run/best?"))


def test_mistakes_are_named(run, configure):
    with pytest.raises(ConfigError, match=r"no 'score'.*eval_loss, eval_score"):
        run([1, 2], KeepBest("score"))
    with pytest.raises(ConfigError, match="eval_every_steps"):
        LocalTrainer(Regression(), configure(), [EarlyStopping()]).fit()
    with pytest.raises(ConfigError, match="mode is 'best'"):
        KeepBest(mode="best")
    with pytest.raises(ConfigError, match="patience is 0"):
        EarlyStopping(patience=0)


def test_a_training_metric_named_like_a_sets_loss_is_no_evaluation(configure):
    class Alike(Scored):
        def loss(self, model, batch):
            return Loss(value := super().loss(model, batch), metrics={"eval_own_loss": value})

    config = configure(train={"steps": 9, "eval_every_steps": 2})
    stopper = EarlyStopping("eval_score", patience=1)
    assert LocalTrainer(Alike(scores=SCORES[2:]), config, [stopper]).fit().metrics["step"] == 4


def test_a_first_evaluation_that_is_nan_is_warned_of(run):
    (warning,) = events(run([math.nan, math.nan], KeepBest("eval_score")), "warning")
    assert "'eval_score' is NaN at step 1" in warning.message
    assert warning.message.endswith("Choose one of: eval_loss.")
