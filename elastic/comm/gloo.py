"""A Gloo group that can be aborted."""

import contextlib
from collections.abc import Callable, Iterator
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from elastic.comm.group import Group, GroupBroken, Messages
from elastic.comm.store import Rendezvous
from elastic.comm.waiter import Waiter, brief
from elastic.util import descriptors

_UNUSED_TAG = 0x7EEE


class GlooGroup(Group):
    depth = 2  # the link would idle between one batch's end and the next one's handshakes

    def __init__(self, rendezvous: Rendezvous, name: str, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._rendezvous = rendezvous
        self._name = name
        self._timeout = timedelta(seconds=rendezvous.wait_s)
        self._waiter = Waiter()
        self._backend: Any = None

    def connect(self) -> None:
        if self.size > 1:
            descriptors.require(self._descriptors())
            self._backend = self._waiter.run(self._form)
        self.check()

    def _descriptors(self) -> int:
        return descriptors_for(self.size, hosts_store=self.rank == 0)

    def _form(self) -> Any:
        timeout = timedelta(seconds=self._rendezvous.connect_s)
        return dist.ProcessGroupGloo(
            self._rendezvous.store(self._name), self.rank, self.size, timeout
        )

    def exchange(self, sends: Messages, receives: Messages) -> None:
        self.wait(self.post(sends, receives))

    def start(self, sends: Messages, receives: Messages) -> Callable[[], None]:
        return partial(self.wait, self.post(sends, receives))

    def post(self, sends: Messages, receives: Messages) -> list[Any]:
        """Start these sends and receives, and return their handles for `wait`."""
        if not (sends or receives):
            return []
        with self._calling() as backend:
            works = [backend.recv([tensor], peer, 0) for peer, tensor in receives]
            return works + [backend.send([tensor], peer, 0) for peer, tensor in sends]

    def allreduce(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            options = dist.AllreduceOptions()
            options.timeout = self._timeout
            with self._calling() as backend:
                work = backend.allreduce([tensor], options)
            self.wait([work])

    def wait(self, works: list[Any]) -> None:
        # The default argument keeps the backend alive: its destructor would block on a stuck wait.
        def wait(_backend: Any = self._backend) -> None:
            for work in works:
                work.wait(self._timeout)

        if works:
            self._waiter.run(wait)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[Any]:
        backend = self._backend
        self.check()
        try:
            yield backend
        except RuntimeError as error:
            raise GroupBroken(brief(error)) from None

    def abort(self) -> None:
        super().abort()
        if (backend := self._backend) is not None:
            close_connections(backend)
        self._waiter.abandon()

    def close(self) -> None:
        super().close()
        self._backend = None


def descriptors_for(size: int, hosts_store: bool) -> int:
    """How many file descriptors forming a Gloo group takes.

    They are counted beforehand, since Gloo kills the process if it cannot accept a connection.
    """
    # One for each peer, a listener, an event loop and a store client. The store serves all ranks.
    return (size - 1) + 3 + (size if hosts_store else 0)


def close_connections(backend: Any) -> None:
    """Close a Gloo backend's connections, which wakes the threads that wait on them.

    Gloo's own `abort` does nothing, but a receive that times out closes every connection.
    """
    for peer in range(backend.size()):
        if peer != backend.rank():
            # A closed connection refuses the receive, so every peer is tried.
            with contextlib.suppress(RuntimeError):
                backend.recv([torch.empty(1)], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
