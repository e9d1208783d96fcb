"""Forked processes that load data for a worker."""

import contextlib
import fcntl
import multiprocessing
import os
import signal
import stat
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import torch

_DESCRIPTORS = "/proc/self/fd"


def fork(processes: int, start: Callable[[], None]) -> ProcessPoolExecutor:
    """Children that have each called `start`. Call it before there is a group.

    They are forked, as torch's loaders are, so that the open dataset is shared, not pickled. Later
    they would keep the group's sockets open.
    """
    context = multiprocessing.get_context("fork")
    pool = ProcessPoolExecutor(
        processes, context, _start_child, (start, os.getpid(), _read_offsets())
    )
    pool.submit(int).result()
    return pool


def _read_offsets() -> dict[int, int]:
    """Where each file that is open for reading stands, by descriptor. Only Linux lists them."""
    offsets = {}
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # such as that of the listing itself
            descriptor = int(name)
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            is_log = descriptor <= 2 or flags & (os.O_WRONLY | os.O_APPEND)
            if stat.S_ISREG(os.fstat(descriptor).st_mode) and not is_log:
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return offsets


def _reopen(offsets: dict[int, int]) -> None:
    """Give this child its own offset in each file. Forks share one, and would move each other's."""
    for descriptor, offset in offsets.items():
        with contextlib.suppress(OSError):  # it was closed before the fork
            access = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
            own = os.open(f"{_DESCRIPTORS}/{descriptor}", access)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, descriptor, inheritable=os.get_inheritable(descriptor))
            os.close(own)


def _start_child(start: Callable[[], None], parent: int, offsets: dict[int, int]) -> None:
    _reopen(offsets)
    torch.set_num_threads(1)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()
    start()


def _exit_with_parent(parent: int) -> None:
    """End this child once its worker is gone: a killed worker cannot end its children."""
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(0)
