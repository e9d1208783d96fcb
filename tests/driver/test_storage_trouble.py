"""A run's answers to storage that hangs, fails for a while, or is not shared."""

import contextlib
import errno
import threading
import time
from concurrent.futures import wait
from pathlib import Path
from types import SimpleNamespace

import pytest

from elastic import CheckpointError, ClusterError
from elastic.config import load_config
from elastic.control import endpoint
from elastic.report.html import write_report
from elastic.rundir import checkpoints, lease, preparation, writer
from elastic.rundir.keeper import CheckpointKeeper
from elastic.rundir.storage import Folder
from elastic.util import serial
from tests.support.faults import events, kill, until
from tests.support.tasks import GATED, Noisy

NAME = {"name": "run"}
SPEED = 2000
"""At which the default `faults.hang_timeout_s` passes in 0.3 s."""


@pytest.fixture
def hang(monkeypatch):
    """`hang(owner, name)`: from now on, that call does not return in this process, and the time
    limits on storage pass `SPEED` times as fast. Returns an Event that a stuck call sets."""
    entered, over = threading.Event(), threading.Event()

    def stuck(*_):
        entered.set()
        over.wait()
        raise OSError("too late")

    def hang(owner, name):
        began = time.monotonic()

        def fast_clock():
            return began + SPEED * (time.monotonic() - began)

        monkeypatch.setattr(owner, name, stuck)
        monkeypatch.setattr(writer, "time", SimpleNamespace(monotonic=fast_clock, time=time.time))
        monkeypatch.setattr(serial, "wait", lambda futures, seconds: wait(futures, seconds / SPEED))
        return entered

    yield hang
    over.set()


def test_storage_that_hangs_fails_a_request_and_then_the_run(fit, hang):
    def ask(trainer):
        hang(Folder, "write")
        with pytest.raises(CheckpointError, match="hang_timeout_s"):
            trainer.checkpoint()

    with pytest.raises(CheckpointError, match=r"step 12.*hang_timeout_s"):
        fit(Noisy(), 1, {4: ask}, train=GATED)


@pytest.mark.parametrize("call", ["open", "resume_point"])
def test_no_start_waits_for_storage_for_ever(configure, tmp_path, hang, call):
    opened = preparation.Preparation(Folder.at(tmp_path / "run"), load_config(configure()))
    hang(Folder, "names")
    with pytest.raises(CheckpointError, match=r"did not answer.*_timeout_s"):
        getattr(opened, call)()
    with contextlib.suppress(TimeoutError):
        opened.give_up("failed", [], 1, write_report)  # ends the lease's thread


def test_a_rollback_waits_for_storage_off_the_event_loop_and_not_for_ever(fit, hang, monkeypatch):
    verified = threading.Event()
    find = CheckpointKeeper.find

    def slow(keeper):
        assert verified.wait(60)
        return find(keeper)

    def lose_all(trainer):
        trainer.checkpoint()
        monkeypatch.setattr(CheckpointKeeper, "find", slow)
        kill(0)(trainer)
        until(lambda: "verified" in trainer.status().waiting_for)
        trainer.scale(1)
        until(lambda: trainer.status().target_workers == 1, "a request to be served meanwhile")
        verified.set()

    def lose_all_for_good(trainer):
        hang(CheckpointKeeper, "find")
        kill(0)(trainer)

    with pytest.raises(CheckpointError, match=r"did not answer.*startup_timeout_s"):
        fit(Noisy(), (1, 2), {4: lose_all, 6: lose_all_for_good}, {"capacity": 1}, train=GATED)


def test_a_start_that_is_interrupted_lets_go_of_the_folder(configure, tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    folder = Folder.at(tmp_path / "run")
    monkeypatch.setattr(preparation, "result_within", interrupted)
    with pytest.raises(KeyboardInterrupt) as kept:  # as a notebook keeps its traceback
        preparation.Preparation(folder, load_config(configure()))
    until(lambda: (lease.read_run(folder) or {}).get("state") == "stopped", timeout_s=30)
    assert kept.value


@pytest.mark.timeout(30)
def test_the_control_service_ends_although_storage_hangs(tmp_path, hang):
    address = endpoint.Endpoint("1", "127.0.0.1:1", "here", None)
    with (
        pytest.raises(KeyError, match="the run's own error"),
        endpoint.published(Folder.at(tmp_path), address, "token"),
    ):
        entered = hang(Folder, "read")
        raise KeyError("the run's own error")
    assert entered.wait(20), "it never tried to withdraw its address"
    assert (tmp_path / endpoint.ENDPOINT_FILE).exists()


@pytest.fixture
def starve(monkeypatch):
    """An action: leave one of two workers, on a disk that is full for the next `saves`."""
    write = checkpoints.write_manifest

    def starve(saves):
        failures = [OSError(errno.ENOSPC, "No space left on device")] * saves

        def write_manifest(*arguments):
            if failures:
                raise failures.pop()
            write(*arguments)

        def action(trainer):
            monkeypatch.setattr(checkpoints, "write_manifest", write_manifest)
            trainer.cluster.resize(0)
            kill(0)(trainer)
            until(lambda: len(failures) < saves, "the final save")

        return action

    return starve


def test_a_failed_final_save_is_tried_again_on_request(fit, starve):
    def ask(trainer):
        with pytest.raises(CheckpointError, match="No space left"):
            trainer.checkpoint()
        assert "step-00000004" in trainer.checkpoint()
        trainer.cluster.resize(2)

    result = fit(Noisy(), 2, {4: starve(2), "warning": ask}, train=GATED)
    assert "step 4 could not be written" in events(result, "warning")[0].message
    assert result.history["workers"].to_pylist() == [2] * 12


def test_a_failed_final_save_is_tried_again_unasked(fit, starve, monkeypatch):
    monkeypatch.setattr("elastic.coordinator.checkpointing._RESAVE_S", 0.5)

    def await_save(trainer):
        until(
            lambda: list(Path(trainer.path).glob("checkpoints/*/manifest.json")), "another try", 30
        )
        trainer.cluster.resize(2)

    script = {4: starve(1), "warning": await_save}
    result = fit(Noisy(), 2, script, train=GATED)
    assert [event.step for event in events(result, "checkpoint")] == [4, 12]


@pytest.mark.parametrize("failures", [1, 2])
def test_a_failed_final_save_is_tried_again_before_giving_up(fit, starve, tmp_path, failures):
    def run_out_of_time(trainer):
        until(lambda: "min_workers" in trainer.status().waiting_for)
        trainer.cluster.skipped_s += trainer.config.faults.startup_timeout_s

    script = {4: [starve(failures), run_out_of_time]}
    faults = {"silence_timeout_s": 900}  # so that the skipped time evicts nobody
    kind, words = (ClusterError, "") if failures == 1 else (CheckpointError, ".*No space left")
    with pytest.raises(kind, match=f"startup_timeout_s.*1 of the 2 workers{words}"):
        fit(Noisy(), 2, script, train=GATED, run=NAME, faults=faults)
    manifests = Path(tmp_path).glob("run/checkpoints/step-00000004-*/manifest.json")
    assert len(list(manifests)) == (failures == 1)
