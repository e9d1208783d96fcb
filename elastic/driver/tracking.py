"""The trackers of one driver: those that the config names, and their beginning and end."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import yaml

from elastic.callbacks import Callback, MLflow, Tune, WandB
from elastic.callbacks.sender import Sender
from elastic.callbacks.tracker import Tracker
from elastic.config import TrackConfig, load_config
from elastic.errors import ConfigError
from elastic.rundir.history import read_history
from elastic.rundir.lease import read_run
from elastic.rundir.rows import last_step
from elastic.rundir.storage import Folder
from elastic.util.printable import printable

_ANY_TRAINING = {"steps": 1, "global_batch_size": 1, "micro_batch_size": 1}


def with_trackers(track: TrackConfig, callbacks: Sequence[Callback]) -> list[Callback]:
    """`callbacks`, and the config's trackers of the kinds that are not among them."""

    def lacks(kind: type) -> bool:
        return not any(isinstance(each, kind) for each in callbacks)

    found = list(callbacks)
    if track.uses_mlflow and lacks(MLflow):
        found.append(
            MLflow(
                track.mlflow_uri,
                track.project,
                name=track.name,
                tags=track.tags,
                timeout_s=track.timeout_s,
            )
        )
    if track.uses_wandb and lacks(WandB):
        found.append(
            WandB(
                track.project,
                track.wandb_entity,
                name=track.name,
                group=track.wandb_group,
                tags=track.tags,
                mode=track.wandb_mode,
                dir=track.wandb_dir,
                timeout_s=track.timeout_s,
            )
        )
    if track.tune and lacks(Tune):
        found.append(Tune())
    # Tune stops a trial by raising, and the other callbacks must have seen that step by then.
    return sorted(found, key=lambda each: isinstance(each, Tune))


class Tracking:
    """Making one checks the trackers' settings."""

    def __init__(self, callbacks: Sequence[Callback]) -> None:
        self._trackers = [each for each in callbacks if isinstance(each, Tracker)]
        self._senders: list[Sender] = []
        for tracker in self._trackers:
            tracker._check()

    def begin(
        self, folder: Folder, settings: Callable[[], dict[str, Any]], warn: Callable[[str], None]
    ) -> None:
        """`settings` gives the content of config.yaml. `warn` must work from any thread."""
        self._senders = [tracker._begin(folder, settings(), warn) for tracker in self._trackers]

    def end(self, step: int, limit_s: float = math.inf) -> list[str]:
        """Send all up to `step`, and close the tracked runs. Returns warnings."""
        for tracker in self._trackers:
            tracker._sender = None
        for sender in self._senders:
            sender.end(step)
        warnings = [each.wait(limit_s, _tell) for each in self._senders]
        return [warning for warning in warnings if warning]


def catch_up(folder: Folder) -> None:
    """For a detached run that has ended, perhaps with no driver: send what its trackers lack."""
    info = read_run(folder)
    if not (info and info.get("detached") and folder.exists("config.yaml")):
        return
    try:
        settings = yaml.safe_load(folder.read("config.yaml"))
        # The other sections may name variables that are not set here.
        track = load_config({"track": settings.get("track"), "train": _ANY_TRAINING}).track
        tracking = Tracking(with_trackers(replace(track, tune=False), []))
    except (ConfigError, yaml.YAMLError, AttributeError) as error:
        _warn(f"The trackers in {folder / 'config.yaml'} cannot be brought up to date: {error}")
        return
    tracking.begin(folder, lambda: settings, _warn)
    for warning in tracking.end(last_step(read_history(folder))):
        _warn(warning)


def _warn(message: str) -> None:
    _tell(f"warning: {printable(message)}")


def _tell(message: str) -> None:
    with contextlib.suppress(OSError):
        print(f"elastic: {message}", file=sys.stderr)
