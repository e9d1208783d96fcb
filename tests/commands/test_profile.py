"""`elastic profile` and `trainer.profile()`: the table, the trace, and what they leave alone."""

import gzip
import json
import os
import signal
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import yaml
from torch.optim.lr_scheduler import ReduceLROnPlateau

from elastic import ClusterError, ConfigError, ElasticTrainer, Schedule, TaskError
from elastic.cli import main
from elastic.protocol.phases import PhaseTracker
from elastic.protocol.profile import STEP_BEGINS, STEP_ENDS, WorkerProfile
from elastic.report.trace import write_trace
from elastic.worker.phase_timer import PhaseTimer
from tests.evaluation.scoring import contents
from tests.support.faults import Fault, Script, mailbox, me, until
from tests.support.kinds import changed
from tests.support.local import LocalTrainer
from tests.support.tasks import Regression, table

PHASES = ["load", "compute", "reduce", "vote", "update"]
LOCAL = {"local": True}


class Profiler(LocalTrainer):
    """Fails if one of the Task's faults never strikes, or if anything is left in the storage."""

    def profile(self, *args, **kwargs):
        with tempfile.TemporaryDirectory() as self._strikes:
            try:
                profile = super().profile(*args, **kwargs)
            finally:
                assert not list(Path(self.config.run.storage_path).glob(".profile-*"))
            assert len(os.listdir(self._strikes)) == len(getattr(self.task, "faults", ()))
        return profile


class Sleepy(Regression):
    """A sleep is a lower bound on a phase, however busy the machine."""

    def collate(self, samples):
        time.sleep(0.005)
        return super().collate(samples)

    def loss(self, model, batch):
        assert self.progress.training or self.progress.rehearsal, "it evaluates"
        assert self.progress.total_steps == 12
        time.sleep(0.02 * (me() == 1))
        return super().loss(model, batch)

    def after_update(self, model):
        time.sleep(0.01)


def ranges(path):
    """How often each range occurs, by the name of its process."""
    opener = gzip.open if str(path).endswith(".gz") else open
    with opener(path) as file:
        events = json.load(file)["traceEvents"]
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    found = {name: Counter() for name in names.values()}
    for event in events:
        if event["ph"] == "X":
            found[names[event["pid"]]][event["name"]] += 1
    return found


def steps_in(path):
    """Those of every worker, which must be the same."""
    counts = ranges(path).values()
    (steps,) = {tuple(int(n[5:]) for n in each if n.startswith("step ")) for each in counts}
    return list(steps)


@pytest.fixture
def trace(tmp_path):
    return tmp_path / "trace.json"


@pytest.fixture
def command(configure, tmp_path, trace, monkeypatch):
    monkeypatch.setattr("elastic.trainer.ElasticTrainer", Profiler)
    config = configure((1, 2), task={"_target_": "tests.commands.test_profile.Sleepy"})
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return ["profile", str(tmp_path / "config.yaml"), "-o", str(trace)]


def test_it_shows_every_workers_phases_and_leaves_the_run_alone(command, tmp_path, trace, capsys):
    (tmp_path / "run-0").mkdir()
    (tmp_path / "run-0" / "config.yaml").write_text("a run that could not be resumed")
    before = contents(tmp_path)
    overrides = [
        "train.global_batch_size=6",
        "train.eval_every_steps=1",
        "checkpoint.every_steps=1",
        f"track.mlflow_uri=file://{tmp_path}/tracked",
    ]
    assert main([*command, "--warmup", "2", "--steps", "2", *overrides]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "Steps 3 to 4 on 2 workers, in milliseconds a step:"
    assert lines[2].split() == ["worker", *PHASES, "step"]
    for worker, line in enumerate(lines[3:5]):
        assert line.startswith(f"{worker} (127.0.0.1, cpu)")
        load, compute, reduce, vote, update, step = (
            float(c.replace(",", "")) for c in line.split()[3:]
        )
        assert load >= 5 and compute >= 20 * worker and update >= 10
        assert step == pytest.approx(load + compute + reduce + vote + update, abs=0.05)
    assert list(ranges(trace)) == ["worker 0 on 127.0.0.1", "worker 1 on 127.0.0.1"]
    assert steps_in(trace) == [3, 4]
    for counts in ranges(trace).values():
        assert all(counts[f"elastic.{phase}"] >= 2 for phase in PHASES)
        assert counts["aten::mse_loss"] == 2
    trace.unlink()
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--steps", "0"], "steps is 0"),
        (["--warmup", "-1"], "warmup is -1"),
        (["train.steps=7"], "train.steps is 7, and the profile needs 5 to warm up and 3"),
        (["-o", "absent/trace.json"], "Cannot write absent/trace.json: No such file"),
        (["-o", "config.yaml"], "ends in .json"),
        (["-o", "s3://bucket/trace.json"], "Give a local file"),
    ],
)
def test_bad_input_is_refused_before_the_work(words, message, command, capsys):
    assert main([*command, *words, "task._target_=no.Such"]) == 2
    assert message in capsys.readouterr().err


def test_data_that_ends_too_soon_leaves_an_earlier_trace_alone(configure, trace):
    trace.write_text("earlier")
    trainer = Profiler(Regression(), configure(run=LOCAL, train={"epochs": 2}))
    with pytest.raises(ConfigError, match="ends after step 6, and the profile needs steps 1 to 8"):
        trainer.profile(trace)
    assert trace.read_text() == "earlier"


def from_the_start(self, device):
    self.profiler = torch.profiler.profile()
    self.profiler.start()


def by_schedule(self, device):
    schedule = torch.profiler.schedule(wait=5, warmup=1, active=1)
    self.profiler = torch.profiler.profile(schedule=schedule)
    self.profiler.start()


def in_step_seven(self, model):
    with torch.autograd.profiler.profile(enabled=self.progress.step == 7):
        pass


@pytest.mark.parametrize(
    "methods",
    [
        {"setup": from_the_start},
        pytest.param(
            {"setup": by_schedule, "after_update": lambda self, _: self.profiler.step()},
            marks=pytest.mark.slow,
        ),
        pytest.param({"after_update": in_step_seven}, marks=pytest.mark.slow),
    ],
)
def test_a_tasks_own_profiler_is_refused(methods, configure, trace):
    with pytest.raises(TaskError, match="The Task runs torch's profiler itself"):
        Profiler(changed(Regression, **methods), configure()).profile(trace)


def test_a_local_run_needs_no_warm_up_and_calls_no_callback(configure, tmp_path):
    start = torch.profiler.profile.start
    script = Script()
    trainer = Profiler(Regression(), configure(2, run=LOCAL), [script])
    profile = trainer.profile(tmp_path / "trace.json.gz", steps=1, warmup=0)
    assert steps_in(profile.trace) == [1]
    assert list(profile.seconds[0]) == [*PHASES, "other", "step"]
    assert str(profile).startswith("Step 1 on 1 worker,")
    assert script.steps == script.events == []
    assert torch.profiler.profile.start is start


def test_on_a_gpu_a_phase_gets_the_time_of_its_kernels(monkeypatch):
    clock = {"host": 0, "gpu": 0}

    class Event:
        def __init__(self, enable_timing):
            self.is_awaited = False

        def record(self):
            self.ms = max(clock.values())

        def synchronize(self):
            self.is_awaited = True

        def elapsed_time(self, later):
            assert later.is_awaited
            return later.ms - self.ms

    def work(phase, host=0, kernels=0):
        phases.enter(phase)
        clock["gpu"] = max(clock.values()) + kernels
        clock["host"] += host

    monkeypatch.setattr(torch.cuda, "Event", Event)
    phases = PhaseTracker()
    timer = PhaseTimer(phases, torch.device("cuda"))
    timer.begin_step()
    work("load", host=3)
    work("compute", host=1, kernels=50)
    work("load", host=3)  # behind the kernels
    work("reduce", host=46)  # reading the norm waits for them
    work("update", host=1, kernels=8)
    timer.end_step()
    assert timer.seconds() == [{"load": 0.003, "compute": 0.05, "reduce": 0, "update": 0.008}]


def test_machines_with_other_clocks_and_the_same_ids_are_told_apart(trace):
    def recorded(worker, now):
        host = {"pid": 7, "tid": 7, "ph": "X", "cat": "user_annotation", "dur": 1}
        events = [
            host | {"name": f"{STEP_BEGINS}1", "ts": now},
            host | {"name": "launch", "ph": "s", "id": 5, "ts": now + 2},
            {"name": "launch", "ph": "f", "id": 5, "ts": now + 3, "pid": 0, "tid": 7},
            {
                "name": "gemm",
                "ph": "X",
                "cat": "kernel",
                "ts": now + 3,
                "dur": 4,
                "pid": 0,
                "tid": 7,
            },
            host | {"name": f"{STEP_ENDS}1", "ts": now + 9},
        ]
        profile = WorkerProfile(
            worker=worker, address="node", device="cuda:0", first_step=1, steps=[], trace=""
        )
        return profile, gzip.compress(json.dumps({"traceEvents": events}).encode())

    write_trace(str(trace), *zip(recorded(0, 100), recorded(1, 9e9), strict=True))
    assert ranges(trace) == {
        f"worker {worker} {part}": {name: 1}
        for worker in range(2)
        for part, name in [("on node", "step 1"), ("GPU 0", "gemm")]
    }
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["ts"] for event in events if event["name"] == "gemm"] == [3, 3]
    assert list(Counter(event["id"] for event in events if "id" in event).values()) == [2, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("workers", "mesh", "fault", "steps"),
    [
        (4, {"shard": 2}, None, [3, 4]),
        (2, {}, Fault(0, 3, "compute"), [6, 7]),
        (2, {}, Fault(0, 4, "save", nth=2), [7, 8]),
        (2, {"shard": 2}, Fault(1, 3, "compute"), [3, 4]),  # no replica is left
    ],
    ids=["a mesh", "a kill", "a kill of the one that lists the traces", "a kill on a mesh"],
)
def test_all_workers_record_the_same_steps(workers, mesh, fault, steps, configure, trace):
    task = Regression(faults=[fault] if fault else [])
    config = configure(workers, mesh=mesh, train={"eval_every_steps": 2, "global_batch_size": 12})
    profile = Profiler(task, config).profile(trace, steps=2, warmup=2)
    assert len(profile.seconds) == len(ranges(trace)) == workers
    assert steps_in(trace) == steps


@pytest.mark.slow
def test_a_crash_in_every_worker_ends_it(configure, trace):
    task = Regression(faults=[Fault(None, 1, "compute")])
    with pytest.raises(ClusterError, match="without getting past step"):
        Profiler(task, configure(faults={"max_failures": 1})).profile(trace)


@pytest.mark.slow
def test_too_small_a_cluster_is_told_what_to_lower(configure, trace):
    config = configure((1, 2), faults={"startup_timeout_s": 5})
    with pytest.raises(ClusterError, match=r"needs all of scaling\.max_workers"):
        Profiler(Regression(), config, capacity=0).profile(trace)


def interrupt(pid):
    os.kill(pid, signal.SIGINT)
    until(lambda: getattr(mailbox(), "closed", False), "the end")


@pytest.mark.slow
@pytest.mark.parametrize("local", [False, True])
def test_ctrl_c_leaves_nothing(local, configure, trace, tmp_path):
    task = Regression(faults=[Fault(0, 6, "compute", partial(interrupt, os.getpid()))])
    with pytest.raises(KeyboardInterrupt):
        Profiler(task, configure(run={"local": local})).profile(trace)
    assert not list(tmp_path.iterdir())
    assert not torch.autograd._profiler_enabled()


@pytest.mark.slow
def test_a_fork_of_a_stream_with_a_schedule_that_awaits_evaluations(fit, configure, trace):
    task = changed(
        Regression,
        dataset=lambda self: lambda: iter(list(table(50))),
        scheduler=lambda self, made: Schedule(ReduceLROnPlateau(made), "epoch", "eval_loss"),
    )
    result = fit(task, train={"epochs": 1})
    before = contents(result.path)
    forking = partial(configure, 2, run={"fork_from": result.checkpoint.path})
    Profiler(task, forking(train={"epochs": 4})).profile(trace)
    assert steps_in(trace) == [9, 10, 11]
    assert contents(result.path) == before
    with pytest.raises(ConfigError, match="ends after step 9, and the profile needs steps 4 to 11"):
        Profiler(task, forking(train={"epochs": 3})).profile(trace)


@pytest.mark.slow
def test_the_traces_may_come_through_a_bucket(configure, trace):
    pytest.importorskip("moto")
    from elastic.rundir.storage import Folder
    from tests.support.s3 import s3_bucket

    with s3_bucket() as bucket:
        config = configure(2, run={"storage_path": bucket})
        Profiler(Regression(), config, node_of=lambda worker: f"node-{worker}").profile(trace)
        assert Folder.at(bucket).names() == []
    assert len(ranges(trace)) == 2


@pytest.mark.slow
def test_on_ray(configure, ray_cluster, trace, tmp_path):
    assert list(ElasticTrainer(Regression(), configure(2)).profile(trace).seconds) == [0, 1]
    assert list(tmp_path.iterdir()) == [trace]


@pytest.mark.slow
def test_a_lightning_module(configure, warm_libraries, trace):
    from elastic.adapters import from_lightning
    from tests.support.lightning_modules import Busy, Data

    config = configure(2) | {"train": {"epochs": 4, "micro_batch_size": 4}}
    adapted = from_lightning(Busy, Data, config)
    Profiler(adapted.task, adapted.config, adapted.callbacks).profile(trace)
    assert steps_in(trace) == [6, 7, 8]
