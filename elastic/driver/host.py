"""What the driver needs of whatever runs its coordinator: Ray, or a thread of its own process."""

import contextlib
import copy
import threading
from concurrent.futures import Future
from typing import Any, Protocol

from elastic.coordinator.backend import Backend
from elastic.coordinator.launch import Launch
from elastic.coordinator.owner import RunOwner
from elastic.membership.journal import Superseded
from elastic.protocol.driver import Request

_END_S = 2.0


class Link(Protocol):
    """The way to one launch's coordinator, whichever process that is by now."""

    def send(self, request: Request) -> Future[Any]:
        """From any thread. The future may fail with `CoordinatorAway`."""

    def revive(self, frozen: bool) -> None:
        """See to it that a coordinator comes. Raises `RunGone`, or another ClusterError."""

    def destroy(self) -> None:
        """End the coordinator and every worker, and remove all that the launch has left."""


class Host(Protocol):
    use_gpu: bool
    embedded: bool
    """The cluster is this one machine, and ends with the driver."""
    environment: dict[str, str | None]
    """See `WorkerSpec.environment`."""
    hash_seed: int | None
    """The PYTHONHASHSEED of every worker. None if it is a random one, as in a local run."""

    def launch(self, launch: Launch) -> Link: ...


class ThreadLink:
    """A `Link` to a coordinator on a thread of this process."""

    def __init__(self, launch: Launch, backend: Backend) -> None:
        self._launch = launch
        self._backend = backend
        self._start()

    def _start(self) -> None:
        self.owner = owner = RunOwner(copy.deepcopy(self._launch), self._backend)

        def run() -> None:
            with contextlib.suppress(Superseded):
                owner.run()

        self._thread = threading.Thread(target=run, name="elastic-supervisor", daemon=True)
        self._thread.start()

    def send(self, request: Request) -> Future[Any]:
        return self.owner.submit(request)

    def revive(self, frozen: bool) -> None:
        if not self._thread.is_alive():
            self._start()

    def destroy(self) -> None:
        self.owner.halt()
        self._thread.join(_END_S)
