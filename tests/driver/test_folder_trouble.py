"""Only checkpoints are essential, and nothing that may be a user's only weights is deleted."""

import contextlib
import errno
import itertools
import json
import os
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from elastic import CheckpointError, ElasticError
from elastic.rundir import lease
from elastic.rundir.history import History
from elastic.rundir.storage import Folder
from elastic.rundir.writer import RunWriter
from tests.support.faults import (
    around_checkpoint_files,
    between_writes,
    die,
    events,
    kill,
    me,
    saved,
    settled,
    until,
)
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy

RUN = {"run": {"name": "run"}, "train": GATED}


@pytest.fixture
def baseline(undisturbed):
    return undisturbed(Noisy(), train=GATED)


def stop(trainer):
    trainer.stop()


def save(trainer):
    trainer.checkpoint()


def warnings(result):
    return "\n".join(event.message for event in events(result, "warning"))


def contents(run):
    kept = (path for path in run.rglob("*") if path.suffix in (".safetensors", ".parquet"))
    return {path: path.read_bytes() for path in kept}


def move_checkpoints(run):
    (run / "checkpoints").rename(run / "old")


def lose_manifests(run):
    for manifest in run.glob("checkpoints/*/manifest.json"):
        manifest.unlink()


def move_checkpoints_and_events(run):
    move_checkpoints(run)
    (run / "events.jsonl").unlink()


@pytest.mark.parametrize(
    ("damage", "found"),
    [
        (move_checkpoints, "a history up to step 6"),
        (move_checkpoints_and_events, "a history up to step 6"),
        (lose_manifests, "weights in .*step-00000006"),
    ],
)
def test_a_run_that_has_lost_its_checkpoints_does_not_start_again(fit, damage, found):
    run = Path(fit(Noisy(), 1, {6: stop}, **RUN).path)
    damage(run)
    before = contents(run)
    for _ in range(2):
        with pytest.raises(CheckpointError, match=f"{found}.*Put the checkpoints back"):
            fit(Noisy(), **RUN)
    assert contents(run) == before


def test_a_run_that_crashed_before_its_first_save_starts_again(fit, baseline, tmp_path):
    history = History(Folder.at(tmp_path / "run"))
    history.add([{"step": 1, "loss": 9.0}])
    history.flush()
    assert_same_bits(fit(Noisy(), **RUN), baseline)


def test_a_rollback_does_not_start_again_when_the_checkpoints_are_gone(fit, tmp_path):
    script = {4: [save, lambda _: move_checkpoints(tmp_path / "run"), kill(0)]}
    with pytest.raises(CheckpointError, match="no longer holds its checkpoint of step 4"):
        fit(Noisy(), 1, script, **RUN)
    assert len(pq.read_table(tmp_path / "run/history")) == 4


def test_files_that_are_lost_during_a_run_are_written_again(fit, baseline, monkeypatch):
    monkeypatch.setattr(lease, "BEAT_S", 0.05)

    def written(trainer):
        run = Path(trainer.path)
        until(lambda: all(list(run.glob(f"{name}/*")) for name in ("tensorboard", "history")))
        until((run / "run.json").read_text)

    @between_writes
    def damage(run):
        for name in ("tensorboard", "history", ".probes"):
            (run / name).rename(run.with_name(name))
        (run / "events.jsonl").unlink()
        (run / "run.json").write_text("")

    result = fit(Noisy(), 1, {4: [written, damage, written], 6: [save, kill(0)]}, **RUN)
    assert_same_bits(result, baseline)
    for name in ("tensorboard", "run.json", "events.jsonl"):
        assert name in warnings(result)
    assert pq.read_table(f"{result.path}/history") == result.history
    assert not events(result, "eviction")


def test_a_worker_that_comes_before_a_lost_probe_is_back_is_not_refused(fit, baseline, monkeypatch):
    monkeypatch.setattr(RunWriter, "renew_probe", lambda writer: None)
    lose = between_writes(lambda run: shutil.rmtree(run / lease.PROBES))
    result = fit(Noisy(), 1, {4: [lose, save, kill(0)]}, **RUN)
    assert_same_bits(result, baseline)
    assert not events(result, "eviction")


def test_a_history_that_cannot_be_written_stops_no_checkpoint(fit, baseline, monkeypatch):
    def forbidden(history):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(History, "flush_rows", forbidden)
        first = fit(Noisy(), 1, {4: save, 6: stop}, **RUN)
    assert len(first.history) == 6
    assert warnings(first).count("Permission denied") == 1
    result = fit(Noisy(), **RUN)
    assert "lacks steps 1 to 6" in warnings(result)
    assert all(value.equal(baseline.state_dict()[k]) for k, value in result.state_dict().items())


@pytest.mark.parametrize("content", ["", '{"format": 2', "[]"])
def test_a_damaged_run_json_and_event_log_do_not_block_a_resume(fit, baseline, content):
    run = Path(fit(Noisy(), 1, {6: stop}, **RUN).path)
    (run / "run.json").write_text(content)
    (run / "events.jsonl").write_bytes((run / "events.jsonl").read_bytes()[:-20])
    result = fit(Noisy(), **RUN)
    assert_same_bits(result, baseline)
    assert "run.json was damaged" in warnings(result)
    assert "events.jsonl" in warnings(result)


class OnASmallDisk(Noisy):
    """The disk holds two checkpoints and a half. Worker 0 dies while it saves step 6.

    The coordinator deletes files while a worker saves, so a write may wait a while for room.
    """

    def setup(self, device):
        files = itertools.count(1)

        def has_room():
            with contextlib.suppress(FileNotFoundError):  # something is being deleted just now
                used = sum(f.stat().st_size for f in Path(self.run).glob("checkpoints/*/*"))
                return used <= 2.5 * self.size

        def after():
            if me() == 0 and next(files) == 5:
                die()
            until(has_room, "room on the disk", timeout_s=30)

        around_checkpoint_files(after=after)


def test_a_killed_savers_leftover_does_not_fill_the_disk(fit, baseline, tmp_path):
    size = sum(f.stat().st_size for f in Path(fit(Noisy()).path).glob("checkpoints/*/*"))
    task = OnASmallDisk(run=str(tmp_path / "run"), size=size)
    gone = lambda _: until(lambda: not list(tmp_path.glob("run/checkpoints/step-00000006-gen-1-*")))  # noqa: E731
    script = {2: settled(2), 4: saved(3), 8: gone, 10: saved(9)}
    result = fit(task, (1, 2), script, checkpoint={"every_steps": 3, "keep": 1}, **RUN)
    assert_same_bits(result, baseline)
    assert warnings(result) == "The save of step 6 was cut off. Its files are removed"
    assert len(os.listdir(tmp_path / "run/checkpoints")) == 1


def test_a_resume_first_removes_leftovers_and_drafts(fit):
    run = Path(fit(Noisy(), 1, {6: stop}, **RUN).path)
    (whole,) = run.glob("checkpoints/*")
    leftover = shutil.copytree(whole, whole.with_name("step-00000008-gen-1-2"))
    (leftover / "manifest.json").unlink()
    draft = run / "history/.from-step-0000000001.parquet.0123abcd"
    draft.touch()

    def check(_):
        assert not (leftover.exists() or draft.exists())

    assert "step 8 was cut off" in warnings(fit(Noisy(), 1, {"resume": check}, **RUN))


def test_a_run_whose_folder_is_taken_ends_and_writes_no_more(fit, tmp_path):
    @between_writes
    def take(run):
        path = run / "run.json"
        other = json.loads(path.read_text()) | {"owner": "another", "fit": "another"}
        path.write_text(json.dumps(other))

    with pytest.raises(ElasticError, match=r"Another live run|another run has taken"):
        fit(Noisy(), 1, {4: take}, **RUN)
    assert not list(tmp_path.glob("run/checkpoints/*/*.*"))
    assert json.loads((tmp_path / "run/run.json").read_text())["owner"] == "another"


def test_a_checkpoint_that_has_lost_its_manifest_is_no_leftover(fit):
    run = Path(fit(Noisy(), 1, {4: save, 6: stop}, **RUN).path)
    next(run.glob("checkpoints/step-00000006-*/manifest.json")).unlink()
    before = contents(run)
    with pytest.raises(CheckpointError, match=r"step-00000006.*was whole once.*from step 4"):
        fit(Noisy(), **RUN)
    assert contents(run) == before


def test_a_first_save_that_was_cut_off_stays_and_blocks_nothing(fit, baseline, tmp_path):
    class Dying(Noisy):
        def setup(self, device):
            files = itertools.count(1)
            around_checkpoint_files(after=lambda: next(files) == 2 and die())

    with pytest.raises(CheckpointError, match="go on from step 0"):
        fit(Dying(), 1, {4: stop}, **RUN)

    def check(_):
        assert list(tmp_path.glob("run/checkpoints/step-00000004-*/model.safetensors"))

    result = fit(Noisy(), 1, {6: check}, **RUN)
    assert "first save, of step 4, was cut off" in warnings(result)
    assert_same_bits(result, baseline)


def test_an_old_run_json_that_is_put_back_ends_nothing(fit, baseline):
    run = Path(fit(Noisy(), 1, {4: stop}, **RUN).path)
    old = (run / "run.json").read_text()
    backup = run / ".model.safetensors.20261229"
    backup.touch()
    put_back = between_writes(lambda run: (run / "run.json").write_text(old))
    result = fit(Noisy(), 1, {6: [put_back, save]}, **RUN)
    assert_same_bits(result, baseline)
    assert "run.json" in warnings(result)
    assert backup.exists()
