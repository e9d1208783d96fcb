import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import Loss
from elastic.protocol.records import as_evaluation
from elastic.rundir import history_parts
from elastic.rundir.history import History, read_history
from elastic.rundir.history_parts import PART_STEPS
from elastic.rundir.rows import COLUMNS, evaluated, rows_of, table_of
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


def stored(path, *rows):
    """Adds the rows as a new launch would. Returns the metrics that pyarrow then reads."""
    history = History(Folder.at(path))
    history.add(rows)
    history.flush()
    assert history.take_warnings() == []
    table = pq.read_table(path / "history")
    assert table == history.table() == read_history(Folder.at(path))
    return table.drop_columns(list(COLUMNS)).to_pydict()


def test_any_text_is_stored_as_text(tmp_path):
    texts = ["", None, "1.5", "<b>\x00\x1b\r\n", "\U0001f600" * 1_000_000, "a\udc80"]
    rows = [{"step": step, "eval_é\udc80": text} for step, text in enumerate(texts, 1)]
    stored(tmp_path, *rows[:3])
    assert stored(tmp_path, *rows[3:]) == {"eval_é\\udc80": [*texts[:-1], "a\\udc80"]}
    assert pq.read_table(tmp_path / "history").schema.types[-1] == pa.string()


@pytest.mark.parametrize("launches", [1, 3])
@pytest.mark.parametrize("values", [(0.5, "n/a", 2.0), ("0.5", 0.5, "")])
def test_a_metric_may_be_a_number_and_text_by_turns(tmp_path, monkeypatch, values, launches):
    monkeypatch.setattr(history_parts, "PART_STEPS", 1)
    rows = [{"step": step, "eval_x": value} for step, value in enumerate(values, 1)]
    for some in [rows] if launches == 1 else [[row] for row in rows]:
        columns = stored(tmp_path, *some)
    assert columns == {
        "eval_x": [value if isinstance(value, float) else None for value in values],
        "eval_x_text": [value if isinstance(value, str) else None for value in values],
    }
    assert rows_of(read_history(Folder.at(tmp_path))) == [dict.fromkeys(COLUMNS) | r for r in rows]


def test_text_gives_way_to_a_metric_that_has_its_columns_name(tmp_path):
    stored(tmp_path, {"step": 1, "eval_x": 1.0}, {"step": 2, "eval_x": "moved"})
    assert stored(tmp_path, {"step": 3, "eval_x_text": "own"}) == {
        "eval_x": [1.0, None, None],
        "eval_x_text_text": [None, "moved", None],
        "eval_x_text": [None, None, "own"],
    }


def test_a_crash_while_a_column_changes_its_name_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(history_parts, "PART_STEPS", 1)
    stored(tmp_path, {"step": 1, "eval_x": "a"}, {"step": 2, "eval_x": "b"})
    second = tmp_path / "history" / history_parts.part_of(2)
    before = second.read_bytes()
    stored(tmp_path, {"step": 3, "eval_x": 3.0})
    second.write_bytes(before)
    assert stored(tmp_path) == {"eval_x_text": ["a", "b", None], "eval_x": [None, None, 3.0]}


def test_a_part_whose_text_is_not_utf_8_is_damaged(tmp_path):
    stored(tmp_path, {"step": 1, "eval_x": "a"})
    broken = pa.array([b"\xff"]).view(pa.string())
    pq.write_table(pa.table({"step": [1], "eval_x": broken}), next(tmp_path.glob("history/*")))
    assert "is damaged" in History(Folder.at(tmp_path)).take_warnings()[0]


def test_a_new_score_replaces_named_sets_and_text(tmp_path):
    def replaced(**columns):
        history = History(Folder.at(tmp_path))
        history.replace_evaluation({"step": 2} | as_evaluation(columns))
        history.flush()
        return stored(tmp_path)

    first = as_evaluation({"eval_a_loss": 1.0, "eval_x": "old"})
    stored(tmp_path, {"step": 1, "eval_own_loss": 1.0}, {"step": 2, "eval_own_loss": 2.0, **first})
    trained = {"eval_own_loss": [1.0, 2.0]}
    named = {"eval_b_loss": [None, 3.0], "has_evaluation": [None, True]}
    assert replaced(eval_b_loss=3.0) == trained | named
    plain = trained | {"eval_loss": [None, 4.0]}
    assert replaced(eval_loss=4.0, eval_x="new") == plain | {"eval_x": [None, "new"]}
    assert replaced(eval_loss=4.0, eval_x=5.0) == plain | {"eval_x": [None, 5.0]}


def test_no_training_metric_passes_for_an_evaluation():
    scores = [{}, as_evaluation({"eval_loss": float("nan")}), as_evaluation({"eval_a_loss": 1.0})]
    rows = [{"step": step, "eval_b_loss": 1.0, **each} for step, each in enumerate(scores, 1)]
    assert evaluated(table_of(rows))["step"].to_pylist() == [2, 3]
    assert not evaluated(table_of(rows[:1]))


PROGRAM = """
import sys
from elastic.report.html import write_report
from elastic.rundir.history import History
from elastic.rundir.storage import Folder
from elastic.rundir.tensorboard import TensorBoardLog

run = Folder.at(sys.argv[1])
for step, value in enumerate(["a", 1.0, "b"], 1):
    history = History(run)
    history.add([{"step": step, "time": 1.0, "eval_a_loss": value, "has_evaluation": True}] * 2)
    history.replace_evaluation({"step": step, "eval_a_loss": value, "has_evaluation": True})
    history.flush()
log = TensorBoardLog(run, history.table)
log.truncate(3)
log.close()
print({"torch", "pandas"} & set(sys.modules))
"""


def test_storing_text_imports_neither_torch_nor_pandas(tmp_path):
    assert subprocess.check_output([sys.executable, "-c", PROGRAM, tmp_path]) == b"set()\n"
