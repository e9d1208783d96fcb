"""`elastic evaluate`: what it prints, and the files that it writes."""

import csv
import json
from pathlib import Path

import pytest
import torch
import yaml

from elastic.cli import main
from elastic.commands.outputs_file import write_outputs
from elastic.errors import ElasticError
from tests.evaluation.scoring import eval_columns

CONF = Path(__file__).parents[2] / "conf"


@pytest.fixture
def command(trained, configure, tmp_path):
    """The words that evaluate `trained` with `Talking`, in this process."""
    config = configure(run={"local": True}, task={"_target_": "tests.evaluation.scoring.Talking"})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return ["evaluate", str(tmp_path / "config.yaml"), "--checkpoint", trained.path]


def test_it_prints_metrics_as_harmless_text_and_writes_a_table(command, trained, tmp_path, capsys):
    assert main([*command, "-o", str(tmp_path / "out.csv"), "task.eval_rows=4"]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [["checkpoint", trained.checkpoint.path], ["step", "12"]]
    assert lines[2] == ["samples", "4"]
    assert lines[3][0] == "eval_loss"
    assert lines[4:] == [["eval_nothing", "nan"], ["eval_said", r"\x1b[2J"], ["more"]]
    with open(tmp_path / "out.csv") as file:
        rows = list(csv.DictReader(file))
    assert [row["row"] for row in rows] == ["0", "1", "2", "3"]
    assert rows[0]["text"] == "'=1+1"
    assert json.loads(rows[0]["seen"]) == [12, 3]


def test_json_and_torchs_format_keep_every_bit(command, trained, tmp_path, capsys):
    assert main([*command, "--json", "--output", str(tmp_path / "out.pt")]) == 0
    others = {"eval_nothing": None, "eval_said": "\x1b[2J\nmore"}
    assert json.loads(capsys.readouterr().out)["metrics"] == eval_columns(trained.metrics) | others
    assert torch.load(tmp_path / "out.pt")["predicted"].shape == (7, 1)


@pytest.mark.parametrize("name", ["absent/out.csv", "folder.csv", "out.xlsx", "config.yaml"])
def test_the_output_is_checked_before_the_work(name, command, tmp_path, capsys):
    (tmp_path / "folder.csv").mkdir()
    assert main([*command, "-o", str(tmp_path / name), "task._target_=no.Such"]) == 2
    assert name in capsys.readouterr().err


def test_a_failure_leaves_an_earlier_output_alone(command, tmp_path):
    (file := tmp_path / "out.csv").write_text("earlier")
    assert main([*command, "-o", str(file), "--checkpoint", str(tmp_path / "absent")]) == 1
    assert file.read_text() == "earlier"


def test_the_file_that_is_scored_is_not_written_over(command, tmp_path, capsys):
    (file := tmp_path / "test.csv").write_text("rows")
    (link := tmp_path / "link.csv").symlink_to(file)
    assert main([*command, "-o", str(link), f"task.eval_rows={file}"]) == 2
    assert "a file that the Task names" in capsys.readouterr().err
    assert file.read_text() == "rows"


def test_what_a_library_prints_stays_out_of_the_result(command, capfd):
    assert main([*command, "--json"]) == 0
    out, err = capfd.readouterr()
    assert json.loads(out)["samples"] == 7
    assert "from C" in err


def test_named_sets_share_a_table(tmp_path, capsys):
    file = tmp_path / "out.csv"
    sets = {"a": {"x": torch.tensor([[1, 2]])}, "b": {"dataset": torch.tensor([0.5]).bfloat16()}}
    write_outputs(sets, {"a": 1, "b": 1}, str(file), raw=False)
    assert file.read_text() == 'dataset_,x,dataset\na,"[1, 2]",\nb,,0.5\n'
    assert not capsys.readouterr().err


def test_rows_that_are_not_samples_are_pointed_out(tmp_path, capsys):
    (file := tmp_path / "out.csv").touch(0o600)
    write_outputs({"x": [1, 2, 3]}, 7, str(file), raw=False)
    assert file.stat().st_mode & 0o777 == 0o600
    assert "3 rows for 7 samples" in capsys.readouterr().err


def test_outputs_that_make_no_table_lose_nothing(tmp_path):
    (file := tmp_path / "out.csv").write_text("earlier")
    (tmp_path / "out.csv.pt").write_text("earlier")
    ragged = {"x": [1], "y": [1, 2]}
    with pytest.raises(ElasticError, match=r"'x' has 1, 'y' has 2.*out\.csv\.1\.pt"):
        write_outputs(ragged, 2, str(file), raw=False)
    assert torch.load(tmp_path / "out.csv.1.pt") == ragged
    with pytest.raises(ElasticError, match=r"Cannot write .*/out\.csv"):
        write_outputs({"name": ["a", "\udc80"]}, 2, str(file), raw=True)
    with pytest.raises(ElasticError, match="returned no outputs"):
        write_outputs({"a": {}}, {"a": 1}, str(file), raw=False)
    assert file.read_text() == (tmp_path / "out.csv.pt").read_text() == "earlier"
    assert len(list(tmp_path.iterdir())) == 3
