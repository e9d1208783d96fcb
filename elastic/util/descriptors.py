"""Noticing that this process is out of file descriptors, which libraries report in other words."""

import contextlib
import errno
import os
import re
import resource
import sys
import traceback
from collections.abc import Iterator

_RESERVE = 8
"""For the files that are open for a moment: an import, a sample, a checkpoint."""
_EMFILE = re.compile(r"(?i)too many open files(?! in system)|EMFILE")


class OutOfDescriptors(Exception):
    """This process cannot open the connections that it needs. The message is `shortage()`."""


def shortage() -> str:
    """What to tell the user, as a reason for evicting this worker."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (
        f"it has too few file descriptors left: its limit is {limit}. Raise that with "
        f"`ulimit -n {max(65536, 2 * limit)}` in the shell that starts Ray or the run, or close "
        "the files that the Task leaves open."
    )


def free() -> int:
    """How many more descriptors this process can open. Very many, if that cannot be told."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        numbers = os.listdir("/dev/fd")
    except OSError as error:
        return 0 if error.errno == errno.EMFILE else sys.maxsize
    in_use = sum(int(number) < limit for number in numbers) - 1  # one was the listing's own
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit - in_use


def require(count: int) -> None:
    """Raise `OutOfDescriptors` unless `count` more can be opened, with a few to spare."""
    if free() < count + _RESERVE:
        raise OutOfDescriptors(shortage())


def ran_out(error: BaseException) -> bool:
    """Whether a lack of descriptors in this process explains the error, or one that caused it."""
    chain = traceback.TracebackException.from_exception(error, limit=0).format()
    return isinstance(error, OutOfDescriptors) or any(map(_EMFILE.search, chain)) or not free()


@contextlib.contextmanager
def blamed() -> Iterator[None]:
    """Raise `OutOfDescriptors` for an error that their lack explains, so no peer is blamed."""
    try:
        yield
    except Exception as error:
        if ran_out(error):
            raise OutOfDescriptors(shortage()) from error
        raise
