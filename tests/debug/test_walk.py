"""docs/debugging.md, followed with its own files and commands."""

import re
import shlex
import sys
from functools import partial
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from elastic.cli import main

PAGE = (Path(__file__).parents[2] / "docs" / "debugging.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def words(text, as_number=float):
    """Numbers are those of one machine. Indices and steps must be exact."""
    found = re.findall(r"\d+[.,]\d+|\w+|<-", text)
    return [as_number(float(w.replace(",", ""))) if re.search("[.,]", w) else w for w in found]


def test_from_the_spike_to_the_sample_to_a_repaired_run(tmp_path, monkeypatch, capsys, request):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("houses", None))
    Path("houses.py").write_text(blocks("python")[0])
    Path("houses.yaml").write_text(blocks("yaml")[0])
    for block in blocks("console"):
        command, _, shown = block.replace("\\\n", "").partition("\n")
        arguments = shlex.split(command)[2:]
        local = ["run.local=true"] if arguments[0] == "train" else []
        assert main(arguments + local) == 0
        printed = capsys.readouterr().out
        assert not shown or words(printed) == words(shown, partial(pytest.approx, rel=0.02))
    exec(blocks("python")[1], {})
    exec(blocks("python")[2], users_tests := {})
    users_tests["test_the_cluster_does_not_show"]()
    users_tests["test_the_loss_is_a_scalar"]()

    report = Path("runs/houses/report.html").read_text()
    assert re.findall(r"elastic replay \S+/runs/houses (\d+)", report) == ["163"]
    assert "Spikes" not in Path("runs/repaired/report.html").read_text()
    houses, repaired, gentler = (
        pq.read_table(f"runs/{name}/history").to_pylist()
        for name in ("houses", "repaired", "gentler")
    )
    assert repaired[:150] == gentler[:150] == houses[:150]
    assert [row["step"] for row in repaired if row["skipped"]] == [163]
    assert [houses[-1]["loss"], repaired[-1]["loss"]] == pytest.approx([0.19, 0.039], rel=0.05)
    assert gentler[-1]["lr"] == pytest.approx(0.002)
