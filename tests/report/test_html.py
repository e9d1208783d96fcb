import math
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from elastic import Event
from elastic.cli import main
from elastic.protocol.records import as_evaluation
from elastic.report import evaluations
from elastic.report.html import write_report
from elastic.report.timeline import Timeline
from elastic.rundir.history import History
from elastic.rundir.lease import Lease
from elastic.rundir.rows import table_of
from elastic.rundir.storage import Folder

HOSTILE = "\"'></title></svg><script>document.write('ran')</script><img src=x>"
LATER = 1e6


def event(kind, step, time, **more):
    return Event(kind, step, time, f"a {kind}", **more)


# Two fits, a long time apart. The first rolls back from step 6 to 4, and fails at 7.
EVENTS = [
    event("start", 0, 100),
    event("waiting", 0, 101),
    event("join", 0, 103, worker=0),
    event("join", 0, 103, worker=1),
    event("regroup", 0, 103, workers=2),
    event("death", 2, 105, worker=0),
    event("stall", 2, 105.5, seconds=0.5),
    event("join", 3, 107, worker=2),
    event("death", 6, 110, worker=1),
    event("eviction", 6, 110, worker=2),
    event("rollback", 4, 110),
    event("waiting", 4, 110),
    event("join", 4, 114, worker=3),
    event("regroup", 4, 114, workers=1),
    event("stall", 4, 114, seconds=4.5),
    event("failure", 7, 117),
    event("resume", 6, LATER),
    event("join", 6, LATER + 2, worker=0),
    event("finish", 8, LATER + 5),
]
TIMES = [104, 105, 107, 108, 115, 116, LATER + 3, LATER + 4]


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.source, self.elements, self.text = source, [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes).get("class")))

    def handle_data(self, data):
        self.text += data


def stored(path, events=EVENTS, losses=range(8, 0, -1), **more):
    run = Folder.at(path)
    history = History(run)
    history.add(
        {"step": step + 1, "loss": loss, "grad_norm": 1.0, "time": TIMES[step], **more}
        for step, loss in enumerate(losses)
    )
    history.events += events
    history.flush()
    return run


def page_of(run):
    return Page(Path(write_report(run)).read_text())


def test_each_second_of_running_is_counted_once():
    timeline = Timeline(EVENTS, np.arange(1, 9), np.array(TIMES))
    assert timeline.total_s == 22
    assert timeline.wall_time() == {
        "start-up": 3 + 2,
        "stalls": 0.5 + 0.5,
        "repeated": 1.5 + 1,
        "waiting": 4,
        "finishing": 1,
        "steps": 8.5,
    }
    assert [(m.worker, m.lane, m.start_s, m.end_s) for m in timeline.memberships()] == [
        (0, 0, 3, 5),
        (1, 1, 3, 10),
        (2, 0, 7, 10),
        (3, 0, 14, 17),
        (0, 0, 19, 22),
    ]


def test_every_death_join_and_stall_is_drawn(tmp_path):
    page = page_of(stored(tmp_path))
    drawn = [style for tag, style in page.elements if tag in ("circle", "rect")]
    expected = {"join": 5, "member": 5, "death": 2, "eviction": 1, "stalls": 2, "resume": 1}
    assert {style: drawn.count(style) for style in expected} == expected
    assert ("span", "state finished") in page.elements


@pytest.mark.parametrize(
    "losses",
    [[], [0.0], [math.nan] * 3, [1, math.inf, -1e308, 1e308, None], [1e-30, 1e-30, 1e30], [5e-324]],
)
@pytest.mark.parametrize(("events", "state"), [(0, "crashed"), (3, "crashed"), (16, "failed")])
def test_any_history_gives_finite_pictures(tmp_path, losses, events, state):
    page = page_of(stored(tmp_path, EVENTS[:events], losses))
    assert ("span", f"state {state}") in page.elements
    assert not re.search(r'="[^"]*\b(nan|inf)\b', page.source)
    assert (("pre", "error") in page.elements) == (state == "failed")


def test_a_million_steps_make_a_small_page_that_keeps_the_spike(tmp_path):
    steps = np.arange(1, 1_000_001)
    losses = np.where(steps == 777_777, 25.0, 2 + np.sin(steps))
    (tmp_path / "history").mkdir()
    table = pa.table(
        {"step": steps, "loss": losses, "eval_loss": losses / 9, "time": steps + 103.0}
    )
    pq.write_table(table, tmp_path / "history/part-000000.parquet")
    page = page_of(stored(tmp_path, EVENTS[:5], []))
    assert len(page.source) < 150_000
    assert ">25</text>" in page.source.partition("Gradient norm")[0]


@pytest.fixture
def hostile_run(tmp_path):
    events = [*EVENTS[:-1], Event("death", 8, LATER + 4, HOSTILE, worker=0, node="<img x>")]
    events.append(Event("failure", 8, LATER + 5, HOSTILE))
    run = stored(tmp_path / "<img src=x>", events, **{HOSTILE: 1.0})
    run.write("config.yaml", f"run: s3://me:secret@bucket\n{HOSTILE}".encode())
    return run


def test_users_text_stays_text(hostile_run):
    page = page_of(hostile_run)
    assert not {"script", "img"} & {tag for tag, _ in page.elements}
    assert page.text.count(HOSTILE) == 6
    assert "secret" not in page.source


def page_with(path, rows):
    history = History(run := Folder.at(path))
    history.add({"step": step, "loss": 1.0, "time": 1.0, **row} for step, row in enumerate(rows, 1))
    history.flush()
    return page_of(run)


def test_each_set_has_its_dots_in_the_chart_of_the_loss(tmp_path):
    scores = as_evaluation({"eval_val_loss": 2.0, f"eval_{HOSTILE}_loss": 3.0})
    page = page_with(tmp_path, [{}, scores])
    chart = Page(page.source.partition("Gradient norm")[0])
    assert [style for tag, style in chart.elements if tag == "circle"] == [
        "evaluation",
        "evaluation set-1",
    ]
    assert "val, step 2: 2" in chart.text and f"{HOSTILE}, step 2: 3" in chart.text
    assert "2last eval_val_loss" in chart.text
    assert not {"script", "img"} & {tag for tag, _ in page.elements}


def test_a_sets_name_is_told_from_a_metrics():
    trained = {"step": 1, "aux_loss": 1.0, "eval_own_loss": 1.0}
    columns = {f"eval_{s}_{m}": 1.0 for s in ("wiki", "wiki_clean") for m in ("loss", "aux_loss")}
    assert evaluations.curves(table_of([trained, trained | as_evaluation(columns)])) == {
        "aux_loss": {"wiki": "eval_wiki_aux_loss", "wiki_clean": "eval_wiki_clean_aux_loss"},
        "own_loss": {"": "eval_own_loss"},
        "loss": {"wiki": "eval_wiki_loss", "wiki_clean": "eval_wiki_clean_loss"},
    }


def test_an_evaluations_text_is_shown_by_step_and_stays_text(tmp_path):
    values = [f"{HOSTILE}\n\tb\x00\x1b\udc80", "", 0.5, "newest"]
    page = page_with(tmp_path, [{"eval_loss": math.nan, "eval_x": value} for value in values])
    assert f"step 4\nneweststep 2Empty.step 1\n{HOSTILE}\n\tb\\x00\\x1b\\udc80" in page.text
    assert "evaluation, step 3: 0.5" in page.text
    assert not {"script", "img"} & {tag for tag, _ in page.elements}


def test_much_text_makes_a_small_page_that_says_what_it_leaves_out(tmp_path):
    row = {"eval_loss": 1.0} | {f"eval_{number}": "a" * 20_000 for number in range(14)}
    page = page_with(tmp_path, [row] * 30)
    assert len(page.source) < 330_000
    for words in ("step 30\n", "step 1\n", "8 of 30 steps", "10,000 of 20,000", "2 more text"):
        assert words in page.text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on the PATH")
def test_a_browser_builds_the_same_page(hostile_run, tmp_path):
    ours = page_of(hostile_run)
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    command = ["chromium", *(f"--{flag}" for flag in flags.split())]
    command += [
        f"--user-data-dir={tmp_path}/profile",
        Path(hostile_run.path, "report.html").as_uri(),
    ]
    built = Page(subprocess.run(command, capture_output=True, text=True, timeout=120).stdout)
    assert [element for element in built.elements if element[0] != "tbody"] == ours.elements


def test_the_command_reports_on_a_live_run_and_refuses_other_folders(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "no run.json" in capsys.readouterr().err
    lease = Lease(stored(tmp_path, EVENTS[:-1]))
    assert main(["report", str(tmp_path)]) == 0
    lease.release("stopped")
    assert "state running" in Path(capsys.readouterr().out.strip()).read_text()
