"""The host of `run.local`: the coordinator and one worker, both in the driver's process."""

import threading
from collections.abc import Callable, Collection
from queue import SimpleQueue

from elastic.coordinator.launch import Launch
from elastic.driver.host import ThreadLink
from elastic.errors import ClusterError, ElasticError
from elastic.membership.journal import MemoryStore, Store
from elastic.protocol.inbox import Fail, Post
from elastic.protocol.membership import Assignment, WorkerStatus
from elastic.protocol.pings import Ping
from elastic.protocol.worker import Receipt, Requests, WorkerSpec
from elastic.status import RunStatus
from elastic.task import Task
from elastic.util.hash_seed import own_hash_seed
from elastic.worker.local_worker import LocalWorker


class LocalHost:
    """Implements `elastic.driver.host.Host`. `task` is the worker's own copy."""

    use_gpu = False  # the worker picks its device
    embedded = True

    def __init__(self, task: Task, serve_callbacks: Callable[[float], None]) -> None:
        self.environment: dict[str, str | None] = {}
        self.hash_seed = own_hash_seed()
        self._task = task
        self._serve_callbacks = serve_callbacks

    def launch(self, launch: Launch) -> ThreadLink:
        self.worker = LocalWorker(launch.spec, self._task, self._serve_callbacks)
        return _LocalLink(launch, LocalBackend(self.worker))

    def with_frames(self, error: ElasticError) -> BaseException:
        """The run's error, with the worker's own as its cause. `pdb.pm()` stops where that rose."""
        original = self.worker.error
        if original is None:
            return error
        if self.worker.wants_to_quit:
            return original
        if isinstance(original, ElasticError) and str(original) == str(error):
            return original
        error.__cause__ = original
        return error.with_traceback(original.__traceback__)


class LocalBackend:
    """Implements `elastic.coordinator.backend.Backend`."""

    embedded = True

    def __init__(self, worker: LocalWorker) -> None:
        self.store: Store = MemoryStore()
        self.node = worker.mailbox.status.node
        self._mailbox = worker.mailbox
        self._receipts: SimpleQueue[Receipt | None] = SimpleQueue()
        self._polls = threading.Thread(target=self._answer, name="elastic-polls", daemon=True)

    def start(self, spec: WorkerSpec, post: Post, workers: Collection[int]) -> set[int]:
        self._post = post
        if self._polls.ident is None:
            self._polls.start()
        return set(workers)

    def spawn(self, workers: tuple[int, ...], avoid_nodes: frozenset[str]) -> None:
        reason = self._mailbox.status.fatal or "it was evicted"
        error = ClusterError(
            f"A local run cannot replace its worker, which is lost because {reason}. Run again "
            "to go on from the newest checkpoint."
        )
        self._post(Fail(error))

    def poll(self, worker: int, receipt: Receipt) -> None:
        if worker == 0:
            self._receipts.put(receipt)

    def _answer(self) -> None:
        while receipt := self._receipts.get():
            heartbeat = self._mailbox.poll(receipt)
            self._post(heartbeat)

    def tell(self, worker: int, message: Assignment | Requests | Ping) -> None:
        assert not isinstance(message, Ping)
        self._mailbox.tell(message)

    def ping(self, ping: Ping) -> None:
        pass  # there is no other node

    def kill(self, worker: int) -> None:
        self._mailbox.close()

    def locate(self, status: WorkerStatus) -> None:
        pass

    def shortage(self) -> str:
        return "A local run has one worker."

    def show(self, status: RunStatus) -> None:
        pass

    def close(self) -> None:
        self._receipts.put(None)
        self._mailbox.close()


class _LocalLink(ThreadLink):
    def __init__(self, launch: Launch, backend: LocalBackend) -> None:
        super().__init__(launch, backend)
        self._close = backend.close

    def destroy(self) -> None:
        super().destroy()
        self._close()
