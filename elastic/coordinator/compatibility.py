"""What makes a run the same run: checked on resume, and for each worker."""

import os
import re
from collections.abc import Mapping
from typing import Any

from elastic.config import Config, is_secret
from elastic.errors import ConfigError
from elastic.protocol.worker import BuildSummary
from elastic.task import Task

_MICRO_BATCH = "train.micro_batch_size"
"""The one recorded setting that a resume may change."""
_RECORDED = ("global_batch_size", "micro_batch_size", "shuffle", "drop_last")
_WAY_OUT = (
    "Change it back, or start a new run: another run.name, with run.init_from for the weights."
)


class Compatibility:
    def __init__(self, task: Task, config: Config) -> None:
        self._settings = {"run.seed": config.run.seed}
        self._settings |= {f"train.{key}": getattr(config.train, key) for key in _RECORDED}
        self._arguments = {
            key: os.fspath(value) if isinstance(value, os.PathLike) else value
            for key, value in vars(task).items()
            if not key.startswith("_") and _is_plain(value) and not is_secret(config, key, value)
        }
        self._saved: dict[str, Any] | None = None
        self._scored: dict[str, Any] | None = None
        self._where = ""
        self._hardware: set[str] = set()
        self._is_local = config.run.local
        self._train = config.train
        self.hash_seed: int | None = None
        """That of this `fit()`'s workers."""
        self.summary: BuildSummary | None = None
        """What the first worker built. All others must build the same."""

    def for_manifest(self) -> dict[str, Any]:
        assert self.summary is not None
        return {
            "settings": self._settings,
            "task": self._arguments,
            "shape": self.summary.shape,
            # The first fit()'s values stay, since the optimizer's state carries them on.
            "hyperparameters": (self._saved or vars(self.summary))["hyperparameters"],
            "lr_scale": self._train.lr_scale,
            "skip_steps": self._steps_to_skip(),
            "hash_seed": self.hash_seed,
            "hardware": self.summary.hardware,
            "exporter": self.summary.exporter,
            "digests": {k: v for k, v in self.summary.digests.items() if k == "dataset()"},
        }

    def resume_from(self, manifest: dict[str, Any], where: str) -> None:
        self._saved = manifest
        self._where = where
        then = manifest["settings"] | {_MICRO_BATCH: self._settings[_MICRO_BATCH]}
        if difference := _difference(self._settings, then):
            raise self._cannot_resume(difference)

    def evaluate(self, manifest: dict[str, Any] | None) -> None:
        """An evaluation alone gets warnings where a resume gets errors."""
        self._scored = manifest

    def accept_first(self, summary: BuildSummary) -> list[str]:
        """Check the first worker's build against the checkpoint, if any. Returns warnings."""
        self.summary = summary
        if self._scored:
            return self._unlike_training(summary, self._scored)
        if (saved := self._saved) is None:
            return self._unskippable(summary)
        # The data goes first: a recipe's model follows from it.
        data = [{"dataset()": shape["dataset()"]} for shape in (summary.shape, saved["shape"])]
        shapes = _lasting(summary.shape), _lasting(saved["shape"])
        if difference := _difference(*data) or _difference(*shapes):
            raise self._cannot_resume(difference)
        if summary.knows_length and saved["step"] > summary.total_steps:
            raise ConfigError(
                f"{self._where} is at step {saved['step']}, past the {summary.total_steps} steps "
                "asked for. Ask for more, or choose another run.name."
            )
        for key, old in saved["hyperparameters"].items():
            longer = summary.hyperparameters.get(key, old) > old
            if key.startswith("total_steps (scheduler") and longer:  # OneCycleLR would raise
                raise ConfigError(
                    f"Cannot resume {self._where} with more steps: its scheduler ends after {old} "
                    f"steps. {_WAY_OUT}"
                )
        warnings = [
            self._changed_task(summary, saved),
            self._changed_micro_batch(saved),
            self._changed_samples(summary, saved),
        ]
        if (scale := saved.get("lr_scale", 1.0)) != self._train.lr_scale:
            warnings.append(f"train.lr_scale was {scale:g}, and is now {self._train.lr_scale:g}")
        return [warning for warning in warnings if warning] + self._unskippable(summary)

    def _unlike_training(self, summary: BuildSummary, saved: dict[str, Any]) -> list[str]:
        warnings = []
        if changed := self._changed_arguments(saved):
            warnings.append(
                f"The Task changed since the checkpoint: {', '.join(changed)}. The scores are "
                "wrong if that changes the model, a vocabulary or a split"
            )
        then, now = saved["shape"]["dataset()"], summary.shape["dataset()"]
        data = f"dataset() was {then}, and is now {now}" if then != now else ""
        if data := data or self._changed_samples(summary, saved):
            warnings.append(
                f"{data}. The scores are wrong if a vocabulary, a scaling or a split follows from "
                "that data"
            )
        return warnings

    def _changed_arguments(self, saved: dict[str, Any]) -> list[str]:
        return [
            f"{key} from {old!r} to {self._arguments[key]!r}"
            for key, old in saved["task"].items()
            if repr(self._arguments.get(key, old)) != repr(old)
        ]

    def _steps_to_skip(self) -> list[int]:
        """Those that earlier fits have skipped, and those that this one will."""
        saved = self._saved or {"step": 0}
        earlier = [step for step in saved.get("skip_steps", []) if step <= saved["step"]]
        return earlier + [step for step in self._train.skip_steps if step > saved["step"]]

    def _unskippable(self, summary: BuildSummary) -> list[str]:
        wanted = self._train.skip_steps
        warnings = []
        if trained := sorted(set(wanted).difference(self._steps_to_skip())):
            warnings.append(
                f"train.skip_steps has {trained}, which the run has already trained on. To leave "
                "that out, set run.fork_from to an earlier checkpoint"
            )
        if late := [step for step in wanted if step > summary.total_steps > 0]:
            warnings.append(
                f"train.skip_steps has {late}, past the last step, {summary.total_steps}"
            )
        return warnings

    def _changed_task(self, summary: BuildSummary, saved: dict[str, Any]) -> str:
        kept = [
            f"{key} stays {old}, not {summary.hyperparameters[key]}"
            for key, old in saved["hyperparameters"].items()
            if summary.hyperparameters.get(key, old) != old
        ]
        changed = self._changed_arguments(saved)
        if not (kept or changed):
            return ""
        return (
            f"The Task changed since the checkpoint{': ' if changed else ''}{', '.join(changed)}. "
            "The optimizer and scheduler keep the checkpoint's settings"
            f"{': ' if kept else ''}{', '.join(kept)}. Everywhere else the new values hold"
        )

    def _changed_micro_batch(self, saved: dict[str, Any]) -> str:
        then = saved["settings"][_MICRO_BATCH]
        if (now := self._settings[_MICRO_BATCH]) == then:
            return ""
        return (
            f"{_MICRO_BATCH} was {then}, and is now {now}. Each step has the same global batch as "
            "before, but from here on the bits differ from an undisturbed run's, and so do random "
            "draws and BatchNorm's statistics"
        )

    def _changed_samples(self, summary: BuildSummary, saved: dict[str, Any]) -> str:
        """Only on the same hardware: on another, the same code may round differently."""
        then = saved.get("digests", {}).get("dataset()")
        now = summary.digests.get("dataset()")
        if None in (then, now) or then == now or saved.get("hardware") != summary.hardware:
            return ""
        warning = (
            "The samples of dataset() differ from those that the run has trained on. Its files, "
            "its preprocessing or a library may have changed, or it may depend on the order of a "
            "folder or a set, or on a generator of its own without a seed"
        )
        seed = saved.get("hash_seed")
        if seed is None:
            return (
                f"{warning}. The checkpoint is of a local run under a random hash seed, so the "
                "order of a set cannot be had again: use sorted()"
            )
        if self._is_local and seed != self.hash_seed:
            return (
                f"{warning}. For the run's order of sets, start Python with PYTHONHASHSEED={seed}"
            )
        return warning

    def other_arguments(self, other: "Compatibility") -> tuple[str, Any, Any] | None:
        """An attribute in which the two Tasks differ, with its value here and there."""
        mine, theirs = ({k: repr(v) for k, v in c._arguments.items()} for c in (self, other))
        return _difference(mine, theirs)

    def differs(self, summary: BuildSummary) -> str:
        """How a worker's model or data differs from the first one's, if it does."""
        assert self.summary is not None
        if difference := _difference(summary.shape, self.summary.shape):
            return "{} is {} there, but {} on the others".format(*difference)
        return ""

    def brings_second_hardware(self, summary: BuildSummary) -> str:
        """A warning, the first time that a worker is unlike the rest."""
        known = len(self._hardware)
        self._hardware.add(summary.hardware)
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
    """The shape without what may change between fits: the evaluation set, parameters' order."""
    return {
        k: re.sub(r" at position \d+", "", v) for k, v in shape.items() if k != "eval_dataset()"
    }


def _difference(one: Mapping[str, Any], other: Mapping[str, Any]) -> tuple[str, Any, Any] | None:
    # Missing keys come first, since they also shift the positions of the rest.
    for key in [*sorted(one.keys() ^ other.keys()), *one]:
        if one.get(key) != other.get(key):
            return key, one.get(key, "absent"), other.get(key, "absent")
    return None
