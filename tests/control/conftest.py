import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from elastic import Callback
from elastic.config import ControlConfig
from elastic.control.server import serve
from elastic.errors import ConfigError, ElasticError
from elastic.rundir.lease import Lease
from elastic.rundir.storage import Folder
from elastic.status import RunStatus, WorkerInfo
from tests.support.faults import settled, until
from tests.support.local import LocalTrainer
from tests.support.tasks import Regression


class Recorder:
    """`Controls` that note each request and give fixed answers, for tests of the transport.

    They check nothing. What a run accepts or refuses is tested on a real one, in `training`.
    """

    def __init__(self):
        self.calls = []
        self.saving = threading.Semaphore(0)
        self.may_save = threading.Event()
        self.may_save.set()
        self.now = RunStatus(
            "training", "", 120, 500, 2.25, 1234.5, 3, 3, 0.4, 0.97,
            workers=(
                WorkerInfo(0, "training", "12345678" + "a" * 48, "10.0.0.1", 71, 0.625),
                WorkerInfo(2, "training", "b" * 56, "10.0.0.2", 72, 0.375),
                WorkerInfo(3, "pending", "", "", 0, 0.0),
            ),
        )  # fmt: skip

    def change(self, **values):
        self.now = replace(self.now, **values)

    def status(self):
        return self.now

    def scale(self, workers):
        self.calls.append(("scale", workers))

    def drain(self, target):
        self.calls.append(("drain", target))
        return [0, 2]

    def checkpoint(self, timeout_s=None):
        self.saving.release()
        self.may_save.wait(60)
        return "/runs/a/checkpoints/120"

    def stop(self):
        self.calls.append(("stop",))


@pytest.fixture(autouse=True)
def state_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.fixture
def controls():
    return Recorder()


@pytest.fixture
def run(tmp_path):
    return Folder.at(tmp_path / "my [run]")


@pytest.fixture
def lease(run):
    lease = Lease(run)
    yield lease
    with contextlib.suppress(ConfigError):
        lease.release("finished")


@pytest.fixture
def live(controls, run, lease):
    with serve(controls, run, ControlConfig()):
        yield run


class Training(Callback):
    """A real `fit()` on a thread, with two workers on a node each. It trains until stopped."""

    NODES = ("12345678" + "a" * 48, "b" * 56)

    def __init__(self):
        self.stepped = threading.Event()

    def on_step(self, record):
        self.stepped.set()

    def start(self, pool, config):
        nodes = dict(enumerate(self.NODES))
        trainer = LocalTrainer(Regression(), config, [self], node_of=lambda w: nodes.get(w, "c"))
        self.fitting = pool.submit(trainer.fit)
        until(lambda: self.stepped.is_set() or self.fitting.done(), "a step")
        assert not self.fitting.done(), self.fitting.result()
        self.run = Folder.at(trainer.path)
        settled(2)(trainer)

    def stop(self):
        with contextlib.suppress(ElasticError):  # it has ended already
            self.trainer.stop()
        return self.fitting.result()

    def requests(self):
        """Ends the run, and returns the messages of the scale and drain requests that it took."""
        return [event.message for event in self.stop().events if event.kind in ("scale", "drain")]


@pytest.fixture
def training(configure):
    training = Training()
    with ThreadPoolExecutor(1) as pool:
        try:
            training.start(pool, configure((1, 2), train={"steps": 10**8}))
            yield training
        finally:
            training.stop()
