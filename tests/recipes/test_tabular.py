import csv
import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import datasets
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits

from elastic import CheckpointError, ConfigError, DataError
from elastic.cli import main
from elastic.commands.target import build_task
from elastic.config import load_config
from elastic.recipes import Tabular
from elastic.recipes.tabular_model import TabularModel
from tests.support.faults import events, kill, settled
from tests.support.local import LocalTrainer

CONF = Path(__file__).parents[2] / "conf/tabular.yaml"
BATCH = {"global_batch_size": 64, "micro_batch_size": 32}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def houses(tmp_path):
    """The price follows a number, a category, and whether another number is missing."""
    random = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "id": [f"house-{n}" for n in range(400)],
            "area": random.uniform(50, 150, 400).round(1),
            "town": random.choice(["Köln", "Oslo", "Lima", None], 400),
            "garden": np.where(random.random(400) < 0.3, np.nan, 1.5),
        }
    )
    premium = frame.town.map({"Köln": 50_000, "Oslo": 100_000}).fillna(0)
    frame["price"] = 1e6 + 1000 * frame.area + premium + 40_000 * frame.garden.isna()
    frame["size"] = np.where(frame.area > 100, "large", "small")
    frame.loc[::50, ["price", "size"]] = None
    frame.to_csv(tmp_path / "houses.csv", index=False)
    return tmp_path / "houses.csv"


def predicted(capsys, *arguments):
    assert main(["predict", *map(str, arguments)]) == 0
    return list(csv.DictReader(io.StringIO(capsys.readouterr().out)))


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", [pytest.param("digits", marks=pytest.mark.slow), "wine"])
def test_the_shipped_config_comes_within_two_points_of_scikit_learn(tmp_path, capsys, name):
    frame, path = getattr(datasets, f"load_{name}")(as_frame=True).frame, tmp_path / "data.csv"
    frame.to_csv(path, index=False)
    overrides = [f"task.path={path}", "task.target=target", f"run.storage_path={tmp_path}"]
    config = load_config(CONF, [*overrides, "scaling.max_workers=1"])
    task = build_task(config.task)
    result = LocalTrainer(task, config).fit()

    train, held_out = task.dataset().indices, task.eval_dataset().indices
    assert sorted([*train, *held_out]) == list(range(len(frame)))
    x, y = frame.drop(columns="target").to_numpy(), frame.target.to_numpy()
    peers = [
        MLPClassifier(random_state=0),
        make_pipeline(StandardScaler(), MLPClassifier(random_state=0)),
    ]
    with threadpool_limits(1):
        best = max(peer.fit(x[train], y[train]).score(x[held_out], y[held_out]) for peer in peers)
    assert result.metrics["eval_accuracy"] >= best - 0.02

    answers = np.array([int(row["prediction"]) for row in predicted(capsys, result.path, path)])
    assert (answers == y)[held_out].mean() == pytest.approx(result.metrics["eval_accuracy"])


def test_regression_learns_categories_and_gaps_and_predicts_without_its_file(
    fit, houses, tmp_path, capsys
):
    task = Tabular(houses, "Price", ignore=["size"], dropout=0, hidden=[32], lr=0.02)
    result = fit(task, train={"steps": 200, **BATCH})
    assert result.metrics["eval_rmse"] < 3000  # The prices' standard deviation is about 50,000.
    houses.unlink()
    new = "New houses\n\nGARDEN;Town;id;area;note\n;Oslo;007;100,5;a\n1,5;Paris;008;60;b\n"
    (tmp_path / "new.csv").write_bytes(new.encode("utf-16"))
    rows = predicted(capsys, result.path, tmp_path / "new.csv", "--keep", "id")
    assert [row["id"] for row in rows] == ["007", "008"]
    prices = [float(row["prediction"]) for row in rows]
    assert prices == pytest.approx([1_240_500, 1_060_000], abs=6000)

    (tmp_path / "new.csv").write_text("town,id,area\nOslo,1,5\n")
    assert main(["predict", str(result.path), str(tmp_path / "new.csv")]) == 1
    assert "has no column 'garden'" in capsys.readouterr().err


def test_a_kill_changes_no_bit_and_classes_come_back_by_name(fit, houses, tmp_path):
    task = Tabular(houses, "size", ignore=["price"], hidden=[16], lr=0.03)
    train = {"steps": 30, "eval_every_steps": 10, **BATCH}
    calm = fit(task, train=train)
    rough = fit(task, (1, 2), {10: [settled(2), kill(0)], 20: settled(2)}, train=train)
    assert events(rough, "warning") == []
    for key, value in calm.state_dict().items():
        other = rough.state_dict()[key]
        assert value == other if key == "_extra_state" else torch.equal(value, other)
    (tmp_path / "new.jsonl").write_text(
        '{"id": 1, "area": 55, "town": null, "garden": "1.5"}\n{"area": 145}\n'
    )
    out = tmp_path / "out.csv"
    assert main(["predict", str(rough.path), str(tmp_path / "new.jsonl"), "-o", str(out)]) == 0
    answers = pd.read_csv(out)
    assert list(answers.prediction) == ["small", "large"]
    assert answers.probability.between(0.9, 1).all()


def test_every_format_gives_the_same_tensors(houses, tmp_path):
    frame = pd.read_csv(houses)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.assign(area=frame.area.astype(str)).to_json(
        tmp_path / "a.jsonl", orient="records", lines=True
    )
    frame.rename(columns=str.upper).to_csv(
        tmp_path / "b.csv", sep=";", decimal=",", encoding="cp1252"
    )

    def tensors(path):
        task = Tabular(path, "size")
        return task.collate(list(task.dataset())), task.model().mean

    for name in ("a.parquet", "a.jsonl", "b.csv"):
        torch.testing.assert_close(tensors(tmp_path / name), tensors(houses), equal_nan=True)


def test_only_training_rows_with_a_target_shape_the_encoding(houses):
    task, frame = Tabular(houses, "size"), pd.read_csv(houses)
    train, model = task.dataset().indices, task.model()
    assert len(train) + len(task.eval_dataset()) == frame["size"].count() == 392
    assert model.encoding.categories == [[], ["Köln", "Lima", "Oslo"]]
    numeric = frame.iloc[train][["area", "garden", "price"]]
    assert model.mean.tolist() == pytest.approx(numeric.mean().tolist(), rel=1e-12)
    assert model.spread.tolist() == pytest.approx(numeric.std(ddof=0).replace(0, 1).tolist())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"target": "prize"}, DataError, "Did you mean 'price'"),
        ({"target": "town", "kind": "regression"}, DataError, "needs numbers"),
        ({"target": "garden", "kind": "classification"}, DataError, "1 different values"),
        ({"target": "size", "ignore": ["ids"]}, DataError, "no column 'ids'"),
        ({"target": "size", "eval_fraction": 0.9999}, DataError, "none to train on"),
        ({"target": "size", "hidden": 8}, ConfigError, "list of layer widths"),
        ({"target": "size", "lr": "0,1"}, ConfigError, "lr must be a number"),
        ({"target": "size", "read": {"sep": ";"}}, ConfigError, "delimiter"),
    ],
)
def test_a_wrong_argument_is_named(houses, arguments, error, message):
    with pytest.raises(error, match=message):
        Tabular(houses, **arguments).dataset()


def test_weights_of_other_columns_or_another_task_are_refused(houses):
    state = Tabular(houses, "size", ignore=["area"]).model().state_dict()
    with pytest.raises(CheckpointError, match="other columns"):
        Tabular(houses, "size", ignore=["price"]).model().load_state_dict(state)
    with pytest.raises(CheckpointError, match="not those of"):
        TabularModel.from_state_dict(torch.nn.Linear(1, 1).state_dict())


def saved(frame, path):
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".parquet":
        frame.to_parquet(path)
    else:
        frame.to_csv(path, index=False, sep="\t", encoding="cp1250")
    return path


@pytest.mark.parametrize(
    ("name", "values", "arguments"),
    [
        ("a.tsv", ["1.234", "2.500"], {"read": {"decimal": ","}}),
        ("a.tsv", ["Małe", "Duże"], {"read": {"encoding": "cp1250"}}),
        ("a.tsv", ["1.50", "2.25"], {"categorical": ["x"]}),
        ("a.tsv", ["1,5", "2,25"], {"categorical": ["x"]}),
        ("a.tsv", ["1.50", "1.5"], {"read": {"types": {"x": "text"}}}),
        ("a.jsonl", ["1.5", "NA"], {}),
        ("a.parquet", pd.to_datetime(["2024-01-01 00:00", "2024-01-02 10:30"]), {}),
    ],
)
def test_predict_reads_the_training_file_as_training_did(
    tmp_path, capsys, monkeypatch, name, values, arguments
):
    path = saved(pd.DataFrame({"x": list(values) * 4, "y": range(8)}), tmp_path / name)
    task = Tabular(path, "y", kind="regression", eval_fraction=0, **arguments)
    model = task.model().eval()
    monkeypatch.setattr("elastic.load_weights", lambda source: model.state_dict())
    expected = [value for (value,) in model.predict(list(task.dataset()))]
    assert expected[0] != expected[1]
    assert [float(row["prediction"]) for row in predicted(capsys, "run", path)] == expected


@pytest.mark.parametrize("name", ["a.tsv", "a.jsonl", "a.parquet"])
def test_numbers_written_as_text_are_numbers_unless_declared_text(tmp_path, name):
    cells = ["", "NA", *(f"{n}.5" for n in range(28))]
    frame = pd.DataFrame({"x": cells, "zip": [str(101 + n) for n in range(30)], "y": cells})
    path = saved(frame, tmp_path / name)
    text = {"types": {"ZIP": "text"}}
    encoding = Tabular(path, "y", read=text).model().encoding
    assert (encoding.numeric, encoding.categorical, encoding.classes) == (["x"], ["zip"], [])
    assert len(Tabular(path, "zip", read=text).model().encoding.classes) == 30
    if name != "a.tsv":
        with pytest.raises(DataError, match=r"labels or amounts.*kind"):
            Tabular(path, "zip").dataset()
        assert len(Tabular(path, "zip", kind="classification").model().encoding.classes) == 30
        saved(frame.replace("101", "C101"), path)
        assert Tabular(path, "y", ignore=["zip"]).model().encoding.numeric == ["x"]
    with pytest.raises(DataError, match=r"(row 3|line 4): 'oops'"):
        Tabular(saved(frame.replace("0.5", "oops"), path), "y").dataset()
