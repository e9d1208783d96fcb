"""A run's actors. The driver owns them all, so they end with it and with nothing else."""

import contextlib
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elastic.config import Config
from elastic.errors import ClusterError
from elastic.protocol.driver import Fail, Message, Post
from elastic.protocol.membership import (
    Assignment,
    CoordinatorLost,
    CoordinatorSnapshot,
    Died,
    Drain,
    Input,
    Unanswered,
    WorkerStatus,
)
from elastic.protocol.worker import Receipt, Requests, WorkerSpec
from elastic.ray_backend import connect
from elastic.ray_backend.internals import death_notices, draining_nodes
from elastic.ray_backend.metrics import RunMetrics
from elastic.ray_backend.placement import Placement, capacity, describe, needs
from elastic.status import RunStatus
from elastic.util.hash_seed import VARIABLE, hash_seed_in

KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}
"""NVLink needs to see the node's other GPUs, and a late joiner's is not known in advance."""
_PATIENCE_S = 15.0
"""How long a worker waits for the node that it was sent to. No autoscaler sees it meanwhile."""


@contextlib.contextmanager
def open_backend(
    config: Config,
    run_name: str,
    hash_seed: int | None,
    worker_class: type,
    coordinator_class: type,
) -> Iterator["RayBackend"]:
    """Without a `hash_seed`, workers get the one in the Ray job's runtime_env, or else 0."""
    scaling = config.scaling
    # One replica more, so that a drained one's replacement can start before it leaves.
    workers = config.max_workers + scaling.spares + config.mesh.size
    with connect.connection(workers * scaling.cpus_per_worker, hash_seed):
        backend = RayBackend(config, run_name, hash_seed, worker_class, coordinator_class)
        try:
            yield backend
        finally:
            backend.close()


class RayBackend:
    """Implements `elastic.driver.backend.Backend`."""

    def __init__(
        self,
        config: Config,
        run_name: str,
        hash_seed: int | None,
        worker_class: type,
        coordinator_class: type,
    ) -> None:
        total = ray.cluster_resources()
        chosen = config.scaling.use_gpu
        self.use_gpu = bool(total.get("GPU") if chosen == "auto" else chosen)
        self.environment = connect.users_environment()
        self.embedded = connect.is_embedded()
        jobs_seed = hash_seed_in(ray.get_runtime_context().runtime_env.get("env_vars") or {})
        self.hash_seed: int | None = (jobs_seed or 0) if hash_seed is None else hash_seed
        self._variables = dict(KEEP_GPUS_VISIBLE) if self.use_gpu else {}
        """For each worker's runtime_env, which Ray lays over the job's."""
        # A runtime_env keeps an actor from using the processes that Ray has started ahead.
        if self.hash_seed != (connect.inherited_hash_seed() if jobs_seed is None else jobs_seed):
            self._variables[VARIABLE] = str(self.hash_seed)
        self._needs = needs(config, self.use_gpu)
        if self.embedded and capacity(total, self._needs) < config.min_workers:  # it cannot grow
            raise ClusterError(
                f"This machine cannot hold {config.min_workers} workers (scaling.min_workers). "
                + self.shortage()
            )
        self._placement = Placement(self._needs, config.mesh.size)
        self._metrics = RunMetrics(run_name)
        self._workers: dict[int, Any] = {}
        self._unplaced: dict[int, Receipt | None] = {}
        """Workers that have no actor yet, with their first poll."""
        self._polls: dict[int, tuple[Receipt, threading.Lock]] = {}
        """Each worker's first poll. Its answer and a new placement race for the lock; one wins."""
        self._lock = threading.RLock()
        self._coordinator: Any = None
        self._closed = threading.Event()
        self._watcher = threading.Thread(
            target=self._watch_nodes, name="elastic-nodes", daemon=True
        )
        # New classes for each run: Ray remembers to which cluster it has exported one.
        # Task events are off, since polls would flood Ray's control store.
        remote: Any = partial(ray.remote, enable_task_events=False)
        self._worker_class = remote(concurrency_groups={"tell": 1})(worker_class)
        self._coordinator_class = remote(num_cpus=0)(coordinator_class)

    def start(self, spec: WorkerSpec, post: Post) -> None:
        self._spec = ray.put(spec)
        self._rules = spec.rules
        self._post = post
        self._watcher.start()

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
                if self._variables:
                    options["runtime_env"] = {"env_vars": self._variables}
                actor = self._worker_class.options(**options)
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
                self._await(self._workers[worker].poll.remote(receipt), failed, claim)

    def tell(self, worker: int, message: Assignment | Requests) -> None:
        # A message that is lost is sent again, when the worker's heartbeats show that.
        if actor := self._workers.get(worker):
            self._await(actor.tell.remote(message), lambda _: None)

    def kill(self, worker: int) -> None:
        with self._lock:
            self._unplaced.pop(worker, None)
            self._polls.pop(worker, None)
            if worker in self._workers:
                ray.kill(self._workers.pop(worker))
                self._placement.release(worker)

    def new_coordinator(self, incarnation: int, snapshot: CoordinatorSnapshot, now: float) -> None:
        if self._coordinator:
            ray.kill(self._coordinator)
        here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
        actor = self._coordinator_class.options(scheduling_strategy=here)
        self._incarnation = incarnation
        self._coordinator = actor.remote(incarnation, self._rules, snapshot, now)
        self._coordinator.pid.remote().future().add_done_callback(
            lambda pid: None if pid.exception() else death_notices.expect(pid.result())
        )

    def decide(self, now: float, inputs: list[Input]) -> None:
        incarnation = self._incarnation
        for item in inputs:
            if isinstance(item, WorkerStatus) and item.built is None:
                with self._lock:
                    if item.worker in self._workers:
                        self._placement.locate(item.worker, item.node)
                death_notices.expect(item.pid, item.node)
        answer = self._coordinator.decide.remote(now, inputs)
        self._await(answer, lambda error: CoordinatorLost(incarnation, cause_of_death(error)))

    def shortage(self) -> str:
        return describe(self._needs)

    def show(self, status: RunStatus) -> None:
        self._metrics.update(status)

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for worker in [*self._unplaced, *self._workers]:
                self.kill(worker)
        if self._coordinator:
            ray.kill(self._coordinator)
        if self._watcher.is_alive():
            self._watcher.join(self._rules.silence_timeout_s)

    def _await(
        self,
        answer: ray.ObjectRef,
        failed: Callable[[RayError], Message | None],
        claim: "threading.Lock | None" = None,
    ) -> None:
        """Post a call's answer when it comes, or what `failed` makes of the actor's absence."""

        def done(future: Future[Message | None]) -> None:
            if claim and not claim.acquire(blocking=False):
                return
            error = future.exception()
            if isinstance(error, RayError) and not isinstance(error, RayTaskError):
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
