"""Files other than checkpoints that are damaged between runs, or lost during one."""

import codecs
import json
import os
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from elastic.events import Event
from elastic.rundir import history_parts
from elastic.rundir.history import History, read_events, read_history
from elastic.rundir.settings import SettingsLog, Span, read_spans
from elastic.rundir.storage import Folder

PARTS = [f"from-step-{step:010d}.parquet" for step in (1, 5, 9)]
EVENTS = [Event("checkpoint", step, 1e9, f"é {step}") for step in range(1, 6)]
RELEASED = Path(__file__).parents[1] / "state"


class Store(fs.SubTreeFileSystem):
    """Not local, and like a bucket it needs no folder to be made."""

    def open_output_stream(self, path, **options):
        self.create_dir(os.path.dirname(path))
        return super().open_output_stream(path, **options)


@pytest.fixture(params=["local", "uri"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.setattr(history_parts, "PART_STEPS", 4)
    if request.param == "local":
        return Folder.at(tmp_path)
    return Folder(Store(str(tmp_path.parent), fs.LocalFileSystem()), tmp_path.name, "mock://run")


def rows(first, last):
    return [{"step": step, "loss": step / 2} for step in range(first, last + 1)]


def filled(run):
    history = History(run)
    history.add(rows(1, 10))
    history.events += EVENTS[:3]
    history.flush()
    assert history.take_warnings() == []
    return history


def assert_holds(run, tmp_path, expected):
    for table in (read_history(run), pq.read_table(tmp_path / "history")):
        assert table.select(["step", "loss"]).to_pylist() == expected


def contents(folder):
    return [path.read_bytes() for path in folder.iterdir() if path.is_file()]


def flipped(path):
    data = bytearray(path.read_bytes())
    loss = pq.read_metadata(path).row_group(0).column(2)
    data[loss.data_page_offset - 2] ^= 1
    path.write_bytes(data)


HARM = {
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
    "flipped": flipped,
    "foreign": lambda path: pq.write_table(pa.table({"name": ["x"]}), path),
    "of other steps": lambda path: pq.write_table(pa.Table.from_pylist(rows(3, 6)), path),
}


@pytest.mark.parametrize("harm", HARM)
@pytest.mark.parametrize("index", [0, 1, 2])
def test_a_resume_goes_on_without_a_damaged_part(run, tmp_path, harm, index):
    filled(run)
    HARM[harm](tmp_path / "history" / PARTS[index])
    before = contents(tmp_path / "history")
    first, last = [(1, 4), (5, 8), (9, 10)][index]
    intact = rows(1, first - 1) + rows(last + 1, 10)
    assert read_history(run).select(["step", "loss"]).to_pylist() == intact

    history = History(run)
    history.truncate(10)
    history.add(rows(11, 13))
    history.flush()

    warnings = history.take_warnings()
    assert all(PARTS[index] in each for each in warnings) and len(warnings) <= 1 + (index == 2)
    assert f"steps {first} to {last}" in warnings[-1]
    assert_holds(run, tmp_path, intact + rows(11, 13))
    if harm != "missing":
        assert (tmp_path / "history" / f"_{PARTS[index]}").read_bytes() in before
    history.flush()
    assert history.take_warnings() == []


def test_a_second_damaged_part_does_not_replace_the_first(run, tmp_path):
    filled(run)
    for junk in (b"one", b"two"):
        (tmp_path / "history" / PARTS[2]).write_bytes(junk)
        History(run).flush()
    assert {b"one", b"two"} < set(contents(tmp_path / "history"))


@pytest.mark.parametrize(
    "name", [f"{PARTS[0]}.bak", "from-step-0000000001 (copy).parquet", "part-000000.parquet.bak"]
)
def test_a_stray_copy_doubles_no_row(run, tmp_path, name):
    filled(run)
    shutil.copy(tmp_path / "history" / PARTS[0], tmp_path / "history" / name)
    assert read_history(run)["step"].to_pylist() == list(range(1, 11))
    history = History(run)
    (warning,) = history.take_warnings()
    history.flush()
    assert name in warning and history.take_warnings() == []
    assert_holds(run, tmp_path, rows(1, 10))
    assert (tmp_path / "history" / f"_{name}").exists()


def test_a_history_with_a_hole_is_cut_and_added_to_by_step(run, tmp_path):
    filled(run)
    (tmp_path / "history" / PARTS[0]).unlink()
    history = History(run)
    history.truncate(6)
    history.flush()
    assert_holds(run, tmp_path, rows(5, 6))
    history.add([*rows(7, 9), {"step": 5, "loss": 9.0}, *rows(8, 9)])
    history.flush()
    assert_holds(run, tmp_path, [{"step": 5, "loss": 9.0}, *rows(6, 9)])


def test_values_are_stored_as_pyarrow_would_store_them(run):
    values = [
        {"step": 1, "epoch": 2**60 + 1, "skipped": True, "loss": float("inf"), "a": 3},
        {"step": 2, "skipped": False, "loss": None, "b": -0.5},
    ]
    history = History(run)
    history.add(values)
    history.flush()
    table = read_history(run)
    assert table == pa.Table.from_pylist(values, table.schema)


def by_position(tmp_path, first):
    """Parts as earlier releases wrote them. In a fork without a history, `first` is above 1."""
    shutil.rmtree(tmp_path / "history", ignore_errors=True)
    (tmp_path / "history").mkdir()
    table = pa.Table.from_pylist(rows(first, first + 9))
    for index in range(3):
        pq.write_table(table.slice(4 * index, 4), tmp_path / f"history/part-{index:06d}.parquet")


@pytest.mark.parametrize("first", [1, 3])
def test_a_crash_at_any_point_of_the_renaming_loses_and_doubles_no_row(
    run, tmp_path, monkeypatch, first
):
    def dying(method):
        def call(*arguments):
            if next(calls) == limit:
                raise KeyboardInterrupt
            return method(*arguments)

        return call

    for limit in range(7):
        by_position(tmp_path, first)
        calls = count()
        with monkeypatch.context() as patch:
            patch.setattr(Folder, "write", dying(Folder.write))
            patch.setattr(Folder, "delete", dying(Folder.delete))
            try:
                History(run).flush_rows()
            except KeyboardInterrupt:
                assert limit < 6
            else:
                assert limit == 6
        assert read_history(run)["step"].to_pylist() == list(range(first, first + 10))
        History(run).flush_rows()
        assert_holds(run, tmp_path, rows(first, first + 9))
        assert sorted(os.listdir(tmp_path / "history")) == PARTS


@pytest.mark.parametrize("name", ["format-1", "format-2"])
def test_a_released_folder_opens_whole(tmp_path, name):
    run = Folder.at(shutil.copytree(RELEASED / name, tmp_path / "run"))
    history = History(run)
    history.truncate(3)
    history.flush()
    released = pq.read_table(RELEASED / name / "history")
    assert pq.read_table(tmp_path / "run/history").to_pylist() == released.to_pylist()
    assert len(history.events) == len((RELEASED / name / "events.jsonl").read_text().splitlines())
    assert history.take_warnings() == SettingsLog(run).take_warnings() == []


def test_a_read_that_a_live_run_tore_is_made_again(run, monkeypatch):
    filled(run)
    read, torn = Folder.read, [PARTS[2]]

    def tearing(folder, name):
        return read(folder, torn.pop())[:-5] if name in torn else read(folder, name)

    monkeypatch.setattr(Folder, "read", tearing)
    assert len(read_history(run)) == 10 and not torn


def test_an_unreachable_store_is_not_taken_for_damage(run, monkeypatch):
    filled(run)
    monkeypatch.setattr(Folder, "read", unreachable)
    with pytest.raises(OSError, match="unreachable"):
        History(run)


def unreachable(*_):
    raise OSError("unreachable")


def line(**changes):
    return json.dumps(vars(EVENTS[0]) | changes).encode() + b"\n"


@pytest.mark.parametrize(
    ("change", "kept", "bad_line"),
    [
        (lambda data: data[:-7], 2, "3"),
        (lambda data: data[:-1], 3, None),
        (lambda data: data.replace(b"\n", b"\n\n", 1), 3, "2"),
        (lambda data: b"\xff\x00{\n" + data + b"\0" * 9, 3, "1, 5"),
        (lambda data: b'[1]\n{"a": 1}\nnull\n' + data, 3, "1, 2, 3"),
        (lambda data: line(step="1") + line(time=float("nan")) + data, 3, "1, 2"),
        (lambda data: codecs.BOM_UTF8 + data.replace(b"\n", b"\r\n"), 3, None),
    ],
    ids=["cut", "no newline", "blank", "garbled", "foreign", "mistyped", "windows"],
)
def test_the_intact_events_are_read_and_added_to(run, tmp_path, change, kept, bad_line):
    filled(run)
    path = tmp_path / "events.jsonl"
    path.write_bytes(before := change(path.read_bytes()))
    history = History(run)
    assert history.events == read_events(run) == EVENTS[:kept]
    history.events += EVENTS[3:]
    history.flush()
    assert read_events(run) == EVENTS[:kept] + EVENTS[3:]
    assert path.read_bytes().startswith(before)
    said = [f"events.jsonl has no whole event in line {bad_line}." in w for w in taken(history)]
    assert said == ([True] if bad_line else [])


def taken(owner):
    warnings = owner.take_warnings()
    assert owner.take_warnings() == []
    return warnings


@pytest.mark.parametrize("landed", [0, 10, 100, None])
def test_events_are_appended_and_a_failed_append_doubles_none(tmp_path, monkeypatch, landed):
    history = filled(run := Folder.at(tmp_path))
    path = tmp_path / "events.jsonl"
    before = path.stat()

    def full_disk(descriptor):
        if landed is not None:
            os.ftruncate(descriptor, before.st_size + landed)
        raise OSError("No space left on device")

    history.events += EVENTS[3:]
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", full_disk)
        history.flush_events()
    history.events.append(EVENTS[0])
    history.flush_events()
    assert read_events(run) == [*EVENTS, EVENTS[0]]
    assert path.stat().st_ino == before.st_ino
    assert history.take_warnings() == History(run).take_warnings() == []


def test_a_line_that_somebody_adds_during_the_run_stays(run, tmp_path):
    history = filled(run)
    with open(tmp_path / "events.jsonl", "ab") as file:
        file.write(line().strip())
    history.events.append(EVENTS[3])
    history.flush()
    assert read_events(run) == [*EVENTS[:3], EVENTS[0], EVENTS[3]]


def test_events_are_stored_although_the_rows_cannot_be(run, monkeypatch):
    history = filled(run)
    history.events.append(EVENTS[3])
    monkeypatch.setattr(history_parts.Parts, "store", unreachable)
    with pytest.raises(OSError):
        history.flush()
    assert read_events(run) == EVENTS[:4]


SPANS = [Span(1, {"train": {"steps": 9}}), Span(5, {"train": {"steps": 20}})]


def with_spans(run):
    settings = SettingsLog(run)
    for span in SPANS:
        settings.begin(span)
    settings.flush()
    return settings


@pytest.mark.parametrize("left", [None, b"", b"something else"])
@pytest.mark.parametrize("name", [f"history/{PARTS[0]}", "events.jsonl", "settings.yaml"])
def test_a_file_that_is_lost_during_the_run_is_written_again(run, tmp_path, name, left):
    history, settings = filled(run), with_spans(run)
    path = tmp_path / name
    whole = path.read_bytes()
    path.unlink()
    if left is not None:
        path.write_bytes(left)
    history.flush()
    settings.flush()
    assert path.read_bytes() == whole
    (warning,) = taken(history) + taken(settings)
    assert f"{name} was deleted or changed" in warning
    assert [each.read_bytes() for each in path.parent.glob("_*")] == ([left] if left else [])


def test_a_deleted_history_folder_is_written_again(run, tmp_path):
    history = filled(run)
    shutil.rmtree(tmp_path / "history")
    history.flush()
    assert_holds(run, tmp_path, rows(1, 10))
    (warning,) = taken(history)
    assert "history was deleted or changed" in warning


def test_a_flush_with_nothing_new_reads_and_writes_nothing(run, monkeypatch):
    filled(run), with_spans(run)
    history, settings = History(run), SettingsLog(run)
    history.truncate(10)
    for method in ("read", "write", "delete"):
        monkeypatch.setattr(Folder, method, unreachable)
    history.flush()
    settings.flush()


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"",
        lambda data: data[: data.rindex(b"  hardware")],
        lambda data: b"\xff" + data,
        lambda data: data.replace(b"first_step: 5", b"first_step: x"),
    ],
    ids=["empty", "cut", "garbled", "mistyped"],
)
def test_damaged_settings_are_set_aside(run, tmp_path, change):
    with_spans(run)
    path = tmp_path / "settings.yaml"
    path.write_bytes(damaged := change(path.read_bytes()))
    settings = SettingsLog(run)
    settings.begin(later := Span(11, {}))
    settings.flush()
    assert read_spans(run) == [later]
    assert (tmp_path / "_settings.yaml").read_bytes() == damaged
    (warning,) = taken(settings)
    assert "settings.yaml is damaged" in warning


PROGRAM = """
import shutil, sys
from elastic.rundir.fork import Fork
from elastic.rundir.history import History
from elastic.rundir.settings import SettingsLog
from elastic.rundir.storage import Folder
from elastic.rundir.tensorboard import TensorBoardLog

run = Folder.at(sys.argv[1])
history = History(run)
Fork(run, history, SettingsLog(run)).prepare(sys.argv[2], print)
history = History(run)
log = TensorBoardLog(run, history.table)
for each in (history, log):
    each.truncate(2)
    each.add([{"step": 3, "time": 1.0, "skipped": False, "eval_loss": 1.0}] * 2)
history.replace_evaluation({"step": 3, "eval_loss": 2.0})
history.flush()
log.close()
print({"torch", "pandas", "ray"} & set(sys.modules))
"""


def test_writing_a_runs_files_imports_neither_torch_nor_pandas(tmp_path):
    command = [sys.executable, "-c", PROGRAM, tmp_path, RELEASED / "format-2"]
    assert subprocess.check_output(command, text=True) == "set()\n"
    assert read_history(Folder.at(tmp_path))["eval_loss"].to_pylist()[2:] == [2.0]
    assert list(tmp_path.glob("tensorboard/*"))
