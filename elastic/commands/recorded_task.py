"""Building a checkpoint's Task again, from a `config.yaml` that somebody else may have written."""

import inspect
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from elastic.commands.target import build_task, find_target
from elastic.config import load_config
from elastic.driver.task_section import NOT_RECORDED
from elastic.errors import ConfigError
from elastic.export import manifest_of
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from elastic.task import Task

REMOTE_CODE = "The run has trust_remote_code, which runs a model's own code"
_FROM_PYTHON = "or call result.export(folder) from Python"
_ANY_TRAINING = {"steps": 1, "global_batch_size": 1, "micro_batch_size": 1}
"""A config needs these, and an export does not."""


class RecordedTask:
    """The `task` section of the run that a checkpoint lies in, with the command's overrides."""

    def __init__(self, checkpoint: Folder, overrides: Sequence[str]) -> None:
        self._checkpoint = checkpoint
        self._manifest = manifest_of(checkpoint)
        home = checkpoint.parent.parent
        is_best = home.name == "best" and not home.exists("config.yaml")
        self._run = home.parent if is_best else home
        written = self._written()
        self._named_target = written["task"].get("_target_")
        self._config = load_config(written | {"train": _ANY_TRAINING}, overrides)
        self._overridden = {each.partition("=")[0].strip(" +") for each in overrides}
        self.section: dict[str, Any] = dict(self._config.task)
        self.seed: int = self._manifest.get("settings", {}).get("run.seed", self._config.run.seed)

    def _written(self) -> dict[str, Any]:
        if self._checkpoint.parent.name != "checkpoints" or not self._run.exists("config.yaml"):
            return {"task": {}}
        try:
            written = yaml.safe_load(self._run.read("config.yaml"))
            return {
                "task": dict(written["task"]),
                "run": {"init_from": written["run"]["init_from"]},
            }
        except (yaml.YAMLError, KeyError, TypeError, ValueError):
            raise ConfigError(f"{self._run / 'config.yaml'} is damaged.") from None

    def init_from(self) -> str | None:
        """`run.init_from`, if the checkpoint lacks some of its weights. Else it may be gone."""
        lacks_some = self._manifest and checkpoints.left_out(self._checkpoint)
        return self._config.run.init_from if lacks_some else None

    def build(self, trusted: bool) -> Task:
        """Unless it is `trusted`, the run can choose only among Task classes that the user has."""
        section = dict(self.section)
        if not (target := section.get("_target_")):
            raise ConfigError(
                "No config.yaml names its Task. Add task._target_=module.Class to the command, "
                f"{_FROM_PYTHON}."
            )
        if section.get("trust_remote_code") and not trusted:
            raise untrusted(REMOTE_CODE)
        function = section.get("make_trainer", NOT_RECORDED)
        if function != NOT_RECORDED and not (trusted or "task.make_trainer" in self._overridden):
            raise untrusted(f"The run names the function {function}, which could do anything")
        trusted = trusted or "task._target_" in self._overridden
        if not trusted and self._lies_in_run(str(target)):
            raise untrusted(f"{target} is code in the run's own folder")
        factory = find_target(target)
        if not trusted and not inspect.isclass(factory):
            raise untrusted(f"{target} is a function, which could do anything")
        parameters = inspect.signature(factory).parameters
        takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
        if not (self._named_target or takes_any):
            # Of a script's Task all plain attributes are recorded, not only its arguments.
            section = {k: v for k, v in section.items() if k in parameters or k == "_target_"}
        for name, value in section.items():
            if value == "<redacted>":
                raise ConfigError(
                    f"config.yaml has only {value} for task.{name}. Add task.{name}=... to the "
                    f"command, {_FROM_PYTHON}."
                )
        return build_task(section)

    def _lies_in_run(self, target: str) -> bool:
        """Whether importing `target` could run a file of the run's folder, or of the checkpoint."""
        parts = target.replace(":", ".").split(".")
        homes = [self._checkpoint, *([self._run] if self._named_target else [])]
        for entry in (os.getcwd(), *sys.path):
            for depth in range(1, len(parts)):
                path = Path(entry, *parts[:depth]).resolve()
                is_there = path.exists() or any(path.parent.glob(f"{path.name}.*"))
                if is_there and any(path.is_relative_to(Path(h.path).resolve()) for h in homes):
                    return True
        return False


def untrusted(what: str) -> ConfigError:
    return ConfigError(f"{what}. If you trust it, add --trust-code.")
