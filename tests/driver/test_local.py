"""`run.local`: one worker on the caller's thread, with a cluster's bits."""

import contextlib
import cProfile
import gc
import importlib
import json
import logging
import multiprocessing
import os
import pstats
import pty
import signal
import subprocess
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch

from elastic import (
    CheckpointError,
    ClusterError,
    ConfigError,
    ElasticTrainer,
    TaskError,
    load_weights,
)
from elastic.callbacks import KeepBest
from elastic.membership.coordinator import Coordinator
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from elastic.worker import hooks
from elastic.worker.torch_settings import read_settings
from tests.support.faults import Script, events, until
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Regression


def as_local(config):
    return config | {"run": config["run"] | {"local": True}}


@pytest.fixture
def fit_here(configure):
    def fit_here(task, *callbacks, workers=1, **sections):
        return ElasticTrainer(task, as_local(configure(workers, **sections)), callbacks).fit()

    return fit_here


def stop(trainer):
    trainer.stop()


def test_a_run_moves_between_this_process_and_a_cluster_with_the_same_bits(configure, undisturbed):
    config = configure(2, train=GATED | {"loader_workers": 1})
    # A callback's draws must not reach a step.
    first = Script({2: lambda _: torch.rand(3), 4: stop})
    assert len(ElasticTrainer(Noisy(), as_local(config), [first]).fit().history) == 4
    assert len(LocalTrainer(Noisy(), config, [Script({8: stop})]).fit().history) == 8
    last = Script()
    result = ElasticTrainer(Noisy(), as_local(config), [last]).fit()
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))
    assert result.history["workers"].to_pylist()[::11] == [1, 1]
    assert last.steps == [9, 10, 11, 12]
    assert [last.events[0].kind, last.events[-1].kind] == ["resume", "finish"]
    assert Path(result.path, "report.html").exists()


def test_the_task_and_callbacks_run_on_this_thread_where_profilers_see_them(fit_here):
    threads = set()

    class Watched(Regression):
        def setup(self, device):
            self.was_set_up = True

        def loss(self, model, batch):
            threads.add(threading.current_thread())
            assert self.step() == self.progress.step
            return super().loss(model, batch)

    def watched():
        task = Watched()
        task.step = lambda: task.progress.step  # a closure must follow the worker's copy
        return task

    task = watched()
    script = Script({3: lambda _: threads.add(threading.current_thread())})
    with cProfile.Profile() as python, torch.profiler.profile() as kernels:
        fit_here(task, script, train={"steps": 4})
    assert threads == {threading.current_thread()}
    assert vars(task).keys() == {"step"}
    assert (__file__, "loss") in {(file, name) for file, _, name in pstats.Stats(python).stats}
    assert {"elastic.compute", "aten::addmm"} <= {event.name for event in kernels.events()}


def process_state():
    importlib.import_module("torch._dynamo")  # its first import sets variables
    return {
        **read_settings(),
        "threads": torch.get_num_threads(),
        "generator": torch.get_rng_state().tolist(),
        "variables": dict(os.environ),
        "directory": os.getcwd(),
        "frozen": gc.get_freeze_count() > 0,
        "logging": (logging.lastResort, logging.basicConfig, logging.root.level),
        "profiler": torch.autograd.profiler.profile.__exit__,
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "children": set(multiprocessing.active_children()),
        "listening": [c for c in psutil.Process().net_connections() if c.status == "LISTEN"],
    }


def test_an_error_has_the_users_frames_and_leaves_nothing_behind(fit_here, tmp_path, capfd):
    class Failing(Regression):
        def setup(self, device):
            os.chdir(tmp_path)
            torch.set_float32_matmul_precision("high")

        def loss(self, model, batch):
            if (step := self.progress.step) == 3:
                raise KeyError(step)
            return super().loss(model, batch)

    before = process_state()
    threads = set(threading.enumerate())
    with pytest.raises(TaskError, match=r"(?s)The Task raised.*KeyError: 3") as raised:
        fit_here(Failing(), train={"loader_workers": 2}, checkpoint={"every_steps": 2})
    assert process_state() == before
    assert "fork" not in capfd.readouterr().err
    until(lambda: set(threading.enumerate()) <= threads, "the run's threads to end", 20)
    with pytest.raises(RuntimeError, match="No worker"):
        hooks.current()
    assert isinstance(raised.value.__cause__, KeyError)
    *_, (innermost, _) = traceback.walk_tb(raised.tb)  # where pdb.pm() stops
    assert innermost.f_locals["step"] == 3


def test_nobody_is_evicted_at_a_breakpoint(fit_here, monkeypatch):
    decisions = []
    decide = Coordinator.decide

    def counted(backend, now, inputs):
        decisions.append(now)
        return decide(backend, now, inputs)

    class Paused(Regression):
        def after_update(self, model):
            began = decisions[-1]
            until(lambda: decisions[-1] > began + 0.3, "every limit to pass", 20)
            hooks.current().mailbox.wait_until(lambda: True)  # raises in an evicted worker
            raise ValueError("sat it out")

    monkeypatch.setattr(Coordinator, "decide", counted)
    faults = {"silence_timeout_s": 0.05, "hang_timeout_s": 0.1}
    with pytest.raises(TaskError, match="sat it out"):  # before a save, which has the same limit
        fit_here(Paused(), faults=faults)


def test_callbacks_and_threads_steer_it_but_cannot_scale_it(fit_here):
    paths = []

    def at_the_start(trainer):
        with pytest.raises(CheckpointError, match="nothing to save"):
            trainer.checkpoint()
        for refused in (trainer.scale, trainer.drain):
            with pytest.raises(ConfigError, match=r"run\.local"):
                refused(1)

    def from_a_thread(trainer):
        paths.append(trainer.checkpoint())  # between evaluations
        threading.Thread(
            target=lambda: [paths.append(trainer.checkpoint()), trainer.stop()]
        ).start()

    script = Script({"start": at_the_start, 3: from_a_thread})
    best = KeepBest()
    result = fit_here(
        Regression(), script, best, workers=3, train={"steps": 10**6, "eval_every_steps": 2}
    )
    assert not script.actions
    assert len(paths) == 2
    assert len(events(result, "stop")) == 1
    assert best.step and load_weights(f"{result.path}/best")


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_saves_and_a_second_one_does_not(configure, monkeypatch, presses):
    class Interrupted(Regression):
        def after_update(self, model):
            for _ in range(presses * (self.progress.step == 3)):
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr("elastic.driver.signals.ECHO_S", 0)
    config = as_local(configure(train={"steps": 10**6}))
    with pytest.raises(KeyboardInterrupt):
        ElasticTrainer(Interrupted(), config).fit()
    run = Path(config["run"]["storage_path"], config["run"]["name"])
    assert json.loads((run / "run.json").read_text())["state"] == "stopped"
    assert len(list(run.glob("checkpoints/*/manifest.json"))) == 2 - presses


def test_what_a_cluster_would_refuse_or_recover_from_is_told(fit_here):
    class Crashing(Regression):
        def collate(self, samples):
            if multiprocessing.parent_process():
                os._exit(1)
            return super().collate(samples)

    with pytest.raises(TaskError, match=r"cannot be pickled.*self\.lock"):
        fit_here(Regression(lock=threading.Lock()))
    with pytest.raises(ClusterError, match="loader processes died"):
        fit_here(Crashing(), train={"loader_workers": 1})


def test_the_callers_default_dtype_is_not_used_and_that_is_told(fit_here, undisturbed):
    torch.set_default_dtype(torch.float64)
    try:
        result = fit_here(Noisy(), train=GATED)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))
    (warning,) = events(result, "warning")
    assert "default dtype" in warning.message


TASK = """
import atexit, sys
from tests.support.tasks import Regression

atexit.register(lambda: print("ray imported:", "ray" in sys.modules))

class Mine(Regression):
    def after_update(self, model):
        if self.progress.step == 2:
            breakpoint()
"""


def test_elastic_train_gives_pdb_the_terminal_under_the_runs_hash_seed(configure, tmp_path):
    config = configure(train={"steps": 1})
    run = Path(ElasticTrainer(Regression(), as_local(config)).fit().path)
    (first,) = run.glob("checkpoints/*")
    content = checkpoints.verify(Folder.at(first)) | {"hash_seed": 7}
    checkpoints.write_manifest(Folder.at(first), content)
    (tmp_path / "mine.py").write_text(TASK)
    (tmp_path / "mine.yaml").write_text(json.dumps(config | {"task": {"_target_": "mine.Mine"}}))
    variables = {"PYTHONPATH": str(Path(__file__).parents[2]), "TERM": "xterm"}
    variables["PYTHONBREAKPOINT"] = "ray.util.rpdb._driver_set_trace"  # as after a run on Ray
    ours, theirs = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "elastic", "train", "mine.yaml", "run.local=true", "train.steps=3"],
        cwd=tmp_path,
        env=os.environ | variables,
        stdin=theirs,
        stdout=theirs,
        stderr=theirs,
    )
    os.close(theirs)
    os.write(ours, b"p 'step', self.progress.step * 21\ncontinue\n")
    output = b""
    # On Linux, a terminal's end is an error.
    with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
        while block := terminal.read(4096):
            output += block
    assert process.wait() == 0, output.decode()
    assert b"('step', 42)" in output
    assert b"\x1b[?25l" not in output  # a live display hides the cursor
    assert b"ray imported: False" in output
    (manifest,) = run.glob("checkpoints/step-00000003-*/manifest.json")
    assert json.loads(manifest.read_text())["hash_seed"] == 7


def test_a_callbacks_torch_settings_do_not_reach_training(fit_here, undisturbed):
    def as_for_sampling(trainer):
        torch.set_default_dtype(torch.float64)
        torch.set_grad_enabled(False)

    result = fit_here(Noisy(), Script({2: as_for_sampling}), train=GATED)

    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


def test_a_second_thread_is_refused_since_it_would_share_the_generators(fit_here):
    others = []

    def train_beside(trainer):
        with ThreadPoolExecutor(1) as pool:
            others.append(pool.submit(fit_here, Regression(), run={"name": "beside"}))

    fit_here(Regression(), Script({2: train_beside}), train=GATED)

    with pytest.raises(ConfigError, match="Another thread"):
        others[0].result()
