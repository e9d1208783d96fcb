"""The process-group interface that training uses, whatever the backend."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import torch

Messages = Sequence[tuple[int, torch.Tensor]]
"""Pairs of a peer's rank and a contiguous tensor. Messages to one peer arrive in order."""


class GroupBroken(Exception):
    """A peer went away, or the group was aborted. The buffers in flight hold garbage."""


class Group(ABC):
    """Workers that exchange tensors. A group that broke is never used again.

    `exchange` and `allreduce` promise only that later work on the same thread sees their result.
    They may return early, and even return normally after an abort. `confirm` detects an abort on
    this rank, but a peer's abort may leave garbage here too. So vote before using received data.

    One thread uses a group at a time. Only `abort` and `close` may be called beside it.
    """

    depth = 1
    """How many batches it pays to have started at once."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.aborted = False

    @abstractmethod
    def connect(self) -> None:
        """Form the group. Every rank must call it, and `abort` interrupts it."""

    def link(self, send_to: Collection[int], receive_from: Collection[int]) -> None:
        """Open now, under the short timeout for connecting, the links that a backend opens lazily.

        The named peers must call it at the same time, each with the opposite direction.
        """
        self.check()

    @abstractmethod
    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Post these messages as one batch. Each peer must post the matching ones."""

    def start(self, sends: Messages, receives: Messages) -> Callable[[], None]:
        """`exchange`, of which the returned call does whatever waiting can be left for later."""
        self.exchange(sends, receives)
        return lambda: None

    @abstractmethod
    def allreduce(self, tensor: torch.Tensor) -> None:
        """Sum in place, in an order of the backend's choosing. Every rank must call it."""

    def confirm(self) -> None:
        """Wait until this rank's earlier calls have completed, or raise `GroupBroken`."""
        self.check()

    def check(self) -> None:
        if self.aborted:
            raise GroupBroken("the group was aborted")

    def abort(self) -> None:
        """From any thread: wake the thread that waits in this group, and fail every later call."""
        self.aborted = True

    def close(self) -> None:
        """Abort, and release the backend. Once this returns, the group writes to no buffer."""
        self.abort()


def abort_together(aborts: Sequence[Callable[[], None]]) -> None:
    """Run the aborts in parallel: one NCCL abort can wait for another group's stuck kernel."""
    threads = [threading.Thread(target=abort, daemon=True) for abort in aborts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
