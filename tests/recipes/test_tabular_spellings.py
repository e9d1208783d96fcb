"""Tabular on cells that are spelt otherwise than in a clean file, or than in training."""

from datetime import date, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import DataError
from elastic.cli import main
from elastic.recipes import Tabular

DAYS = [datetime(2024, 2, 3), datetime(2024, 3, 2), datetime(2024, 1, 15)]
FORMS = [
    "%Y-%m-%d",
    "%d/%m/%Y",
    "%m/%d/%Y",
    "%-m/%-d/%y",
    "%d.%m.%Y",
    "%Y/%m/%d",
    "%d-%b-%y",
    "%B %-d, %Y",
    "%Y年%-m月%-d日",
    "%m/%d/%Y %I:%M %p",
]


def spelt(form, days=DAYS):
    return [day.strftime(form) for day in days]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture
def trained(tmp_path, monkeypatch, capsys):
    """Makes a model of one column. Gives a function from cells to (status, answers, messages)."""

    def write(name, cells):
        if not isinstance(cells[0], str):
            pq.write_table(pa.table({"day": cells, "y": range(len(cells))}), tmp_path / name)
        else:
            rows = "".join(f"{cell};{index}\n" for index, cell in enumerate(cells))
            (tmp_path / name).write_text(f"day;y\n{rows}", "utf-8")
        return str(tmp_path / name)

    def predict(cells):
        status = main(["predict", "run", write(f"new-{hash(tuple(cells))}", cells)])
        captured = capsys.readouterr()
        return status, captured.out.split()[1:], captured.err

    def train(cells):
        task = Tabular(write("old", cells * 2), "y", kind="regression", eval_fraction=0, hidden=[])
        state = task.model().state_dict()
        monkeypatch.setattr("elastic.load_weights", lambda source: state)
        return predict

    return train


@pytest.mark.parametrize("old", [*map(spelt, FORMS[:5]), DAYS], ids=lambda cells: str(cells[0]))
def test_dates_in_any_spelling_get_the_answers_of_the_training_files(trained, old):
    predict = trained(old)
    expected = predict(old)
    assert len(set(expected[1])) == 3
    for new in [*map(spelt, FORMS), spelt("%Y%m%d"), DAYS, [day.date() for day in DAYS]]:
        assert predict(new) == expected, new


def test_the_time_of_day_counts(trained):
    times = [datetime(2024, 1, 15, 9, 30), datetime(2024, 1, 15, 21, 30)]
    predict = trained(times)
    assert len(set(predict(times)[1])) == 2
    assert predict(spelt("%d.%m.%Y %-H:%M", times)) == predict(times)
    assert predict(spelt("%m/%d/%Y %-I:%M:%S %p", times)) == predict(times)


def test_an_open_order_is_that_of_training_only_under_the_same_punctuation(trained):
    predict = trained(spelt("%d/%m/%Y"))
    assert predict(["3/2/2024"]) == predict([date(2024, 2, 3)]) != predict([date(2024, 3, 2)])
    status, answers, message = predict(["03-02-2024"])
    assert (status, answers) == (1, [])
    assert "column 'day': '03-02-2024'" in message
    assert "the day or the month" in message


def test_training_dates_whose_order_is_open_must_be_spelt_alike(trained):
    old = spelt("%d/%m/%Y", DAYS[:2])
    predict = trained(old)
    assert len(set(predict(old)[1])) == 2
    assert "the day or the month" in predict(["2024-02-03"])[2]


def test_what_is_no_date_is_named_and_a_new_date_is_not(trained):
    predict = trained([*spelt("%Y-%m-%d"), "never", "0000-00-00"])
    assert predict(["0000-00-00", "15.01.2024"]) == predict(["0000-00-00", "2024-01-15"])
    status, answers, message = predict(["45306"])
    assert (status, answers) == (1, [])
    assert "'45306' cannot be read as a date" in message
    status, (new, missing, never), message = predict(["2025-05-05", "", "never"])
    assert (status, message) == (0, "")
    assert new == missing != never
    status, answers, message = predict(["2024-13-45", "", "2024-01-15"])
    assert (status, answers[0]) == (0, missing)
    assert "'2024-13-45' cannot be read as a date" in message


@pytest.mark.parametrize(("old", "new"), [(["2024-01", "2024-02"], "Jan-24"), (["1.2.10"], "2.x")])
def test_a_column_with_no_known_value_gets_a_warning(trained, old, new):
    status, answers, message = trained(old)([new])
    assert (status, len(answers)) == (0, 1)
    assert f"no value is known from training, so all count as missing. It has {new!r}" in message


def test_a_spreadsheets_error_stops_training_unless_its_column_is_no_number(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("id,ratio,x,y\n1,1.5,1,a\n2,#DIV/0!,2,b\n3,2,3,a\n4,3,4,b\n")
    with pytest.raises(DataError, match="line 3: '#DIV/0!' in the column 'ratio'"):
        Tabular(path, "y", ignore=["id"]).dataset()
    ignored = Tabular(path, "y", ignore=["id", "Ratio"])
    as_text = Tabular(path, "y", read={"types": {"ratio": "text"}})
    assert ignored.model().encoding.numeric == ["x"]
    assert ignored.dataset().elastic_fingerprint == as_text.dataset().elastic_fingerprint


def test_codes_of_eight_digits_are_no_dates(trained):
    status, answers, _ = trained([f"1001010{digit}" for digit in range(1, 7)])(["10019999"])

    assert (status, len(answers)) == (0, 1)
