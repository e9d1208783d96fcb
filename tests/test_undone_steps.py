"""What callbacks, a resume and a fork make of disputes and verdicts. The events are made up."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from elastic import Callback, EarlyStopping, ElasticTrainer, Event, KeepBest
from elastic.callbacks import Tune
from elastic.callbacks.sender import Sender
from elastic.callbacks.tracked_run import Mark
from elastic.config import load_config
from elastic.protocol.disputes import LOOK_BACK_CHECKS
from elastic.rundir import checkpoints
from elastic.rundir.disputes import CorrectionWatch
from elastic.rundir.history import History
from elastic.rundir.preparation import Preparation
from elastic.rundir.storage import Folder
from tests.support.faults import events, until
from tests.support.tasks import Regression


def event(kind, step, **more):
    return Event(kind, step, time.time(), f"a {kind}", **more)


def correction(last, back_to):
    return [event("dispute", last), event("verdict", last, worker=0), event("rollback", back_to)]


def append(path, *added):
    history = History(Folder.at(path))
    history.events += added
    history.flush()


class Run:
    """Stands in for the trainer, with a real folder."""

    def __init__(self, path, callback, every=5):
        train = {"steps": 99, "global_batch_size": 1, "micro_batch_size": 1, "eval_every_steps": 1}
        self.config = load_config({"train": train, "faults": {"verify_every_steps": every}})
        self.path, self.callback, self.history = str(path), callback, History(Folder.at(path))
        self.warnings, self.saves, self.stopped_at = [], 0, None
        self.trusted = None
        self._warn = self.warnings.append
        callback.trainer = self
        self.tell(event("start", 0))

    def tell(self, *told):
        for each in told:
            self.step = each.step
            self.history.truncate(each.step)
            self.history.events.append(each)
            self.history.flush()
            self.callback.on_event(each)

    def train(self, *scores):
        for score in scores:
            self.step += 1
            row = {"step": self.step, "eval_loss": score}
            self.history.add([row])
            self.callback.on_step(row)

    def checkpoint(self):
        self.saves += 1
        saved = Folder.at(self.path) / "checkpoints" / f"step-{self.step:08d}-gen-1-{self.saves}"
        checkpoints.write_manifest(saved, {"step": self.step, "time": time.time(), "files": {}})
        name = checkpoints.names(saved.parent)[-1]
        checkpoints.prune(saved.parent, name, keep=2, damaged=(), trusted=self.trusted)
        return str(saved)

    def stop(self):
        self.stopped_at = self.step

    def kept(self):
        return [name.step for name in checkpoints.names(Folder.at(self.path) / "best/checkpoints")]


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        ([event("verdict", 9, worker=0), event("eviction", 9), event("waiting", 9)], True),
        ([event("verdict", 9)], True),
        ([event("death", 9)], False),
        ([event("verdict", 9, worker=0), event("death", 12)], False),
        ([event("verdict", 9, worker=0), event("rollback", 5)], False),
    ],
)
def test_only_the_rollback_of_a_verdict_is_a_correction(between, expected):
    watch = CorrectionWatch()
    *_, last = map(watch.is_correction, [*between, event("rollback", 4)])
    assert last == expected


def test_the_best_goes_back_to_one_that_is_not_undone(tmp_path):
    run = Run(tmp_path, keeper := KeepBest())
    run.trusted = 3
    run.train(9, 8, 9)
    run.checkpoint()
    run.train(7, 6, 3, 2, 1)
    assert run.kept() == [2, 4, 7, 8]  # for the checkpoints of steps 3, 4, 7 and 8
    run.tell(event("resume", 8), *correction(8, 3))
    assert (keeper.step, keeper.value, run.kept()) == (2, 8, [2])
    run.train(7.5, 9, 9)
    assert (keeper.step, run.kept()) == (4, [2, 4])
    run.trusted = 6
    run.checkpoint()
    run.tell(event("checkpoint", 6))
    assert (run.kept(), run.warnings) == ([4], [])


def test_the_best_can_be_undone_altogether_or_be_lost_with_a_warning(tmp_path):
    run = Run(tmp_path, keeper := KeepBest())
    run.train(3, 2)
    run.tell(*correction(2, 0))
    assert (keeper.step, run.kept(), run.warnings) == (None, [], [])
    run.train(9, 8, 7, 6)
    run.tell(*correction(4, 2))
    assert run.kept() == [] and "is step 2, whose weights it no longer has" in run.warnings[0]


def test_a_finished_run_keeps_one_best_and_so_does_one_without_checks(tmp_path):
    run = Run(tmp_path / "a", KeepBest())
    run.train(9, 8, 7, 6, 5)
    run.tell(event("rollback", 5), event("finish", 5))
    assert run.kept() == [5]
    run = Run(tmp_path / "b", KeepBest(), every=None)
    run.train(9, 8, 7)
    run.tell(event("rollback", 0))
    assert run.kept() == [3]


def test_patience_is_counted_from_the_new_values(tmp_path):
    run = Run(tmp_path, EarlyStopping(patience=3))
    run.train(5, 1, 9, 9)
    run.tell(*correction(4, 1))
    run.train(9, 3, 3, 3)
    assert run.stopped_at is None
    run.train(3)
    assert run.stopped_at == 6


def test_a_launch_drops_an_undone_best_and_does_not_miss_undone_checkpoints(tmp_path):
    def launch():
        preparation = Preparation(Folder.at(tmp_path), run.config)
        try:
            return preparation.resume_point()
        finally:
            preparation.give_up("stopped", [], 10, lambda _: None)

    run = Run(tmp_path, KeepBest())
    run.train(3, 2)
    run.callback = Callback()  # the driver has gone
    run.tell(event("checkpoint", 2), *correction(2, 0))
    shutil.rmtree(tmp_path / "checkpoints")
    run.train(3)
    run.history.flush()
    assert launch() is None and run.kept() == []
    run.callback = KeepBest()
    run.callback.trainer = run
    run.train(3)
    assert launch() and run.kept() == [2]


def test_trackers_say_which_undone_steps_they_keep(tmp_path, monkeypatch):
    monkeypatch.setattr("elastic.callbacks.sender.GATHER_S", 0.01)
    monkeypatch.setattr("elastic.ray_backend.tune.report", lambda row: None)
    run = Run(tmp_path, Tune())
    sent = []
    connection = SimpleNamespace(open=lambda _: Mark(), send=sent.extend, close=lambda _: None)
    sender = Sender("MLflow", connection, Folder.at(tmp_path), {}, run.warnings.append, 10)
    sender.add_event(run.history.events[0])
    run.train(1, 1, 1)
    for step in (1, 2, 3):
        sender.add_row({"step": step, "loss": 9.0})
    until(lambda: len(sent) == 3, "the rows")
    for each in correction(3, 1):
        run.tell(each)
        sender.add_event(each)
    for step in (2, 3, 4):
        sender.add_row({"step": step, "loss": 1.0})
    sender.end(4)
    assert sender.wait(10, print) is None
    assert [row["step"] for row in sent] == [1, 2, 3, 4]
    assert [warning.split()[0] for warning in run.warnings] == ["Tune", "MLflow"]
    assert all("after step 1 and up to step 3" in warning for warning in run.warnings)


def test_a_resume_or_a_fork_warns_of_a_dispute_that_was_never_settled(configure):
    def fit(steps, name="a", **run):
        config = configure(
            run={"name": name, "local": True, **run},
            train={"steps": steps, "micro_batch_size": 20},
            checkpoint={"every_steps": 1},
            control={"enabled": False},
        )
        return ElasticTrainer(Regression(), config).fit()

    def warnings(result):
        return [each.message for each in events(result, "warning")]

    path = Path(fit(3).path)
    (path / "config.yaml").write_text("faults: {verify_every_steps: 1}")
    append(path, Event("dispute", LOOK_BACK_CHECKS + 1, time.time(), "Workers 0 and 1 disagree"))
    first = min(path.glob("checkpoints/*"))
    assert warnings(fit(1, "early", fork_from=str(first))) == []
    (forked,) = warnings(fit(3, "late", fork_from=str(path)))
    assert warnings(fit(3)) == [forked]
    for words in ("0 and 1 disagree", "step 3 may hold wrong", "run.fork_from", "of step 1 at"):
        assert words in forked
    append(path, event("verdict", 3))
    assert warnings(fit(3)) == [forked]  # the earlier one
