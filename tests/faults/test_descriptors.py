"""Whatever runs out of file descriptors, the user is told so, and no peer is blamed."""

import contextlib
import os
import re
import resource
import socket
import threading

import pytest
import torch.distributed as dist

from elastic.errors import ClusterError, TaskError
from tests.support.tasks import Regression

ADVICE = r"too few file descriptors left: its limit is 64\. Raise that with `ulimit -n 65536`"
FAULTS = {"max_failures": 0}


@pytest.fixture
def shared_memory():
    return True


def leave_free(count):
    """Use up all descriptors but `count`. Returns those taken."""
    taken = []
    with contextlib.suppress(OSError):
        while True:
            taken.append(os.open(os.devnull, os.O_RDONLY))
    for _ in range(count):
        os.close(taken.pop())
    return taken


class Limited(Regression):
    """Under `ulimit -n 64`. Only `free` descriptors are left at the place named by `short_in`."""

    short_in, free = "", 0

    def setup(self, device):
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        if self.short_in == "setup":
            leave_free(self.free)
        elif self.short_in == "gloo":
            self._before(dist, "ProcessGroupGloo")
        elif self.short_in == "shared memory":
            self._before(socket, "recv_fds")

    def _before(self, module, name):
        """As when another thread opens files just then. It has closed them when the call ends."""
        real = getattr(module, name)

        def call(*arguments):
            taken = leave_free(0)
            try:
                return real(*arguments)
            finally:
                for descriptor in taken:
                    os.close(descriptor)

        setattr(module, name, call)

    def model(self):
        if self.short_in == "model":
            leave_free(self.free)
        return super().model()


class Leaking(Limited):
    def loss(self, model, batch):
        leave_free(0)
        with open(os.devnull):
            pass


class StuckInALeak(Limited):
    def loss(self, model, batch):
        leave_free(0)
        threading.Event().wait()


@pytest.mark.parametrize(
    ("short_in", "free", "sections"),
    [
        pytest.param("setup", 3, {}, id="the store"),
        pytest.param("model", 5, {}, id="before a generation"),
        pytest.param("setup", 30, {"mesh": {"shard": 2}}, id="before a mesh"),
        pytest.param("gloo", 0, {"scaling": {"shared_memory": False}}, id="in Gloo"),
        pytest.param("shared memory", 0, {}, id="in shared memory"),
    ],
)
def test_a_worker_that_cannot_connect_is_evicted_with_the_reason(fit, short_in, free, sections):
    task = Limited(short_in=short_in, free=free)
    with pytest.raises(ClusterError, match=f"was evicted: it has {ADVICE}"):
        fit(task, 2, faults=FAULTS, train={"micro_batch_size": 2}, **sections)


def test_the_watchdog_does_not_take_its_own_lack_for_an_unreachable_peer(fit):
    sections = {"mesh": {"shard": 2}, "train": {"micro_batch_size": 2}}
    with pytest.raises(ClusterError, match=f"was evicted: it has {ADVICE}"):
        fit(StuckInALeak(), 2, faults=FAULTS | {"silence_timeout_s": 2}, **sections)


def test_the_tasks_own_error_keeps_its_traceback_and_gets_the_advice(fit):
    with pytest.raises(TaskError, match=re.compile(f"in loss.*Errno 24.*{ADVICE}", re.DOTALL)):
        fit(Leaking())


def test_a_limit_that_is_enough_is_no_obstacle(fit):
    assert len(fit(Limited(), 3, faults=FAULTS).history) == 12
