"""Temporary files on this node, which the next process removes if their owner is killed."""

import contextlib
import glob
import os
import shutil
import socket
import tempfile
from collections.abc import Iterator

from filelock import lock_descriptor


@contextlib.contextmanager
def scratch_file() -> Iterator[str]:
    """Yield a path to create, in a private folder that goes when the block ends.

    The folder is locked meanwhile. The system frees the lock of a process that dies.
    """
    # Nodes may share a temporary folder and not their locks, so each sweeps only its own.
    prefix = f"elastic-scratch-{socket.gethostname()}."
    _sweep(prefix)
    with (
        tempfile.TemporaryDirectory(prefix=prefix, ignore_cleanup_errors=True) as home,
        open(os.path.join(home, "locking"), "w") as lock,
    ):
        with contextlib.suppress(OSError):  # without locks, the folder is never swept
            lock_descriptor(lock.fileno())
            os.rename(lock.name, os.path.join(home, "lock"))  # sweepers never see it unlocked
        yield os.path.join(home, "file")


def _sweep(prefix: str) -> None:
    for home in glob.glob(glob.escape(os.path.join(tempfile.gettempdir(), prefix)) + "?" * 8):
        with contextlib.suppress(OSError):
            if os.lstat(home).st_uid == os.getuid():
                with open(os.path.join(home, "lock"), "r+") as lock:
                    if lock_descriptor(lock.fileno(), blocking=False):
                        shutil.rmtree(home)
