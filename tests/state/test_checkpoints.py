"""Checkpoints and run folders, on storage that misbehaves."""

import errno
import itertools
import json
import os
import shutil
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from elastic import CheckpointError, ConfigError, load_weights
from elastic.rundir import checkpoints, history
from elastic.rundir.storage import Folder
from elastic.worker import hooks
from tests.support.faults import (
    around_checkpoint_files,
    die,
    events,
    kill,
    mailbox,
    me,
    members,
    settled,
    until,
)
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Regression, Tokens

NAME = {"name": "run"}


def saved_steps(path):
    manifests = Path(path).glob("checkpoints/*/manifest.json")
    return sorted(json.loads(manifest.read_text())["step"] for manifest in manifests)


def test_only_the_newest_stay_and_plain_pytorch_loads_them(fit):
    result = fit(Tokens(), 2, checkpoint={"every_steps": 2, "keep": 2})
    assert saved_steps(result.path) == [10, 12]
    assert len(os.listdir(f"{result.path}/checkpoints")) == 2
    model = Tokens().model()
    with result.checkpoint.as_directory() as folder:
        model.load_state_dict(load_file(f"{folder}/model.safetensors"))
        assert {name.rpartition(".")[2] for name in os.listdir(folder)} == {"json", "safetensors"}
    torch.testing.assert_close(dict(model.state_dict()), load_weights(result.path), rtol=0, atol=0)
    assert pq.read_table(f"{result.path}/history").equals(result.history)


def test_saving_by_the_clock(fit, tmp_path):
    def await_save(trainer):
        until(lambda: 4 in saved_steps(trainer.path))

    result = fit(
        Noisy(),
        1,
        {4: await_save},
        train={"eval_every_steps": 4},
        checkpoint={"every_s": 0.2, "keep": 99},
    )
    assert 4 in saved_steps(result.path)


def test_a_finished_run_resumes_to_itself_and_goes_on_with_more_steps(fit):
    first = fit(Noisy(), 2, run=NAME)
    assert_same_bits(fit(Noisy(), 1, run=NAME), first)
    longer = fit(Noisy(), 3, run=NAME, train={"steps": 15, "eval_every_steps": 12})
    assert_same_bits(longer, fit(Noisy(), train={"steps": 15, "eval_every_steps": 12}))
    assert saved_steps(longer.path) == [12, 15]


@pytest.mark.parametrize(
    "name", ["model.safetensors", "training.safetensors", "state.json", "manifest.json"]
)
def test_a_flipped_byte_falls_back_to_the_checkpoint_before_with_a_warning(fit, name):
    first = fit(Noisy(), run=NAME, checkpoint={"every_steps": 5})
    expected = first.state_dict()
    path = Path(first.checkpoint.path, name)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    resumed = fit(Noisy(), run=NAME)
    assert name in events(resumed, "warning")[0].message
    assert events(resumed, "resume")[0].step == 10
    assert resumed.history["step"].to_pylist() == list(range(1, 13))
    torch.testing.assert_close(resumed.state_dict(), expected, rtol=0, atol=0)


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_again(fit):
    first = fit(Noisy(), run=NAME)
    os.unlink(f"{first.checkpoint.path}/state.json")
    with pytest.raises(CheckpointError, match="No checkpoint is whole"):
        fit(Noisy(), run=NAME)
    assert len(pq.read_table(f"{first.path}/history")) == 12


class Storing(Noisy):
    """Calls `trouble(files_so_far)` after each file of a save."""

    def setup(self, device):
        files = itertools.count(1)
        around_checkpoint_files(after=lambda: self.trouble(next(files)))


@pytest.mark.parametrize("files", [1, 2, 3])
def test_a_writer_killed_after_each_file_leaves_the_checkpoint_before(fit, undisturbed, files):
    def await_first(trainer):
        until(lambda: saved_steps(trainer.path))

    task = Storing(trouble=lambda count: die() if me() == 0 and count == 3 + files else None)
    script = {
        6: await_first,
        10: lambda trainer: until(lambda: [w for w in members(trainer) if w.id]),
    }
    result = fit(task, 1, script, train=GATED, checkpoint={"every_steps": 4, "keep": 9})
    assert [event.step for event in events(result, "rollback")] == [4]
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))
    assert len(os.listdir(f"{result.path}/checkpoints")) == 3


def fill_disk(when):
    def trouble(count):
        if when(count):
            raise OSError(errno.ENOSPC, "No space left on device")

    return trouble


def test_a_full_disk_mid_run_blames_no_worker(fit):
    result = fit(
        Storing(trouble=fill_disk(lambda count: count == 5)), 2, checkpoint={"every_steps": 4}
    )
    assert saved_steps(result.path) == [4, 12]
    assert "step 8 could not be written" in events(result, "warning")[0].message
    assert len(events(result, "regroup")) == 1


def test_a_full_disk_at_the_last_save_is_no_success(fit, undisturbed, tmp_path):
    task = Storing(trouble=fill_disk(lambda count: count > 3))
    with pytest.raises(
        CheckpointError, match=r"step 12.*No space left.*newest whole one is of step 5"
    ):
        fit(task, run=NAME, checkpoint={"every_steps": 5, "keep": 1})
    assert saved_steps(tmp_path / "run") == [5]
    assert_same_bits(fit(Noisy(), run=NAME), undisturbed(Noisy()))


def test_a_slow_writer_saves_one_steps_state(fit, undisturbed):
    class Slow(Noisy):
        waiting = False

        def setup(self, device):
            around_checkpoint_files(before=self.await_step_10)

        def await_step_10(self):
            self.waiting = True
            until(lambda: mailbox().step >= 10)

        def after_update(self, model):
            if self.progress.step >= 9 and not self.progress.rehearsal:
                until(lambda: self.waiting, "the writer")

    result = fit(Slow(), checkpoint={"every_steps": 7})
    (early,) = Path(result.path).glob("checkpoints/step-00000007-*")
    expected = undisturbed(Noisy(), train={"steps": 7}).state_dict()
    torch.testing.assert_close(load_weights(early), expected, rtol=0, atol=0)


class CopiedInMidPass(Noisy):
    """Step 7's state is copied while a forward pass of step 8 has changed the buffers."""

    def setup(self, device):
        self.stage = "before"
        hooks.current().before_checkpoint_copy = self.await_the_pass
        around_checkpoint_files(before=self.note_the_copy)

    def await_the_pass(self):
        until(lambda: self.stage != "before")
        self.stage = "copying"

    def note_the_copy(self):
        if self.stage == "copying":
            self.stage = "copied"

    def loss(self, model, batch):
        loss = super().loss(model, batch)
        if self.progress.step == 8 and self.stage == "before":
            self.stage = "in a pass"
            until(lambda: self.stage == "copied")
        return loss


class CopiedLate(Noisy):
    """Step 7's state is copied only once step 8 wants to update it."""

    held_up = False

    def setup(self, device):
        hooks.current().before_checkpoint_copy = self.await_the_update

    def await_the_update(self):
        until(lambda: mailbox().step > 7 or mailbox().phases.read()[0] == "update")
        time.sleep(0.05)  # in which an update that did not wait would do its harm
        self.held_up = True

    def after_update(self, model):
        assert self.held_up == (self.progress.step > 7)


@pytest.mark.parametrize("task", [CopiedInMidPass, CopiedLate])
def test_training_goes_on_during_the_copy_and_does_not_show_in_it(fit, task):
    result = fit(task(), checkpoint={"every_steps": 7})
    (early,) = Path(result.path).glob("checkpoints/step-00000007-*")
    expected = fit(Noisy(), train={"steps": 7}).checkpoint.path
    for name in ("model.safetensors", "training.safetensors"):
        torch.testing.assert_close(
            load_file(early / name), load_file(f"{expected}/{name}"), rtol=0, atol=0
        )


@pytest.mark.parametrize(
    ("task", "sections", "message"),
    [
        (
            Noisy(),
            {"train": {"global_batch_size": 10}},
            "train.global_batch_size was 20, and is now 10",
        ),
        (Noisy(), {"run": {"name": "run", "seed": 3}}, "run.seed was 0, and is now 3"),
        (Noisy(width=8), {}, r"parameter 0.weight was float32\[96, 8\]"),
        (Noisy(rows=51), {}, r"dataset\(\) was 52 samples, and is now 51"),
        (Noisy(), {"train": {"steps": 5}}, "at step 12, past the 5 steps"),
    ],
)
def test_resuming_as_another_run_names_the_difference_and_loses_nothing(
    fit, task, sections, message
):
    first = fit(Noisy(), run=NAME)
    config = Path(first.path, "config.yaml").read_text()
    with pytest.raises(ConfigError, match=message):
        fit(task, **{"run": NAME} | sections)
    assert Path(first.path, "config.yaml").read_text() == config
    assert pq.read_table(f"{first.path}/history").equals(first.history)


def test_a_changed_argument_gets_a_warning_that_says_which_value_holds(fit):
    fit(Regression(lr=0.02, hf_token="hunter2"), run=NAME, train={"steps": 2})
    result = fit(Regression(lr=0.5), run=NAME, train={"steps": 3})
    assert "lr from 0.02 to 0.5" in (message := events(result, "warning")[0].message)
    assert "lr stays 0.02, not 0.5" in message
    assert result.metrics["lr"] == 0.02
    assert not any(
        b"hunter2" in f.read_bytes() for f in Path(result.path).rglob("*") if f.is_file()
    )


def test_two_live_runs_cannot_share_a_name(fit, configure):
    def second(trainer):
        with pytest.raises(ConfigError, match=f"Another live run \\(process {os.getpid()}"):
            LocalTrainer(Noisy(), configure(run=NAME)).fit()

    assert len(fit(Noisy(), 1, {2: second}, train=GATED, run=NAME).history) == 12


class Unshared(Noisy):
    """Worker `outsider` sees another disk at the run's path."""

    def setup(self, device):
        if me() == self.outsider:
            at = Folder.at
            Folder.at = staticmethod(lambda location: at(f"{location}-elsewhere"))


def test_storage_that_a_node_does_not_share_is_refused(fit):
    with pytest.raises(
        CheckpointError, match=r"does not see what the driver wrote.*all nodes share"
    ):
        fit(Unshared(outsider=1), 2)
    result = fit(Unshared(outsider=2), (1, 2), {2: [settled(2), kill(0), settled(2)]}, train=GATED)
    assert [event.worker for event in events(result, "eviction")] == [2]


def test_a_relative_path_in_a_ray_job_is_refused(fit, tmp_path, monkeypatch):
    (job := tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1").mkdir(parents=True)
    monkeypatch.chdir(job)
    with pytest.raises(ConfigError, match="temporary copy"):
        fit(Noisy(), run={"storage_path": "./runs"})


class FrozenTrunk(Regression):
    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return model


def test_excluded_weights_are_left_out_and_rebuilt(fit):
    sections = {"run": NAME, "checkpoint": {"exclude": ["0.*"]}}
    fit(FrozenTrunk(), train={"steps": 5, "eval_every_steps": 5}, **sections)
    result = fit(FrozenTrunk(), 2, train={"eval_every_steps": 5}, **sections)
    assert list(load_weights(result.path)) == ["2.weight", "2.bias"]
    assert_same_bits(result, fit(FrozenTrunk(), train={"eval_every_steps": 5}))
    for pattern, message in (("2.*", "which is trained"), ("trunk.*", "matches no key")):
        with pytest.raises(ConfigError, match=message):
            fit(FrozenTrunk(), checkpoint={"exclude": [pattern]})


def test_init_from_takes_the_weights_and_nothing_else(fit):
    source = fit(Tokens())
    for location, shard in ((source.path, 1), (f"{source.checkpoint.path}/model.safetensors", 2)):
        run, train = {"init_from": location, "seed": 9}, {"steps": 1, "micro_batch_size": 5}
        result = fit(Tokens(lr=0.0), shard, run=run, train=train, mesh={"shard": shard})
        assert len(result.history) == 1
        torch.testing.assert_close(result.state_dict(), source.state_dict(), rtol=0, atol=0)
    with pytest.raises(ConfigError, match="weights that the model lacks"):
        fit(Noisy(), run={"init_from": source.path})
    with pytest.raises(CheckpointError, match="is no checkpoint"):
        fit(Noisy(), run={"init_from": "nowhere"})


def test_an_init_from_that_cannot_be_read_is_named(fit, monkeypatch):
    def denied(location):
        raise PermissionError("access denied")

    monkeypatch.setattr(checkpoints, "find_weights", denied)
    with pytest.raises(CheckpointError, match=r"Cannot use .*base: access denied"):
        fit(Noisy(), run={"init_from": "base"})


def test_a_run_folder_of_format_1_resumes(fit, tmp_path):
    """The folder is `Regression()` after 3 of 6 steps. It stays as it is for good."""
    shutil.copytree(Path(__file__).parent / "format-1", tmp_path / "run")
    train = {"steps": 6, "eval_every_steps": 3}
    resumed, fresh = fit(Regression(), 2, run=NAME, train=train), fit(Regression(), train=train)
    assert events(resumed, "resume")[0].step == 3
    torch.testing.assert_close(resumed.state_dict(), fresh.state_dict())
    assert resumed.history["loss"].to_pylist() == pytest.approx(fresh.history["loss"].to_pylist())


def test_a_newer_format_asks_for_an_upgrade(fit, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "run.json").write_text('{"format": 99}')
    with pytest.raises(CheckpointError, match=r"format 99.*Upgrade"):
        fit(Regression(), run=NAME)


@pytest.mark.parametrize("cut", [0, 3, 4, 5, 8, 10])
def test_the_history_is_cut_back_across_its_parts(tmp_path, monkeypatch, cut):
    monkeypatch.setattr("elastic.rundir.history_parts.PART_STEPS", 4)
    log = history.History(folder := Folder.at(tmp_path))
    log.add({"step": step, "loss": 1.0} for step in range(1, 11))
    log.flush()
    log.truncate(cut)
    log.flush()
    assert history.read_history(folder)["step"].to_pylist() == list(range(1, cut + 1))
    log.add([{"step": cut + 1, "loss": 2.0, "new": 3.0}])
    log.flush()
    assert history.read_history(folder)["new"].to_pylist() == [None] * cut + [3.0]


@pytest.mark.parametrize(
    "location", ["nofs://me:hunter2@host/runs", "nofs://host/runs?region=x&sig=hunter2"]
)
def test_an_error_about_storage_shows_no_credentials(location):
    with pytest.raises(CheckpointError, match="host/runs") as caught:
        Folder.at(location)
    assert "hunter2" not in str(caught.value)
