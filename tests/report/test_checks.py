import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from elastic import Event
from elastic.rundir.history import History
from elastic.rundir.storage import Folder
from tests.report.test_html import HOSTILE, Page, event, page_of

VERIFYING = b"faults: {verify_every_steps: 10}"


def stored(path, steps, checked, events=(), config=VERIFYING):
    steps = np.arange(1, steps + 1)
    verified = pa.array(np.full(len(steps), 2.0), mask=~np.isin(steps, checked))
    table = pa.table({"step": steps, "loss": 1 / steps, "time": steps * 1.0, "verified": verified})
    (path / "history").mkdir(parents=True)
    pq.write_table(table, path / "history/part-000000.parquet")
    history = History(run := Folder.at(path))
    history.events += events
    history.flush_events()
    run.write("config.yaml", config)
    return run


def section(page):
    return Page(page.source.partition("Checks by step")[2].partition("</section>")[0])


def test_every_checked_step_is_drawn_and_listed_and_is_no_metric(tmp_path):
    page = page_of(stored(tmp_path, 75, [1, 10, 20, 30, 33, 34, 35, 40, 50, 60, 70, 75]))
    assert section(page).elements.count(("rect", "check")) == 12
    assert "12 clean checks, the last at step 75" in page.text and "twice: 24" in page.text
    assert "steps: 1; 10 to 30 every 10; 33 to 35; 40 to 70 every 10; 75" in page.text
    assert "verified by step" not in page.text


def test_without_the_setting_a_metric_may_be_called_verified(tmp_path):
    page = page_of(stored(tmp_path, 3, [1, 2, 3], config=b"faults: {verify_every_steps: null}"))
    assert "verified by step" in page.text and "Checks" not in page.text


def test_each_dispute_is_shown_with_its_verdict_or_as_unsettled(tmp_path):
    events = [
        event("start", 0, 0),
        Event("dispute", 9, 1, HOSTILE),
        event("verdict", 9, 2, worker=0),
        event("verdict", 9, 2, worker=3),
        event("eviction", 9, 2, worker=0),
        event("rollback", 0, 3),
        event("dispute", 19, 4),
        event("verdict", 19, 5),
        event("death", 22, 6),
        event("rollback", 15, 6),
        event("recovery", 16, 7),
        event("dispute", 29, 8),
    ]
    page = page_of(stored(tmp_path, 29, [1], events, config=b""))
    shown = section(page)
    assert shown.text.endswith(
        f"10worker 0, worker 3{HOSTILE}\na verdict\na verdict\na rollback"
        "20no culprit founda dispute\na verdict"
        "30unsettleda dispute"
    )
    dots = [style for tag, style in shown.elements if tag == "circle"]
    assert dots == ["culprit", "blameless", "unsettled"]
    assert "1recoveries3disputes" in page.text and "verified by step" not in page.text


def test_many_checks_make_a_small_section(tmp_path):
    checked = np.cumsum(np.arange(100_000) % 2 + 1)  # no three of them are evenly spaced
    shown = section(page_of(stored(tmp_path, checked[-1], checked)))
    assert len(shown.source) < 80_000
    assert "100,000 clean checks" in shown.text and "99,700 earlier steps" in shown.text
