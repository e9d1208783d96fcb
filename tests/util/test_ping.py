"""Real sockets on loopback, where a listener with a full backlog drops SYNs as a dead node does."""

import os
import select
import signal
import socket
import subprocess
import sys
import time

import pytest

from elastic.util import descriptors
from elastic.util.ping import ATTEMPTS, kernel_answers, refusing_socket

HOST = "127.0.0.1"
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="other kernels' backlogs differ")


@pytest.fixture
def refusing():
    with refusing_socket(HOST) as holder:
        yield holder.getsockname()[1]


@pytest.fixture
def dropping():
    with (
        socket.create_server((HOST, 0), backlog=0) as listener,
        socket.create_connection(listener.getsockname()),
    ):
        select.select([listener], [], [])
        yield listener.getsockname()[1]


def test_a_kernel_answers_for_a_process_that_accepts_nothing():
    with socket.create_server((HOST, 0)) as listener:
        assert kernel_answers(HOST, [listener.getsockname()[1]], 60) is True


def test_dropped_packets_are_no_answer_and_leave_no_socket_open(dropping, monkeypatch):
    opened = []
    connect = socket.socket.connect_ex
    monkeypatch.setattr(
        socket.socket, "connect_ex", lambda s, to: opened.append(s) or connect(s, to)
    )
    assert kernel_answers(HOST, [dropping], 0.05) is False
    assert [each.fileno() for each in opened] == [-1] * ATTEMPTS


def test_one_refusal_makes_up_for_lost_packets_or_a_full_backlog(dropping, refusing):
    assert kernel_answers(HOST, [dropping, dropping, dropping, refusing], 0.4) is True


def test_a_process_that_is_short_of_descriptors_cannot_tell(dropping, monkeypatch):
    monkeypatch.setattr(descriptors, "free", lambda: ATTEMPTS)
    assert kernel_answers(HOST, [dropping], 0.05) is None


@pytest.mark.slow
def test_time_in_which_the_caller_was_stopped_is_no_evidence(dropping, refusing):
    ports = [dropping] * (ATTEMPTS - 1) + [refusing]
    program = (
        "from elastic.util.ping import kernel_answers\n"
        "print(flush=True)\n"
        f"print(kernel_answers({HOST!r}, {ports}, 1))"
    )
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE) as caller:
        caller.stdout.readline()
        time.sleep(0.2)
        os.kill(caller.pid, signal.SIGSTOP)
        time.sleep(1.5)
        os.kill(caller.pid, signal.SIGCONT)
        assert caller.stdout.read() == b"True\n"
