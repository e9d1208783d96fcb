"""File locks between a node's threads and processes. They end with their holder.

A fork shares its parent's locks, and would keep them after the parent is killed, so it closes them.
"""

import contextlib
import fcntl
import os
import threading
from collections.abc import Iterator

_descriptors: set[int] = set()
_changing = threading.RLock()


@contextlib.contextmanager
def locked(path: str, *, shared: bool = False, create: bool = False) -> Iterator[int | None]:
    """Yields the open file, or None at once if it is missing or another holds it."""
    descriptor = None
    with _changing:
        try:
            descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o666)
            _descriptors.add(descriptor)
        except FileNotFoundError:
            if create:
                raise
    if descriptor is None:
        yield None
        return
    try:
        yield descriptor if _lock(descriptor, path, shared) else None
    finally:
        with _changing:
            _descriptors.discard(descriptor)
            os.close(descriptor)


@contextlib.contextmanager
def turn(path: str) -> Iterator[bool]:
    """Yields whether the caller has the lock of that name, whose file exists only meanwhile."""
    with locked(path, create=True) as descriptor:
        try:
            yield descriptor is not None
        finally:
            if descriptor is not None:
                remove(path)


def remove(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def _lock(descriptor: int, path: str, shared: bool) -> bool:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        # The last holder may have removed the file since it was opened.
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (BlockingIOError, FileNotFoundError):
        return False


def _close_inherited() -> None:
    while _descriptors:
        os.close(_descriptors.pop())
    _changing.release()


os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_close_inherited
)
