import pyarrow.parquet as pq
import pytest

from elastic import Loss
from elastic.rundir.history import History
from elastic.rundir.history_parts import PART_STEPS
from elastic.rundir.storage import Folder
from tests.support.faults import Fault, Script
from tests.support.tasks import Regression, table


class Scored(Regression):
    eval_seed, metric = 1, "old"

    def eval_dataset(self):
        return table(7, seed=self.eval_seed)

    def loss(self, model, batch):
        value = super().loss(model, batch)
        return value if model.training else Loss(value, metrics={self.metric: value})


@pytest.mark.parametrize(
    ("workers", "faults"), [(1, []), (2, []), ((1, 2), [Fault(0, 12, "evaluate")])]
)
def test_a_finished_run_is_scored_on_its_new_evaluation_set(fit, workers, faults):
    run = {"name": "same"}
    first = fit(Scored(), run=run)
    task = Scored(eval_seed=2, metric="new", faults=faults)
    script = Script()
    again = fit(task, workers, script=script, run=run)

    model = task.model()
    model.load_state_dict(again.state_dict())
    right = task.loss(model, task.eval_dataset().tensors).item()
    assert again.metrics["eval_loss"] == pytest.approx(right, rel=1e-5)
    assert again.metrics["eval_new"] == again.metrics["eval_loss"] != first.metrics["eval_loss"]
    assert "eval_old" not in again.metrics
    trained = [name for name in first.history.column_names if not name.startswith("eval_")]
    assert again.history.select(trained) == first.history.select(trained)
    assert pq.read_table(f"{again.path}/history") == again.history
    assert script.steps == []


def test_a_new_score_leaves_earlier_evaluations_alone(tmp_path):
    history = History(Folder.at(tmp_path))
    history.add([{"step": step, "eval_loss": 1.0, "eval_old": 2.0} for step in (1, 2)])
    history.flush()
    history.replace_evaluation({"step": 2, "eval_loss": 3.0})
    history.flush()
    stored = pq.read_table(tmp_path / "history", columns=["eval_loss", "eval_old"])
    assert stored.to_pydict() == {"eval_loss": [1.0, 3.0], "eval_old": [2.0, None]}


def test_a_new_score_keeps_a_training_metric_that_is_named_like_one(tmp_path):
    history = History(Folder.at(tmp_path))
    history.add([{"step": 1, "eval_calls": 1.0}, {"step": 2, "eval_calls": 2.0, "eval_loss": 1.0}])
    row = history.replace_evaluation({"step": 2, "eval_loss": 3.0})
    assert (row["eval_calls"], row["eval_loss"]) == (2.0, 3.0)


@pytest.mark.parametrize("resumed", [False, True])
def test_pyarrow_reads_a_column_that_first_appears_in_a_later_part(tmp_path, resumed):
    history = History(Folder.at(tmp_path))
    history.add({"step": step, "loss": 1.0} for step in range(1, 2 * PART_STEPS + 1))
    history.flush()
    if resumed:
        history = History(Folder.at(tmp_path))
    history.add([{"step": 2 * PART_STEPS + 1, "loss": 1.0, "eval_loss": 0.5}])
    history.flush()
    stored = pq.read_table(tmp_path / "history")
    assert stored["eval_loss"].to_pylist() == [None] * (2 * PART_STEPS) + [0.5]
