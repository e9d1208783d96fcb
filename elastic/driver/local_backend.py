"""The backend of `run.local`: the coordinator and one worker, both in the driver's process."""

import copy
import threading
from collections.abc import Callable
from queue import SimpleQueue
from typing import Self

from elastic.errors import ClusterError, ElasticError
from elastic.membership.coordinator import Coordinator
from elastic.protocol.driver import Fail, Post
from elastic.protocol.membership import Assignment, CoordinatorSnapshot, Decision, Input
from elastic.protocol.worker import Receipt, Requests, WorkerSpec
from elastic.status import RunStatus
from elastic.task import Task
from elastic.util.hash_seed import own_hash_seed
from elastic.worker.local_worker import LocalWorker


class LocalBackend:
    """Implements `elastic.driver.backend.Backend`. `task` is the worker's own copy."""

    use_gpu = False  # the worker picks its device
    embedded = True

    def __init__(self, task: Task, serve_callbacks: Callable[[float], None]) -> None:
        self.environment: dict[str, str | None] = {}
        self.hash_seed = own_hash_seed()
        self._task = task
        self._serve_callbacks = serve_callbacks
        self._receipts: SimpleQueue[Receipt | None] = SimpleQueue()
        self._polls = threading.Thread(target=self._answer, name="elastic-polls", daemon=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._polls.is_alive():
            self._receipts.put(None)
            self.worker.mailbox.close()
            self._polls.join()

    def start(self, spec: WorkerSpec, post: Post) -> None:
        self.worker = LocalWorker(spec, self._task, self._serve_callbacks)
        self._post = post
        self._polls.start()

    def spawn(self, workers: tuple[int, ...], avoid_nodes: frozenset[str]) -> None:
        if workers != (0,):
            reason = self.worker.mailbox.status.fatal or "it was evicted"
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
            self._post(self.worker.mailbox.poll(receipt))

    def tell(self, worker: int, message: Assignment | Requests) -> None:
        self.worker.mailbox.tell(message)

    def kill(self, worker: int) -> None:
        self.worker.mailbox.close()

    def new_coordinator(self, incarnation: int, snapshot: CoordinatorSnapshot, now: float) -> None:
        self._incarnation = incarnation
        self._coordinator = Coordinator(self.worker.spec.rules, copy.deepcopy(snapshot), now)

    def decide(self, now: float, inputs: list[Input]) -> None:
        commands = self._coordinator.decide(now, inputs)
        self._post(Decision(self._incarnation, commands, copy.deepcopy(self._coordinator.state)))

    def shortage(self) -> str:
        return "A local run has one worker."

    def show(self, status: RunStatus) -> None:
        pass

    def with_frames(self, error: ElasticError) -> Exception:
        """The run's error, with the worker's own as its cause. `pdb.pm()` stops where that rose."""
        original = self.worker.error
        if original is None:
            return error
        if isinstance(original, ElasticError) and str(original) == str(error):
            return original
        error.__cause__ = original
        return error.with_traceback(original.__traceback__)
