"""`Tune`: reporting a run's evaluations to the Ray Tune trial that it runs in."""

import os
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from elastic.callbacks.base import Callback
from elastic.callbacks.sender import keeps_undone
from elastic.config import Config, ConfigSource, load_config
from elastic.errors import ConfigError
from elastic.events import Event
from elastic.protocol.records import HAS_EVALUATION, is_evaluated
from elastic.rundir.disputes import CorrectionWatch
from elastic.rundir.storage import is_uri

# An adapter or the trial may fill these in later. Every usual mesh.shard divides this size.
_ANY_BATCH = (f"train.global_batch_size={2**10 * 3**2 * 5 * 7}", "train.micro_batch_size=1")
_NO_TASK = ("task=none", "task={}")  # the first keeps the second from being merged
_unnamed_runs: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
"""Their count, by the trial's thread. A retry has a new thread, and so finds the same names."""


class Tune(Callback):
    """Reports each evaluation and the last step, and with `every_steps` each multiple of that too.

    Training waits after an evaluation, so a trial that Tune stops there saves exactly that step.
    """

    def __init__(self, every_steps: int | None = None) -> None:
        if not (every_steps is None or (isinstance(every_steps, int) and every_steps >= 1)):
            raise ConfigError(f"Tune: every_steps is {every_steps!r}. Give 1 or more, or None.")
        self.every_steps = every_steps
        self._may_be_shared = False
        self._reported = 0
        self._last: dict[str, Any] | None = None
        self._corrections = CorrectionWatch()

    @staticmethod
    def resources(config: ConfigSource) -> Any:
        """What a trial of this config needs, for `ray.tune.with_resources`."""
        from elastic.ray_backend.tune import trial_resources

        try:
            loaded = load_config(config, _ANY_BATCH, {"train.steps": 1})
        except ConfigError:  # the trial may fill in a `???`
            loaded = load_config(config, _ANY_BATCH + _NO_TASK, {"train.steps": 1})
        return trial_resources(loaded)

    def on_step(self, record: dict[str, Any]) -> None:
        self._last = record
        if is_evaluated(record) or (self.every_steps and record["step"] % self.every_steps == 0):
            self._report(record)

    def on_event(self, event: Event) -> None:
        if self._corrections.is_correction(event) and event.step < self._reported:
            self.trainer._warn(keeps_undone("Tune", event.step, self._reported))
        elif event.kind == "finish" and self._last:
            self._report(self._last)
        elif event.kind == "resume" and self._last is None and self._may_be_shared:
            self.trainer._warn(
                f"This trial resumes {self.trainer.path}, which is wrong if that is another "
                "trial's run. Leave run.name out, and each trial gets a folder of its own"
            )

    def _report(self, record: dict[str, Any]) -> None:
        from elastic.ray_backend.tune import report

        if record["step"] > self._reported:  # after a rollback, a scheduler would count it twice
            self._reported = record["step"]
            row = {k: v for k, v in record.items() if v is not None and k != HAS_EVALUATION}
            report(row | {"run_path": self.trainer.path})

    def _place(self, config: Config) -> Config:
        """`config`, with a folder that is this trial's own and outlasts it. `fit()` calls it."""
        from elastic.ray_backend.tune import current_trial

        if (trial := current_trial()) is None:
            raise ConfigError(
                "The tracker Tune works only inside the function of a Ray Tune trial, and this is "
                "none. Take it out of the callbacks, or set track.tune=false."
            )
        run = config.run
        if not run.name:
            count = _unnamed_runs[trial.thread] = _unnamed_runs.get(trial.thread, 0) + 1
            run = replace(run, name=trial.id if count == 1 else f"{trial.id}-{count}")
        # A trial's working folder is a temporary one.
        if not (is_uri(run.storage_path) or os.path.isabs(os.path.expanduser(run.storage_path))):
            if trial.folder is None:
                raise ConfigError(
                    f"run.storage_path is {run.storage_path!r}, which in a Tune trial lies in a "
                    "temporary folder. Give an absolute path that all nodes share, or a URI."
                )
            run = replace(run, storage_path=os.path.join(trial.folder, run.storage_path))
        self._may_be_shared = trial.id not in f"{run.storage_path}/{run.name}"
        self._reported = 0
        self._last = None
        return replace(config, run=run)
