"""What a run's folder says about the way to one of its steps. Nothing here writes."""

import os
from collections.abc import Sequence
from numbers import Integral
from typing import Any

import pyarrow.compute as pc
import yaml

from elastic.config import Config, load_config
from elastic.errors import CheckpointError, ConfigError
from elastic.rundir import checkpoints
from elastic.rundir.fork import finished
from elastic.rundir.history import read_events, read_history
from elastic.rundir.lease import read_run
from elastic.rundir.rows import evaluated
from elastic.rundir.settings import Span, read_spans
from elastic.rundir.storage import Folder
from elastic.rundir.writer import storage_errors


class RunRecord:
    """The checkpoint to start from, and the settings and rows of the steps from there to `step`."""

    def __init__(self, run: str | os.PathLike[str], step: int, overrides: Sequence[str]) -> None:
        if not isinstance(step, int | Integral) or isinstance(step, bool) or step < 1:
            raise ConfigError(f"Cannot replay step {step!r}: steps are whole numbers, from 1.")
        self.folder = Folder.at(run)
        self.step = int(step)
        self.overrides = [overrides] if isinstance(overrides, str) else list(overrides)
        self.notes: list[str] = []
        self.checkpoint: Folder | None = None
        """None means that the steps start from the seed."""
        self.manifest: dict[str, Any] = {}
        with storage_errors(self.folder):
            self._read()

    @property
    def start(self) -> int:
        """The step of the checkpoint, or 0."""
        return self.manifest.get("step", 0)

    def _read(self) -> None:
        run = self.folder
        info = read_run(run)
        if info is None or not run.exists("config.yaml"):
            raise ConfigError(
                f"{run} is no folder of a run that has started: it lacks run.json or config.yaml. "
                "Give run.storage_path/run.name, such as runs/my-run."
            )
        history = read_history(run)
        last = history["step"][-1].as_py() if history else 0
        ended = {"finished": last, "stopped": last + 1}.get(info["state"], self.step)
        if self.step > ended:
            raise ConfigError(f"{run} {info['state']} at step {last}: it has no step {self.step}.")
        self._find_checkpoint()
        step = pc.field("step")
        rows = history.filter((step > self.start) & (step <= self.step))
        self.rows = {r["step"]: r for r in rows.select(["step", "loss", "grad_norm"]).to_pylist()}
        self.evaluated = set(evaluated(rows)["step"].to_pylist())
        self.events = read_events(run)
        self._all_spans = read_spans(run)
        earlier = [span for span in self._all_spans if span.first_step <= self.start + 1]
        if not earlier:
            raise CheckpointError(
                f"{run} has no record of the settings of step {self.start + 1}, and no checkpoint "
                f"between that step and step {self.step}. Replay a step after a kept checkpoint."
            )
        later = [span for span in self._all_spans[len(earlier) :] if span.first_step <= self.step]
        self.spans = [earlier[-1], *later]

    def _find_checkpoint(self) -> None:
        homes = (self.folder / "checkpoints", self.folder / "best" / "checkpoints")
        found = [(name, home) for home in homes for name in finished(home) if name.step < self.step]
        for name, home in sorted(found, key=lambda each: (each[0].step, each[0]), reverse=True):
            try:
                self.manifest = checkpoints.verify(home / str(name))
            except (checkpoints.Damaged, FileNotFoundError) as error:
                self.notes.append(f"{error} So the replay starts earlier.")
            else:
                self.checkpoint = home / str(name)
                return

    def config_of(self, span: Span, with_task: bool = False) -> Config:
        """The span's config, with the overrides. Only `with_task` needs the Task's variables."""
        keys: dict[str, Any] = span.config | {"task": self._task_section(span) if with_task else {}}
        if not self._needs_first_weights(span):
            keys["run"] = keys["run"] | {"init_from": None}  # it may be gone by now
        if span.hardware and "cuDNN" not in span.hardware:
            keys["scaling"] = keys["scaling"] | {"use_gpu": False}
        # Without loader processes, a dataset's exception keeps its frames.
        keys["train"] = keys["train"] | {"loader_workers": 0}
        return load_config(keys, self.overrides)

    def _task_section(self, span: Span) -> Any:
        """That of config.yaml, unless the Task's arguments were changed after this span."""
        if span.config["task"] != self._all_spans[-1].config["task"]:
            return span.config["task"]
        try:
            return yaml.safe_load(self.folder.read("config.yaml"))["task"]
        except (yaml.YAMLError, KeyError, TypeError):
            return span.config["task"]

    def _needs_first_weights(self, span: Span) -> bool:
        if span is not self.spans[0]:
            return False
        return self.checkpoint is None or bool(checkpoints.left_out(self.checkpoint))
