"""The interface that the step sees, whatever the backend."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence

import torch

Messages = Sequence[tuple[int, torch.Tensor]]
"""Pairs of a peer's rank and a contiguous tensor. Those for one peer arrive in order."""


class GroupBroken(Exception):
    """A peer went away, or the group was aborted. The buffers in flight hold garbage."""


class Group(ABC):
    """Workers that exchange tensors. A group that broke is never used again.

    `exchange` and `allreduce` promise only that later work on the same thread sees their result.
    They may return early, and even return normally after an abort. Only `confirm` tells, and only
    of this rank's abort: a peer's may leave garbage here too. So vote before using what came.
    """

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.aborted = False

    @abstractmethod
    def connect(self) -> None:
        """Meet the peers. `abort` ends this too."""

    def link(self, send_to: Collection[int], receive_from: Collection[int]) -> None:
        """Connect now what a backend would connect at first use, under a short limit.

        The peers call it at the same time, each with the other direction.
        """
        self.check()

    @abstractmethod
    def exchange(self, sends: Messages, receives: Messages) -> None: ...

    @abstractmethod
    def allreduce(self, tensor: torch.Tensor) -> None:
        """Sum in place, in an order of the backend's choosing."""

    def confirm(self) -> None:
        """Return once everything so far has truly ended well."""
        self.check()

    def check(self) -> None:
        if self.aborted:
            raise GroupBroken("the group was aborted")

    def abort(self) -> None:
        """From any thread: free whoever waits in this group, and fail every later call."""
        self.aborted = True

    def close(self) -> None:
        """Abort and let go. Once this returns, the group writes to no buffer."""
        self.abort()


def abort_together(aborts: Sequence[Callable[[], None]]) -> None:
    """Aborting one NCCL communicator can wait for a stuck kernel of another, so all go at once."""
    threads = [threading.Thread(target=abort, daemon=True) for abort in aborts]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
