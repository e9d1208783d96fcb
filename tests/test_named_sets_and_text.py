"""What a run makes of evaluations with named sets and text."""

import io
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from elastic import Callback, ConfigError, EarlyStopping, KeepBest
from elastic.debug.record import RunRecord
from elastic.report.progress import ProgressDisplay
from tests.report.test_html import Page
from tests.rundir.test_tensorboard import shown_texts
from tests.support.faults import Fault, Script, events
from tests.support.local import LocalTrainer
from tests.support.shaking import shaken
from tests.support.tasks import Regression, table

TEXT = "<b>*a*</b>\n\x00\x1b[2J\udc80 "
STORED = "<b>*a*</b>\n\x00\x1b[2J\\udc80 "
SHOWN = "<b>*a*</b>\n\\x00\\x1b[2J\\udc80 "


class Talking(Regression):
    """Its score is best at step 4, and `mood` is text only there."""

    def eval_dataset(self):
        return {"val": table(7, seed=1), "test": table(5, seed=2)}

    def eval_metrics(self, outputs):
        step = self.progress.step
        return {"score": abs(step - 4), "say": f"{TEXT}{step}", "mood": "ok" if step == 4 else step}


class Recorder(Callback):
    def __init__(self):
        self.records = {}

    def on_step(self, record):
        self.records[record["step"]] = record


@pytest.fixture
def run(configure):
    def run(*callbacks, task=None, steps=12, **keys):
        config = configure(
            run={"name": "run"} | keys, train={"steps": steps, "eval_every_steps": 2}
        )
        return LocalTrainer(task or Talking(), config, callbacks).fit()

    return run


def assert_has_text(result, steps):
    history = result.history
    assert pq.read_table(f"{result.path}/history") == history
    assert history["eval_val_say"].drop_null().to_pylist() == [f"{STORED}{s}" for s in steps]
    assert history["eval_val_mood"].drop_null().to_pylist() == [s for s in steps if s != 4]
    assert history["eval_val_mood_text"].drop_null().to_pylist() == ["ok"]
    texts = shown_texts(Path(result.path, "tensorboard"), "eval_test_say/text_summary")
    assert {step: page.text for step, page in texts.items()} == {s: f"{SHOWN}{s}" for s in steps}
    assert f"{SHOWN}{steps[-1]}" in Page(Path(result.path, "report.html").read_text()).text


def test_text_survives_shaking(fit):
    result = shaken(fit, Talking())
    assert_has_text(result, range(2, 13, 2))
    assert result.metrics["eval_test_say"] == f"{STORED}12"
    assert RunRecord(result.path, 12, []).evaluated == {10, 12}


def test_text_survives_a_new_coordinator_a_rollback_and_a_fork(run):
    script = Script({4: lambda trainer: trainer.cluster.kill_coordinator()})
    task = Talking(faults=[Fault(0, 5, "compute")])
    with ProgressDisplay(stream := io.StringIO()) as display:
        first = run(seen := Recorder(), script, display, task=task, steps=6)
    assert events(first, "coordinator") and events(first, "rollback")
    assert_has_text(first, [2, 4, 6])
    assert [seen.records[step]["eval_val_mood"] for step in (2, 4, 6)] == [2, "ok", 6]
    assert seen.records[6]["eval_val_say"] == first.metrics["eval_val_say"]
    assert "eval_test_loss" in stream.getvalue()
    assert stream.getvalue().replace("\n", "").isprintable()
    assert_has_text(run(name="fork", fork_from=first.path, steps=8), [2, 4, 6, 8])


def test_callbacks_judge_a_named_set_across_a_resume(run):
    def judges():
        return KeepBest("eval_test_score"), EarlyStopping("eval_val_score", patience=2)

    run(*judges(), steps=6)
    best, stopper = judges()
    result = run(best, stopper)
    assert (result.metrics["step"], best.step, best.value) == (8, 4, 0)
    assert not events(result, "warning")


def test_a_metric_that_cannot_be_judged_is_named_with_those_that_can(run):
    choices = "Choose one of: eval_val_loss, eval_val_score, eval_val_mood, eval_test_loss, "
    with pytest.raises(ConfigError, match=f"step 2 has no 'eval_loss'. {choices}"):
        run(EarlyStopping(), steps=2)
    # No step is left, so no evaluation reaches the callback.
    (warning,) = events(run(KeepBest(), steps=2), "warning")
    assert f"step 2 has no 'eval_loss'. {choices}" in warning.message
    with pytest.raises(ConfigError, match=r"'eval_val_mood' is text at step 4.*eval_val_score"):
        run(KeepBest("eval_val_mood"), steps=4)
