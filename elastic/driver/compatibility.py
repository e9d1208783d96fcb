"""What makes a run the same run: checked on resume, and for each worker."""

import os
import re
from collections.abc import Mapping
from typing import Any

from elastic.config import Config, is_secret
from elastic.errors import ConfigError
from elastic.protocol.worker import BuildSummary
from elastic.task import Task

_FIXED = ("global_batch_size", "micro_batch_size", "shuffle", "drop_last")
_WAY_OUT = (
    "Change it back, or start a new run: another run.name, with run.init_from for the weights."
)


class Compatibility:
    def __init__(self, task: Task, config: Config) -> None:
        self._settings = {"run.seed": config.run.seed}
        self._settings |= {f"train.{key}": getattr(config.train, key) for key in _FIXED}
        self._arguments = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in vars(task).items()
            if not key.startswith("_") and _is_plain(value) and not is_secret(config, key, value)
        }
        self._saved: dict[str, Any] | None = None
        self._hardware: set[str] = set()
        self.profile: BuildSummary | None = None
        """The first worker's."""

    def for_manifest(self) -> dict[str, Any]:
        assert self.profile is not None
        return {
            "settings": self._settings,
            "task": self._arguments,
            "shape": self.profile.shape,
            # Those of the first fit(), which the optimizer's state carries on.
            "hyperparameters": (self._saved or vars(self.profile))["hyperparameters"],
        }

    def resume_from(self, manifest: dict[str, Any], where: str) -> None:
        self._saved, self._where = manifest, where
        if difference := _difference(self._settings, manifest["settings"]):
            raise self._cannot_resume(difference)

    def first_profile(self, profile: BuildSummary) -> list[str]:
        """Returns warnings."""
        self.profile = profile
        if (saved := self._saved) is None:
            return []
        if difference := _difference(_lasting(profile.shape), _lasting(saved["shape"])):
            raise self._cannot_resume(difference)
        if saved["step"] > profile.total_steps:
            raise ConfigError(
                f"{self._where} is at step {saved['step']}, past the {profile.total_steps} steps "
                "asked for. Ask for more, or choose another run.name."
            )
        for key, old in saved["hyperparameters"].items():
            longer = profile.hyperparameters.get(key, old) > old
            if key.startswith("total_steps (scheduler") and longer:  # OneCycleLR would raise
                raise ConfigError(
                    f"Cannot resume {self._where} with more steps: its scheduler ends after {old} "
                    f"steps. {_WAY_OUT}"
                )
        kept = [
            f"{key} stays {old}, not {profile.hyperparameters[key]}"
            for key, old in saved["hyperparameters"].items()
            if profile.hyperparameters.get(key, old) != old
        ]
        changed = [
            f"{key} from {old!r} to {self._arguments[key]!r}"
            for key, old in saved["task"].items()
            if repr(self._arguments.get(key, old)) != repr(old)
        ]
        if not (kept or changed):
            return []
        return [
            f"The Task changed since the checkpoint{': ' if changed else ''}{', '.join(changed)}. "
            "The optimizer and scheduler keep the checkpoint's settings"
            f"{': ' if kept else ''}{', '.join(kept)}. Everywhere else the new values hold"
        ]

    def differs(self, profile: BuildSummary) -> str:
        """How a worker's model or data differs from the first one's, if it does."""
        assert self.profile is not None
        if difference := _difference(profile.shape, self.profile.shape):
            return "{} is {} there, but {} on the others".format(*difference)
        return ""

    def brings_second_hardware(self, profile: BuildSummary) -> str:
        """A warning, the first time that a worker is unlike the rest."""
        known = len(self._hardware)
        self._hardware.add(profile.hardware)
        if (known, len(self._hardware)) != (1, 2):
            return ""
        return (
            f"The workers differ ({' / '.join(sorted(self._hardware))}), so the weights will equal "
            "an undisturbed run's only up to rounding"
        )

    def _cannot_resume(self, difference: tuple[str, Any, Any]) -> ConfigError:
        key, now, then = difference
        return ConfigError(
            f"Cannot resume {self._where}: {key} was {then}, and is now {now}. {_WAY_OUT}"
        )


def _is_plain(value: Any) -> bool:
    if isinstance(value, str):
        return len(value) <= 200
    return value is None or isinstance(value, bool | int | float | os.PathLike)


def _lasting(shape: Mapping[str, str]) -> dict[str, str]:
    """Between fits, the evaluation set and the order of parameters may change."""
    return {
        k: re.sub(r" at position \d+", "", v) for k, v in shape.items() if k != "eval_dataset()"
    }


def _difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    # What is missing first: it also shifts the positions of the rest.
    for key in [*sorted(one.keys() ^ other.keys()), *one]:
        if one.get(key) != other.get(key):
            return key, one.get(key, "absent"), other.get(key, "absent")
    return None
