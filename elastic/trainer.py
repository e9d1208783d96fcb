"""`ElasticTrainer`: the way in."""

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

from elastic.callbacks import Callback, Tune
from elastic.config import Config, ConfigSource, load_config
from elastic.coordinator.launch import Launch
from elastic.driver.evaluating import EvaluationSession, weights_source
from elastic.driver.host import Host, Link
from elastic.driver.preflight import checked_task, run_location
from elastic.driver.profiling import ProfileSession
from elastic.driver.session import Session
from elastic.driver.tracking import with_trackers
from elastic.errors import ConfigError, ElasticError
from elastic.protocol.membership import Notice
from elastic.report.profile import Profile
from elastic.result import Evaluation, Result
from elastic.rundir.files import storage_limit_s
from elastic.rundir.history import read_history
from elastic.rundir.storage import Folder
from elastic.status import RunStatus
from elastic.task import Task

if TYPE_CHECKING:
    import pyarrow as pa

    from elastic.ray_backend.checkpoint import Checkpoint


class ElasticTrainer:
    """Trains a Task on workers that may come and go.

    All methods but `fit`, `evaluate` and `profile` are for use during those, from any thread or
    callback.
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
        self._last_run: Folder | None = None

    def fit(self) -> Result:
        """Train to the end, or until `stop()`. With a `run.name` that exists, resume.

        If that run is detached and still training, attach to it.
        """
        self._require_idle()
        if self.config.run.detached:
            self._require_cluster()
        callbacks = with_trackers(self.config.track, self.callbacks)
        for callback in callbacks:
            callback.trainer = self
            if isinstance(callback, Tune):
                self.config = callback._place(self.config)
        session = self._session = Session(self.config, run_location(self.config), callbacks)
        self._last_run = session.folder
        try:
            with _holding_any_trial(self.config):
                closed = session.fit(self.task, self._open_host, find_launch)
        finally:
            self._session = None
        folder = session.folder
        checkpoint = folder / "checkpoints" / closed.checkpoint if closed.checkpoint else None
        return Result(folder, checkpoint, closed.history, closed.events, self.task, self.config)

    def evaluate(
        self, checkpoint: "str | os.PathLike[str] | Checkpoint | None" = None
    ) -> Evaluation:
        """Score `Task.eval_dataset` with a checkpoint's weights, by default the run's newest.

        `checkpoint` is whatever `run.init_from` takes, `result.checkpoint`, or "best". The run's
        folder stays as it is, and callbacks are not called.
        """
        self._require_idle()
        source = weights_source(checkpoint, self.config, self._last_run)
        session = self._session = EvaluationSession(self.config)
        try:
            return session.evaluate(self.task, source, self._open_host)
        finally:
            self._session = None

    def profile(
        self, output: "str | os.PathLike[str]" = "trace.json", *, steps: int = 3, warmup: int = 5
    ) -> Profile:
        """Take a new run's first steps on `scaling.max_workers`, and trace those after `warmup`.

        Print the result to see where their time went. The run's folder stays as it is, and
        callbacks and trackers are not called.
        """
        self._require_idle()
        session = self._session = ProfileSession(self.config, os.fspath(output), steps, warmup)
        try:
            return session.profile(self.task, self._open_host)
        finally:
            self._session = None

    def _require_idle(self) -> None:
        if self._session is not None:
            calls: dict[type, str] = {EvaluationSession: "evaluate()", ProfileSession: "profile()"}
            call = calls.get(type(self._session), "fit()")
            raise ElasticError(
                f"{call} is already running on this trainer. Wait for its end, or use another "
                "ElasticTrainer."
            )

    def _require_cluster(self) -> None:
        from elastic.ray_backend.host import require_lasting_cluster

        require_lasting_cluster()

    def _open_host(self, hash_seed: int | None) -> AbstractContextManager[Host]:
        coordinator = _coordinator_class()
        from elastic.ray_backend.host import open_host

        return open_host(self.config, hash_seed, coordinator)

    @property
    def path(self) -> str:
        """The run's folder."""
        return str(self._live().folder)

    def status(self) -> RunStatus:
        return self._live().controls.status()

    def history(self) -> "pa.Table":
        """The rows that the run's folder has. The last few seconds' may be missing."""
        return read_history(self._live().folder)

    def scale(self, workers: int) -> None:
        """Go to this many workers. It overrules `scaling.policy` for the rest of the run."""
        self._live().controls.scale(workers)

    def drain(self, target: int | str) -> list[int]:
        """Replace a worker (its id), or leave a node (its id, a prefix of that, or its address).

        Returns the ids of the workers that will leave.
        """
        return self._live().controls.drain(target)

    def checkpoint(self, timeout_s: float | None = None) -> str:
        """Save at the next step boundary, and return the checkpoint's path once it is whole."""
        return self._live().controls.checkpoint(timeout_s)

    def stop(self) -> None:
        """Save at the next step boundary, and let `fit()` return. `evaluate()` raises instead."""
        self._live().controls.stop()

    def _warn(self, message: str) -> None:
        """For our own callbacks: add a `warning` event."""
        self._live().controls.steer(Notice("warning", message))

    def _live(self) -> Session:
        if (session := self._session) is None:
            raise ElasticError(
                "This works only while fit() runs, or evaluate(): call it from a callback or a "
                "thread."
            )
        return session


@contextlib.contextmanager
def find_launch(fit_id: str, anywhere: bool = False) -> Iterator[tuple[Launch, Link] | None]:
    """That launch, if this process's Ray cluster has it. `anywhere` tries this machine's too."""
    coordinator = _coordinator_class()
    from elastic.ray_backend.host import found

    with found(fit_id, coordinator, anywhere) as launch:
        yield launch


def _holding_any_trial(config: Config) -> AbstractContextManager[None]:
    """In a trial that Ray Tune stops, the run gets the time to save."""
    if "ray.tune" not in sys.modules:  # a local run does not import Ray
        return contextlib.nullcontext()
    from elastic.ray_backend.tune import holding_the_trial

    return holding_the_trial(storage_limit_s(config))


def _coordinator_class() -> type:
    """The one place that imports `actors`, and with it Ray."""
    require_our_actors()
    from actors.coordinator import ElasticCoordinator

    return ElasticCoordinator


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
