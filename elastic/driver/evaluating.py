"""One `evaluate()`: a launch whose workers only score, in a folder that is thrown away."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

from elastic.config import CheckpointConfig, Config
from elastic.driver import preflight
from elastic.driver.launching import Launching
from elastic.driver.session import OpenHost
from elastic.driver.throw_away_session import Stopped, ThrowAwaySession
from elastic.errors import ConfigError, TaskError
from elastic.protocol.worker import EvaluationSpec
from elastic.result import Evaluation
from elastic.rundir import checkpoints, throw_away
from elastic.rundir.staging import Staged, Staging
from elastic.rundir.storage import Folder
from elastic.status import RunStatus
from elastic.task import Task, overrides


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


class EvaluationSession(ThrowAwaySession):
    def __init__(self, config: Config) -> None:
        run = replace(config.run, fork_from=None)
        super().__init__(replace(config, run=run, checkpoint=CheckpointConfig()), "evaluation")

    def evaluate(self, task: Task, source: Folder, open_host: OpenHost) -> Evaluation:
        return self._in_own_folder(partial(self._evaluate, task, source, open_host))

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
            raise Stopped(self._kind)
        from elastic.step.eval_parcels import from_file  # imports torch

        scored = from_file(self._call(self.folder, partial(self._read, scores)))
        return Evaluation(**scored, step=manifest.get("step", 0), checkpoint=spec.origin)

    def _config_for(self, staged: Staged) -> Config:
        config = self._config
        if staged.manifest and checkpoints.left_out(self.folder / throw_away.WEIGHTS):
            return config
        # No weight comes from `run.init_from`, which may have been deleted since.
        return replace(config, run=replace(config.run, init_from=None))

    def _status(self) -> RunStatus:
        status = super()._status()
        if self._launching:
            return status
        return replace(status, waiting_for="the checkpoint to be copied and verified")

    def _save(self, timeout_s: float | None) -> NoReturn:
        raise ConfigError("An evaluation changes no weight, so it has no checkpoint to write.")
