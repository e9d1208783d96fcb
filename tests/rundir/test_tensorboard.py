import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from pyarrow import fs
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.text.text_plugin import text_array_to_html
from tensorboard.util.tensor_util import make_ndarray

from elastic.rundir import tensorboard
from elastic.rundir.rows import table_of
from elastic.rundir.storage import Folder
from elastic.rundir.tensorboard import TensorBoardLog
from tests.report.test_html import HOSTILE, Page


@pytest.fixture(params=["local", "uri"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tensorboard, "PART_BYTES", 1000)
    if request.param == "local":
        return Folder.at(tmp_path)
    (tmp_path / "run/tensorboard").mkdir(parents=True)
    return Folder(fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem()), "run", "mock://run")


@pytest.fixture
def folder(run, tmp_path):
    return tmp_path / ("tensorboard" if run.local else "run/tensorboard")


def rows(first, last, loss):
    return [{"step": s, "time": 1e9 + s, "loss": loss} for s in range(first, last + 1)]


def curve(first, last, loss):
    return [(step, loss) for step in range(first, last + 1)]


def watched(reader, tag="loss"):
    """What a TensorBoard that stays open shows."""
    return [(e.step, e.tensor_proto.float_val[0]) for e in reader.Reload().Tensors(tag)]


def reader_of(folder):
    return EventAccumulator(str(folder), size_guidance={"tensors": 0})


def stored(folder):
    """What a reader that knows nothing of restarts finds."""
    return [
        (event.step, value.simple_value)
        for path in sorted(folder.iterdir())
        for event in LegacyEventFileLoader(str(path)).Load()
        for value in event.summary.value
    ]


def test_every_column_is_a_scalar(run, folder):
    log = TensorBoardLog(run)
    values = {"loss": math.nan, "skipped": True, "workers": 3, "é" * 99: -1e300, "eval_loss": None}
    log.add([{"step": 2**40, "time": 5.0, **values}])
    log.close()
    reader = reader_of(folder).Reload()
    assert set(reader.Tags()["tensors"]) == set(values) - {"eval_loss"}
    assert math.isnan(watched(reader)[0][1])
    assert watched(reader, "workers") == [(2**40, 3)]
    assert watched(reader, "é" * 99) == [(2**40, -math.inf)]
    assert reader.Tensors("skipped")[0].wall_time == 5.0


def shown_texts(folder, tag, markdown=True):
    """By step, what TensorBoard's text plugin gives a browser."""
    reader = reader_of(folder).Reload()
    assert tag in reader.PluginTagToContent("text")
    return {
        event.step: Page(text_array_to_html(make_ndarray(event.tensor_proto), markdown))
        for event in reader.Tensors(tag)
    }


@pytest.mark.parametrize("markdown", [True, False])
def test_text_is_shown_literally(tmp_path, markdown):
    marked = "# a\n\n**b** [c](d) ![e](f)\n```\ng\n```\n~~~\nh\n~~~\n\n\ti &amp; </pre>\n|j|\n|-|"
    same = [HOSTILE, marked, "", "\né\U0001f600\n"]
    expected = dict(zip(same, same, strict=True)) | {"\x00\x1b\udc80": r"\x00\x1b\udc80"}
    log = TensorBoardLog(Folder.at(tmp_path))
    log.add([{"step": step, "time": 1.0, "eval_x": text} for step, text in enumerate(expected, 1)])
    log.close()
    pages = shown_texts(tmp_path / "tensorboard", "eval_x/text_summary", markdown).values()
    assert [page.text for page in pages] == list(expected.values())
    assert all(page.elements == [("pre", None), ("code", None)] for page in pages)


def test_text_is_cut_rolled_back_and_written_again_beside_numbers(run, folder, monkeypatch):
    monkeypatch.setattr(tensorboard, "MOST_CHARACTERS", 2000)
    values = ["a" * 3000, 0.5, "b", "undone"]
    history = [{"step": step, "time": 1.0, "eval_x": x} for step, x in enumerate(values, 1)]
    log = TensorBoardLog(run, lambda: table_of(history))
    log.add(history)
    log.flush()
    min(folder.iterdir()).unlink()
    log.truncate(3)
    log.close()
    texts = {step: page.text for step, page in shown_texts(folder, "eval_x/text_summary").items()}
    note = "[2,000 of 3,000 characters. The history has them all.]"
    assert texts == {1: f"{'a' * 2000}\n{note}", 3: "b"}
    assert watched(reader_of(folder), "eval_x") == [(2, 0.5)]


def test_a_name_that_is_not_valid_text_is_written_all_the_same(run, folder):
    log = TensorBoardLog(run)
    log.add([{"step": 1, "time": 5.0, "a\udc80 b": 0}])
    log.close()
    assert watched(reader_of(folder), "a? b") == [(1, 0)]


def test_rolled_back_steps_vanish_for_old_and_new_readers(run, folder):
    log, reader = TensorBoardLog(run), reader_of(folder)
    for first in range(1, 300, 10):
        log.add(rows(first, first + 9, 1.0))
        log.flush()
        assert watched(reader) == curve(1, first + 9, 1.0)
    log.add(rows(301, 310, 1.0))
    log.truncate(200)
    log.flush()
    assert watched(reader) == stored(folder) == curve(1, 200, 1.0)
    log.add(rows(201, 250, 2.0))
    log.flush()
    log.truncate(130)
    log.add(rows(131, 140, 3.0))
    log.close()
    expected = curve(1, 130, 1.0) + curve(131, 140, 3.0)
    assert watched(reader) == watched(reader_of(folder)) == stored(folder) == expected


def test_a_rollback_keeps_earlier_rows_that_were_not_flushed(run, folder):
    log = TensorBoardLog(run)
    log.add(rows(1, 9, 1.0))
    log.truncate(5)
    log.add(rows(6, 7, 2.0))
    log.close()
    assert watched(reader_of(folder)) == curve(1, 5, 1.0) + curve(6, 7, 2.0)


def test_a_resume_mends_a_torn_record(run, folder):
    log = TensorBoardLog(run)
    log.add(rows(1, 10, 1.0))
    log.flush()
    (part,) = folder.iterdir()
    part.write_bytes(part.read_bytes()[:-7])
    log = TensorBoardLog(run)
    log.truncate(9)
    log.add(rows(10, 12, 2.0))
    log.close()
    assert stored(folder) == curve(1, 9, 1.0) + curve(10, 12, 2.0)


def test_a_part_of_release_0_1_is_resumed_and_truncated(run, folder):
    name = "events.out.tfevents.0000000000.from-step-126"
    (run / "tensorboard").write(name, (Path(__file__).parent / "format-1" / name).read_bytes())
    log = TensorBoardLog(run)
    log.truncate(130)
    log.add(rows(131, 132, 2.0))
    log.close()
    expected = curve(126, 130, 1.0) + curve(131, 132, 2.0)
    assert watched(reader_of(folder)) == stored(folder) == expected


def test_a_failed_flush_can_be_repeated(run, folder, monkeypatch):
    log = TensorBoardLog(run)
    log.add(rows(1, 5, 1.0))
    log.flush()
    log.add(rows(6, 100, 1.0))

    def full(*_):
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(Folder, "write", full)
        log.flush()
    log.close()
    assert stored(folder) == curve(1, 100, 1.0)


@pytest.mark.parametrize("harm", ["folder", "first", "emptied", "last"])
def test_what_is_lost_during_the_run_is_written_again_from_the_history(run, folder, harm):
    history = rows(1, 60, 1.0)
    log, reader = TensorBoardLog(run, lambda: table_of(history)), reader_of(folder)
    log.add(history)
    log.flush()
    assert watched(reader) == curve(1, 60, 1.0)
    parts = sorted(folder.iterdir())
    if harm == "folder":
        shutil.rmtree(folder)
        if not run.local:
            folder.mkdir()  # which a bucket would not need
    elif harm == "emptied":
        parts[1].write_bytes(b"")
    else:
        parts[0 if harm == "first" else -1].unlink()
    history += rows(61, 62, 2.0)
    log.add(history[-2:])
    log.flush()
    expected = curve(1, 60, 1.0) + curve(61, 62, 2.0)
    assert watched(reader) == watched(reader_of(folder)) == stored(folder) == expected
    (warning,) = log.take_warnings()
    assert "tensorboard/events.out" in warning
    log.close()
    assert log.take_warnings() == [] and stored(folder) == expected


@pytest.mark.parametrize("flushed", [0, 20, 50])
def test_a_new_writer_fills_the_gap_that_the_last_one_left(run, folder, monkeypatch, flushed):
    monkeypatch.setattr(tensorboard, "CATCH_UP_ROWS", 15)
    log = TensorBoardLog(run)
    log.add(rows(1, flushed, 1.0))
    log.flush()
    history = rows(1, 40, 1.0) + rows(41, 45, 2.0)
    log = TensorBoardLog(run, lambda: table_of(history))
    log.truncate(40)
    log.add(history[40:])
    log.flush()
    assert len(stored(folder)) == {0: 15, 20: 35, 50: 45}[flushed]
    log.close()
    assert watched(reader_of(folder)) == stored(folder) == curve(1, 40, 1.0) + curve(41, 45, 2.0)
    assert log.take_warnings() == []


def test_a_resume_writes_a_lost_first_part_again(run, folder):
    log = TensorBoardLog(run)
    log.add(history := rows(1, 60, 1.0))
    log.close()
    min(folder.iterdir()).unlink()
    log = TensorBoardLog(run, lambda: table_of(history))
    log.truncate(60)
    log.close()
    assert watched(reader_of(folder)) == stored(folder) == curve(1, 60, 1.0)


def test_reporting_imports_no_torch():
    modules = "elastic.report.html, elastic.report.progress, elastic.rundir.tensorboard"
    code = f"import sys, {modules}; print({{'torch', 'ray'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
