"""One `evaluate()`: a launch whose workers only score, in a folder that is thrown away."""

import contextlib
import hashlib
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from elastic.config import CheckpointConfig, Config, ControlConfig
from elastic.driver import preflight
from elastic.driver.launching import Launching
from elastic.driver.session import OpenHost, Session
from elastic.driver.signals import saving_on_signals
from elastic.errors import CheckpointError, ConfigError, ElasticError, TaskError
from elastic.events import Event
from elastic.protocol.membership import Stop
from elastic.protocol.worker import EvaluationSpec, ScoresFile
from elastic.result import Evaluation
from elastic.rundir import checkpoints, throw_away
from elastic.rundir.files import storage_errors, storage_limit_s
from elastic.rundir.staging import Staged, Staging
from elastic.rundir.storage import Folder
from elastic.status import RunStatus
from elastic.task import Task, overrides
from elastic.util.credentials import without_credentials
from elastic.util.serial import Serial, no_answer, within

T = TypeVar("T")
_STARTUP = "faults.startup_timeout_s"
_POLL_S = 0.05
_GRACE_S = 2.0
"""How long the end waits for a copy that is still under way."""


def weights_source(checkpoint: Any, config: Config, last_run: Folder | None) -> Folder:
    """What the argument of `evaluate()` means. `last_run` is that of the trainer's last `fit()`."""
    if hasattr(checkpoint, "filesystem"):  # Ray Train's Checkpoint
        folder = Folder(checkpoint.filesystem, checkpoint.path.rstrip("/"), checkpoint.path)
        if folder.local:
            return Folder.at(folder.path)
        return replace(folder, location=f"{folder.filesystem.type_name}://{folder.path}")
    if not isinstance(checkpoint, str | os.PathLike | None) or checkpoint == "":
        raise ConfigError(
            f"Cannot evaluate {checkpoint!r:.80}. Give result.checkpoint, or the path or URI of a "
            "checkpoint, a run's folder or a safetensors file."
        )
    means_best = checkpoint == "best" and not os.path.exists("best")
    if checkpoint is not None and not means_best:
        return Folder.at(checkpoint)
    run = Folder.at(preflight.run_location(config)) if config.run.name else last_run
    if run is None:
        raise ConfigError("There is no run to evaluate. Set run.name, or give a checkpoint's path.")
    return run / "best" if means_best else run


class _Stopped(ElasticError):
    def __init__(self) -> None:
        super().__init__("The evaluation was stopped before its end, so it has no result.")


class EvaluationSession(Session):
    """It has no callbacks, and no control service, whose port may be a live run's."""

    def __init__(self, config: Config) -> None:
        run = replace(config.run, name=throw_away.new_name(), fork_from=None, detached=False)
        config = replace(
            config,
            run=run,
            train=replace(config.train, skip_steps=[]),
            checkpoint=CheckpointConfig(every_s=None),
            control=ControlConfig(enabled=False),
        )
        super().__init__(config, preflight.run_location(config), callbacks=())
        self._storage = Serial("elastic-storage")
        self._is_ending = threading.Event()

    def evaluate(self, task: Task, source: Folder, open_host: OpenHost) -> Evaluation:
        # After a signal, the end of this block raises what the signal would have.
        with saving_on_signals(self._on_signal):
            made = throw_away.missing_parents(self.folder)
            try:
                evaluation = self._evaluate(task, source, open_host)
            except _Stopped:
                if not self._is_signalled:
                    raise
            finally:
                self._clear_up(made)
        return evaluation

    def _evaluate(self, task: Task, source: Folder, open_host: OpenHost) -> Evaluation:
        if not overrides(task, "eval_dataset"):
            raise TaskError(
                f"{type(task).__name__} has no eval_dataset() method, so there is nothing to "
                "evaluate. Add one that returns the samples to score."
            )
        pickled = preflight.pickled(task, self._config.run.local)
        self._call(self.folder.parent, partial(throw_away.create, self.folder))
        staging = Staging(self.folder / throw_away.WEIGHTS, self._warn, self._go_on)
        staged = self._call(source, partial(staging.stage, source))
        config = self._call(self.folder, partial(self._config_for, staged))
        manifest = staged.manifest or {}
        spec = EvaluationSpec(
            origin=str(staged.origin),
            file=None if manifest else staged.origin.name,
            manifest=staged.manifest,
        )

        def start(stack: ExitStack) -> None:
            launching = Launching(task, config, self._location, spec)
            self._launch(stack, launching, task, pickled, open_host)

        if (scores := self._run(start).scores) is None:
            raise _Stopped
        from elastic.step.eval_parcels import from_file  # imports torch

        scored = from_file(self._call(self.folder, partial(self._read, scores)))
        return Evaluation(**scored, step=manifest.get("step", 0), checkpoint=spec.origin)

    def _config_for(self, staged: Staged) -> Config:
        config = self._config
        if staged.manifest and checkpoints.left_out(self.folder / throw_away.WEIGHTS):
            return config
        # No weight comes from `run.init_from`, which may have been deleted since.
        return replace(config, run=replace(config.run, init_from=None))

    def _read(self, scores: ScoresFile) -> bytes:
        """Others can write to the storage, but the digest has come by way of the coordinator."""
        data = self.folder.read(scores.name)
        if hashlib.sha256(data).hexdigest() != scores.sha256:
            raise CheckpointError(
                f"{self.folder / scores.name} was changed after a worker wrote it, so it is not "
                "loaded. Check who else writes to run.storage_path, and evaluate again."
            )
        return data

    def _call(self, folder: Folder, work: Callable[[], T]) -> T:
        """Use storage on a side thread, so that a signal or the time limit can end the wait."""
        limit_s = storage_limit_s(self._config, _STARTUP)
        deadline = time.monotonic() + limit_s
        future = self._storage.submit(work)
        with storage_errors(folder):
            while not wait([future], _POLL_S).done:
                self._go_on()
                if time.monotonic() > deadline:
                    raise TimeoutError(no_answer(limit_s, _STARTUP))
            self._go_on()
            return future.result()

    def _go_on(self) -> None:
        if self._is_signalled or self._is_ending.is_set():
            raise _Stopped

    def _clear_up(self, made: list[Path]) -> None:
        self._is_ending.set()
        remove = partial(throw_away.remove, self.folder)
        removed = self._storage.submit(remove)  # behind a copy, which could else make it again
        self._storage.finish(wait=False)
        try:
            is_late = not wait([removed], _GRACE_S).done
            problem = within(storage_limit_s(self._config), remove) if is_late else removed.result()
        except TimeoutError as error:
            problem = f"Cannot remove {self.folder}: {error}"
        if problem:
            self._warn(problem)
        with contextlib.suppress(OSError):  # somebody else has put something there
            for parent in made:
                parent.rmdir()

    def _warn(self, message: str) -> None:
        self._runner.announce(Event("warning", 0, time.time(), without_credentials(message)))

    def _status(self) -> RunStatus:
        status = super()._status()
        if self._launching:
            return status
        return replace(status, waiting_for="the checkpoint to be copied and verified")

    def _on_signal(self) -> str:
        self._is_signalled = True
        self._outgoing.put(Stop())
        return "Ending the evaluation. Signal again to exit at once."

    def _save(self, timeout_s: float | None) -> NoReturn:
        raise ConfigError("An evaluation changes no weight, so it has no checkpoint to write.")
