"""What `elastic predict` copies into its CSV stays text, in a spreadsheet and on a terminal."""

import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic.cli import main
from elastic.recipes import Tabular

CHANGED = {
    "=1+1": "'=1+1",
    "@SUM(1,2)": "'@SUM(1,2)",
    "+x": "'+x",
    "-x": "'-x",
    "-1+1": "'-1+1",
    " =1+1": "' =1+1",
    "\uff1d1+1": "'\uff1d1+1",
    "\t=1+1": r"'\t=1+1",
    "\r=1+1": r"'\r=1+1",
    "\tx": r"\tx",
    "a\rb": r"a\rb",
    "a;=1+1": "a;'=1+1",
    "a\n=1+1": "a\n'=1+1",
    "\x1b[2J\x07\x9b": r"\x1b[2J\x07\x9b",
}
UNTOUCHED = [
    *("-1.5", "+3", "-1,5", "-.5", "-1.5E-07", "-1.234,50", "-1 234", "-5%", "-inf", "-", "007"),
    *("a=b", "me@example.org", "2024-01-31", 'say "été", twice', "two\r\nlines", "1;-2", "C:\\x"),
]
CELLS = [*CHANGED, *UNTOUCHED]
CLASSES = {"=A1": "'=A1", "\x1b[2J": r"\x1b[2J"}


@pytest.fixture
def predict(tmp_path, monkeypatch, capsys):
    """The rows that are written for CELLS, by a model that always gives `answer`."""
    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "rows.parquet"

    def predict(answer, *options):
        count = len(CELLS)
        pq.write_table(
            pa.table({"=id": CELLS, "x": range(count), "y": ([*CLASSES] * count)[:count]}), path
        )
        model = Tabular(path, "y", ignore=["=id"], eval_fraction=0).model()
        *_, bias = model.parameters()
        bias.data[model.encoding.classes.index(answer)] = 1000
        monkeypatch.setattr("elastic.load_weights", lambda source: model.state_dict())
        assert main(["predict", "run", str(path), "--keep", "=id", *options]) == 0
        return list(csv.reader(io.StringIO(capsys.readouterr().out, newline="")))

    return predict


@pytest.mark.parametrize("answer", CLASSES)
def test_formulas_and_escapes_become_text_and_numbers_stay(predict, answer):
    rows = [[CHANGED.get(cell, cell), CLASSES[answer], "1"] for cell in CELLS]
    assert predict(answer) == [["'=id", "prediction", "probability"], *rows]


def test_raw_gives_the_cells_as_they_are(predict):
    rows = [[cell, "=A1", "1"] for cell in CELLS]
    assert predict("=A1", "--raw") == [["=id", "prediction", "probability"], *rows]
