import errno
import fcntl
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from elastic.control.lookup import state_of
from elastic.errors import ConfigError
from elastic.rundir.lease import Claim, Lease
from elastic.rundir.storage import Folder

FORK = multiprocessing.get_context("fork")


@pytest.fixture
def run(tmp_path):
    return Folder.at(tmp_path)


def crash(run):
    def hold():
        lease = Lease(run)  # noqa: F841
        os.kill(os.getpid(), signal.SIGKILL)

    process = FORK.Process(target=hold)
    process.start()
    process.join(60)
    assert process.exitcode == -signal.SIGKILL


def test_a_lease_and_the_plain_flock_of_release_0_1_exclude_each_other(run, tmp_path):
    lease = Lease(run)
    with open(tmp_path / ".lock", "w") as released:
        with pytest.raises(BlockingIOError):
            fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        lease.release("stopped")
        fcntl.flock(released, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(ConfigError, match="Another live run"):
            Lease(run)


def test_a_killed_holder_frees_the_folder_at_once(run):
    crash(run)
    assert state_of(run) == "crashed"
    lease = Lease(run, abandoned=SimpleNamespace(wait=pytest.fail))
    assert state_of(run) == "running"
    lease.release("finished")


def test_another_thread_releases_the_lease(run):
    with ThreadPoolExecutor(1) as thread:
        lease = thread.submit(Lease, run).result()
        lease.release("stopped")
        Lease(run).release("finished")


def test_a_fork_neither_frees_the_lock_nor_outlasts_its_release(run):
    lease = Lease(run)
    brief = FORK.Process(target=int)
    brief.start()
    brief.join(60)
    with pytest.raises(ConfigError, match="Another live run"):
        Lease(run)
    lasting = FORK.Process(target=signal.pause)
    lasting.start()
    try:
        lease.release("stopped")
        Lease(run).release("finished")
    finally:
        lasting.kill()
        lasting.join(60)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_without_flock_the_heartbeat_decides(run, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", unsupported)
    first = Lease(run)
    assert state_of(run) == "running"
    with pytest.raises(ConfigError, match="Another live run"):
        Lease(run, abandoned=SimpleNamespace(wait=lambda seconds: first.renew()))
    first.release("stopped")
    Lease(run).release("finished")


@pytest.mark.parametrize("writable", [True, False])
def test_a_look_at_the_state_changes_nothing(run, tmp_path, monkeypatch, writable):
    def listing():
        return {path: path.stat().st_ctime_ns for path in (tmp_path, *tmp_path.iterdir())}

    crash(run)
    (tmp_path / ".lock").chmod(0o644 if writable else 0o444)
    monkeypatch.setattr(os, "access", lambda *_: writable)  # root may write to anything
    before = listing()
    assert state_of(run) == "crashed"
    assert listing() == before
    (tmp_path / ".lock").unlink()
    assert state_of(run) == "running"  # until the heartbeat lapses
    assert not (tmp_path / ".lock").exists()


def test_a_resume_waits_for_a_glance_at_the_lock(run, tmp_path):
    Lease(run).release("stopped")
    with open(tmp_path / ".lock") as glance:  # as `elastic status` holds it
        fcntl.flock(glance, fcntl.LOCK_EX)
        ends = SimpleNamespace(wait=lambda _: fcntl.flock(glance, fcntl.LOCK_UN))
        Lease(run, abandoned=ends).release("finished")
    assert state_of(run) == "finished"


def test_a_folder_is_kept_for_a_coordinator_that_is_being_replaced(run):
    claim = Claim(epoch=1, lasting=True)
    Lease(run, claim=claim).let_go()
    assert state_of(run) == "running"
    successors = []

    def succeed(_):
        successors.append(successors or Lease(run, claim=replace(claim, epoch=2)))

    with pytest.raises(ConfigError, match="Another live run"):
        Lease(run, abandoned=SimpleNamespace(wait=succeed))
    successors[0].release("finished")


def test_a_coordinator_never_takes_a_folder_back_from_a_later_launch(run):
    Lease(run).release("finished")
    with pytest.raises(ConfigError, match="Another live run"):
        Lease(run, claim=Claim(epoch=2, lasting=True))
    assert state_of(run) == "finished"
