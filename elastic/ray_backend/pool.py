"""The coordinator's side of Ray: the workers' actors, which are detached so as to outlive it."""

import contextlib
import re
import secrets
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from elastic.protocol.inbox import Fail, Message, Post
from elastic.protocol.membership import Assignment, Died, Drain, Unanswered, WorkerStatus
from elastic.protocol.pings import Ping, start_ping
from elastic.protocol.worker import Receipt, Requests, WorkerSpec
from elastic.ray_backend.internals import draining_nodes
from elastic.ray_backend.launches import RayLaunch
from elastic.ray_backend.metrics import RunMetrics
from elastic.ray_backend.placement import Placement, describe, needs
from elastic.status import RunStatus

_PATIENCE_S = 15.0
"""How long a worker waits for the node that it was sent to. No autoscaler sees it meanwhile."""
_INLINE_BYTES = 64 << 10
"""A Task up to this size travels with the actor, so a pending worker outlives the coordinator."""


class RayBackend:
    """Implements `elastic.coordinator.backend.Backend`."""

    def __init__(
        self, held: RayLaunch, spec: WorkerSpec, run_name: str, worker_class: type
    ) -> None:
        self.store: Any = held
        self.node: str = ray.get_runtime_context().get_node_id()
        self._held = held
        self._settings = held.settings()
        self.embedded = self._settings.embedded
        self._needs = needs(spec.config, spec.use_gpu)
        self._placement = Placement(self._needs, spec.config.mesh.size)
        self._metrics = RunMetrics(run_name)
        self._workers: dict[int, Any] = {}
        self._unplaced: dict[int, Receipt | None] = {}
        """Workers that have no actor yet, with their first poll."""
        self._polls: dict[int, tuple[Receipt, threading.Lock]] = {}
        """Each worker's first poll. Its answer and a new placement race for the lock; one wins."""
        self._lock = threading.RLock()
        self._closed = threading.Event()
        # Task events are off, since polls would flood Ray's control store.
        remote: Any = ray.remote
        options = {"concurrency_groups": {"tell": 1}, "enable_task_events": False}
        self._worker_class = remote(**options)(worker_class)

    def start(self, spec: WorkerSpec, post: Post, workers: Collection[int]) -> set[int]:
        self._spec = ray.put(spec) if len(spec.task) > _INLINE_BYTES else spec
        self._rules = spec.rules
        self._post = post
        self._workers = self._held.workers()
        for stray in self._workers.keys() - set(workers):
            self.kill(stray)
        threading.Thread(target=self._watch_nodes, name="elastic-nodes", daemon=True).start()
        return set(self._workers)

    def spawn(self, workers: tuple[int, ...], avoid_nodes: frozenset[str]) -> None:
        def later() -> None:
            try:
                if not self._closed.wait(self._placement.delay_s()):
                    sent = self._place(workers, avoid_nodes, pack=True)
                    if sent and not self._closed.wait(_PATIENCE_S):
                        self._place_anywhere(sent, avoid_nodes)
            except Exception as error:
                self._post(Fail(error))

        with self._lock:
            self._unplaced |= dict.fromkeys(workers)
        if self._placement.packs:
            threading.Thread(target=later, name="elastic-placement", daemon=True).start()
        else:
            self._place(workers, avoid_nodes, pack=False)

    def _place(self, workers: Sequence[int], avoid_nodes: frozenset[str], pack: bool) -> list[int]:
        """Create these workers' actors. Returns the workers that were sent to a certain node."""
        with self._lock:
            workers = tuple(number for number in workers if number in self._unplaced)
            chosen = self._placement.options(workers, avoid_nodes, pack) if workers else []
            for number, options in zip(workers, chosen, strict=True):
                if self._settings.variables:
                    options["runtime_env"] = {"env_vars": self._settings.variables}
                if group := self._settings.placement_group:
                    options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(group)
                # A name is free only some time after its actor's end.
                name = f"worker-{number}-{secrets.token_hex(2)}"
                actor = self._worker_class.options(**options, **self._held.named(name))
                self._workers[number] = actor.remote(number, self._spec)
                if receipt := self._unplaced.pop(number):
                    self.poll(number, receipt)
        return [n for n, own in zip(workers, chosen, strict=True) if "scheduling_strategy" in own]

    def _place_anywhere(self, workers: Sequence[int], avoid_nodes: frozenset[str]) -> None:
        """Place anew those that have not started: others may have taken the room on their node."""
        with self._lock:
            for number in self._polls.keys() & workers:
                receipt, claim = self._polls[number]
                if claim.acquire(blocking=False):
                    self.kill(number)
                    self._unplaced[number] = receipt
            self._place(workers, avoid_nodes, pack=False)

    def poll(self, worker: int, receipt: Receipt) -> None:
        def failed(error: RayError) -> Message:
            unsure = isinstance(error, ActorUnavailableError)
            return Unanswered(worker) if unsure else Died(worker, cause_of_death(error))

        with self._lock:
            if worker in self._unplaced:
                self._unplaced[worker] = receipt
            else:
                self._polls.setdefault(worker, (receipt, claim := threading.Lock()))
                self._await(worker, self._workers[worker].poll.remote(receipt), failed, claim)

    def tell(self, worker: int, message: Assignment | Requests | Ping) -> None:
        # A message that is lost is sent again, when the worker's heartbeats show that.
        if actor := self._workers.get(worker):
            self._await(worker, actor.tell.remote(message), lambda _: None)

    def ping(self, ping: Ping) -> None:
        start_ping(ping, self.node, self._post)

    def kill(self, worker: int) -> None:
        with self._lock:
            self._unplaced.pop(worker, None)
            self._polls.pop(worker, None)
            if worker in self._workers:
                ray.kill(self._workers.pop(worker))
                self._placement.release(worker)

    def locate(self, status: WorkerStatus) -> None:
        with self._lock:
            self._placement.locate(status.worker, status.node)

    def shortage(self) -> str:
        return describe(self._needs)

    def show(self, status: RunStatus) -> None:
        self._metrics.update(status)

    def close(self) -> None:
        """Place no more workers."""
        self._closed.set()

    def _await(
        self,
        worker: int,
        answer: ray.ObjectRef,
        failed: Callable[[RayError], Message | None],
        claim: "threading.Lock | None" = None,
    ) -> None:
        """Post a call's answer when it comes, or what `failed` makes of the actor's absence."""

        def done(future: Future[Message | None]) -> None:
            if claim and not claim.acquire(blocking=False):
                return
            error = future.exception()
            if isinstance(error, RayTaskError):  # such as a node that can start no more threads
                message: Message | None = Died(worker, f"a call to it failed: {error.cause!r}")
            elif isinstance(error, RayError):
                message = failed(error)
            else:
                message = Fail(error) if error else future.result()
            if message is not None:
                self._post(message)

        answer.future().add_done_callback(done)

    def _watch_nodes(self) -> None:
        known: set[str] = set()
        while not self._closed.wait(self._rules.beat_s / 2):
            # While Ray's control store restarts, the next round serves.
            with contextlib.suppress(RayError):
                if new := draining_nodes() - known:
                    known |= new
                    self._post(Drain(nodes=frozenset(new)))


def cause_of_death(error: RayError) -> str:
    """Ray's account, without the ids and the general advice around it."""
    text = str(error)
    if re.search(r"running low on memory|due to memory pressure|OUT_OF_MEMORY", text):
        return (
            "its node ran out of memory. Lower train.micro_batch_size, or run fewer workers there"
        )
    if (
        "node has died" in text
        or "node was terminated" in text
        or "node it was on has died" in text
    ):
        return "its node is gone"
    if "worker process has died" in text or isinstance(error, ActorUnavailableError):
        return "its process was killed, or crashed"
    lines = [line for line in text.splitlines() if line and not line.startswith("\t")]
    return " ".join(lines[-3:])[:600]
