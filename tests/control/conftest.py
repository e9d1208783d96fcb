import contextlib
import threading
from dataclasses import replace

import pytest

from elastic.config import ControlConfig
from elastic.control.server import serve
from elastic.errors import ConfigError
from elastic.rundir.lease import Lease
from elastic.rundir.storage import Folder
from elastic.status import RunStatus, WorkerInfo


class Recorder:
    """`Controls` that note what they were asked."""

    def __init__(self):
        self.calls = []
        self.saving = threading.Semaphore(0)
        self.may_save = threading.Event()
        self.may_save.set()
        self.on_stop = lambda: None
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
        if not 1 <= workers <= 3:
            raise ConfigError(f"{workers} is not from 1 to 3")
        self.calls.append(("scale", workers))

    def drain(self, target):
        found = [
            w.id
            for w in self.now.workers
            if w.id == target or (isinstance(target, str) and w.node.startswith(target))
        ]
        if not found:
            raise ConfigError(f"no worker or node {target}")
        self.calls.append(("drain", target))
        return found

    def checkpoint(self, timeout_s=None):
        self.saving.release()
        self.may_save.wait(60)
        return "/runs/a/checkpoints/120"

    def stop(self):
        self.calls.append(("stop",))
        self.on_stop()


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
