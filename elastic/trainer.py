"""`ElasticTrainer`: the way in."""

import importlib.util
import time
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from numbers import Integral
from pathlib import Path

from elastic.callbacks import Callback
from elastic.config import ConfigSource, load_config
from elastic.driver.backend import Backend
from elastic.driver.preflight import checked_task
from elastic.driver.session import Session
from elastic.errors import CheckpointError, ConfigError, ElasticError
from elastic.protocol.driver import SaveRequest
from elastic.protocol.membership import Drain, Scale, Stop
from elastic.protocol.records import CheckpointId
from elastic.result import Result
from elastic.status import RunStatus
from elastic.task import Task


class ElasticTrainer:
    """Trains a Task on workers that may come and go.

    All methods but `fit` are for use during `fit()`, from any thread or callback.
    """

    def __init__(
        self, task: Task, config: ConfigSource, callbacks: Sequence[Callback] = ()
    ) -> None:
        self.task = checked_task(task)
        self.config = load_config(config)
        self.callbacks = list(callbacks or ())
        for callback in self.callbacks:
            if not isinstance(callback, Callback):
                raise ConfigError(
                    f"callbacks holds {callback!r}. Pass instances of elastic.Callback."
                )
        self._session: Session | None = None

    def fit(self) -> Result:
        """Train to the end, or until `stop()`. With a `run.name` that exists, resume."""
        if self._session is not None:
            raise ElasticError("fit() is already running on this trainer.")
        self._session = Session(self.task, self.config, self.callbacks)
        for callback in self.callbacks:
            callback.trainer = self
        try:
            return self._session.run(self._open_backend, self)
        finally:
            self._session = None

    def _open_backend(self) -> AbstractContextManager[Backend]:
        """The one place that imports `actors`, and with it Ray."""
        require_our_actors()
        from actors.coordinator import ElasticCoordinator
        from actors.worker import ElasticWorker
        from elastic.ray_backend.pool import open_backend

        session = self._live()
        return open_backend(
            self.config, session.folder.name, session.hash_seed, ElasticWorker, ElasticCoordinator
        )

    @property
    def path(self) -> str:
        """The run's folder."""
        return str(self._live().folder)

    def status(self) -> RunStatus:
        if supervisor := self._live().supervisor:
            return supervisor.status
        return RunStatus(
            state="starting",
            waiting_for="the worker to start" if self.config.run.local else "Ray to start",
            step=0,
            total_steps=0,
            loss=None,
            samples_per_s=0.0,
            generation=0,
            target_workers=1 if self.config.run.local else self.config.max_workers,
            stall_s=0.0,
            goodput=0.0,
            workers=(),
        )

    def scale(self, workers: int) -> None:
        """Go to this many workers. It overrules `scaling.policy` for the rest of the run."""
        self._require_a_cluster("scale")
        low = self.config.min_workers
        high = self.config.max_workers
        unit = self.config.mesh.size
        whole = isinstance(workers, Integral) and not isinstance(workers, bool)
        if not whole or workers not in range(low, high + 1, unit):
            steps = f", in whole replicas of {unit}" if unit > 1 else ""
            raise ConfigError(
                f"Cannot scale to {workers!r} workers: scaling.min_workers and max_workers allow "
                f"{low} to {high}{steps}."
            )
        self._live().inbox.put(Scale(int(workers)))

    def drain(self, target: int | str) -> list[int]:
        """Replace a worker (its id), or leave a node (its id, a prefix of that, or its address).

        Returns the ids of the workers that will leave.
        """
        self._require_a_cluster("drain")
        workers = self.status().workers
        text = str(target)
        if chosen := [worker.id for worker in workers if str(worker.id) == text]:
            self._live().inbox.put(Drain(workers=frozenset(chosen)))
            return chosen
        # A short number is a worker that is gone, not the start of a node's id.
        by_prefix = isinstance(target, str) and len(text) >= (6 if text.isdigit() else 1)
        nodes = {
            w.node
            for w in workers
            if w.node and (w.address == text or (by_prefix and w.node.startswith(text)))
        }
        if len(nodes) != 1:
            known = ", ".join(f"{w.id} on {w.node[:12] or 'no node yet'}" for w in workers[:20])
            problem = "fits several nodes" if nodes else "is no worker or node of this run"
            raise ConfigError(f"{text[:80]!r} {problem}. Its workers: {known or 'none yet'}.")
        if (supervisor := self._live().supervisor) and supervisor.embedded:
            raise ConfigError(
                f"{text!r} is the only node of this run's embedded Ray, so its workers have "
                "nowhere to go. Drain one worker by its number, or stop the run."
            )
        self._live().inbox.put(Drain(nodes=frozenset(nodes)))
        return [worker.id for worker in workers if worker.node in nodes]

    def checkpoint(self, timeout_s: float | None = None) -> str:
        """Save at the next step boundary, and return the checkpoint's path once it is whole."""
        session = self._live()
        began = time.monotonic()
        answer: Future[CheckpointId] = Future()
        session.inbox.put(SaveRequest(answer))
        while not answer.done() and not session.ended.wait(0.01):
            session.serve_save_request()
            if timeout_s is not None and time.monotonic() - began > timeout_s:
                raise CheckpointError(
                    f"No checkpoint after {timeout_s:g} s. The request still stands."
                )
        supervisor = session.supervisor
        name = (
            answer.result()
            if answer.done()
            else supervisor.newest_checkpoint
            if supervisor
            else None
        )
        if name is None or (not answer.done() and supervisor and name.step != supervisor.step):
            raise CheckpointError("The run ended before it could save.")
        return str(session.folder / "checkpoints" / str(name))

    def stop(self) -> None:
        """Save at the next step boundary, and let `fit()` return."""
        self._live().inbox.put(Stop())

    def _require_a_cluster(self, action: str) -> None:
        if self.config.run.local:
            raise ConfigError(
                f"Cannot {action}: with run.local, one worker trains in this process and `scaling` "
                "is ignored. Stop the run, and resume it without run.local."
            )

    def _live(self) -> Session:
        if (session := self._session) is None:
            raise ElasticError(
                "This works only while fit() runs: call it from a callback or a thread."
            )
        return session


def require_our_actors() -> None:
    """Raise if a module of the user's hides our package of that common name."""
    spec = importlib.util.find_spec("actors")
    origin = Path(spec.origin) if spec and spec.origin else None
    if (
        origin is None
        or not (origin.parent / "coordinator.py").exists()
        or not (origin.parent / "worker.py").exists()
    ):
        found = origin or (spec and next(iter(spec.submodule_search_locations or ()), None))
        raise ElasticError(
            f"{found} hides the package 'actors', which is part of elastic-trainer. "
            "Rename your module, for example to my_actors."
        )
