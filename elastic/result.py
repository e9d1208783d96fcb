"""What `fit()` and `evaluate()` return."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any

from elastic.errors import CheckpointError

if TYPE_CHECKING:
    import pyarrow as pa

    from elastic.config import Config
    from elastic.events import Event
    from elastic.ray_backend.checkpoint import Checkpoint
    from elastic.rundir.storage import Folder
    from elastic.task import Task


@dataclass(frozen=True, eq=False, kw_only=True)
class Evaluation:
    metrics: dict[str, Any]
    """The columns that the history would get: `eval_loss` and so on."""
    outputs: dict[str, Any] = field(repr=False)
    """All `Loss.outputs`, joined in dataset order. For named sets, one such dict for each name."""
    samples: int | dict[str, int]
    """How many were scored. For named sets, by name."""
    step: int
    """The checkpoint's. 0 for a safetensors file."""
    checkpoint: str
    """The one that was scored. A live run may have pruned it since."""


class Result:
    def __init__(
        self,
        folder: Folder,
        checkpoint: Folder | None,
        history: pa.Table,
        events: list[Event],
        task: Task,
        config: Config,
    ) -> None:
        self.path = str(folder)
        """The run's folder."""
        self.history = history
        """A table with one row a step, across resumes."""
        self.events = events
        """What happened, across resumes."""
        self._folder = folder
        self._checkpoint = checkpoint
        self._task = task
        self._config = config

    def __repr__(self) -> str:
        shown = {k: v[:80] if isinstance(v, str) else v for k, v in self.metrics.items()}
        return f"Result(path={self.path!r}, metrics={shown!r})"

    @property
    def metrics(self) -> dict[str, Any]:
        """The last row of the history."""
        return self.history.slice(len(self.history) - 1).to_pylist()[0] if self.history else {}

    @cached_property
    def checkpoint(self) -> Checkpoint | None:
        """The final checkpoint, as Ray Train's. None if the run stopped before it had a state."""
        from elastic.ray_backend.checkpoint import as_ray_checkpoint

        return as_ray_checkpoint(self._checkpoint) if self._checkpoint else None

    def state_dict(self) -> dict[str, Any]:
        """The final model: whole, plain CPU tensors, under the Task's own key names."""
        from elastic.export import rebuilt_weights
        from elastic.rundir.checkpoints import left_out
        from elastic.state.loading import read_weights

        checkpoint = self._final()
        saved = read_weights(checkpoint)
        if not left_out(checkpoint):
            return saved
        seed = self._config.run.seed
        return rebuilt_weights(self._task, seed, self._init_from(), checkpoint) | saved

    def export(
        self, folder: str | os.PathLike[str], merge: bool = False, best: bool = False
    ) -> None:
        """Write the final model to a new or empty local folder, as `elastic export` does.

        With `merge`, an adapter is folded into the weights that it adapts. With `best`, the
        model is the one that `KeepBest` has kept.
        """
        from elastic import export
        from elastic.state.loading import read_weights

        out = export.destination(folder)
        checkpoint = self._best() if best else self._final()
        if not merge and export.manifest_of(checkpoint).get("exporter") == "":
            export.write_tensors(read_weights(checkpoint), out)
            return
        seed = self._config.run.seed
        export.through_task(self._task, seed, self._init_from(), checkpoint, out, merge)

    def _final(self) -> Folder:
        if self._checkpoint is None:
            raise CheckpointError("The run was stopped before it had any weights.")
        return self._checkpoint

    def _best(self) -> Folder:
        from elastic.rundir.checkpoints import newest_whole

        kept = self._folder / "best" / "checkpoints"
        newest = newest_whole(kept, lambda _, problem: warnings.warn(problem, stacklevel=5))
        if newest is None:
            raise CheckpointError(f"{self.path} has no best step. The KeepBest callback keeps one.")
        return kept / str(newest[0])

    def _init_from(self) -> str | None:
        """`run.init_from`, if the checkpoint lacks some of its weights. Else it may be gone."""
        from elastic.rundir.checkpoints import left_out

        return self._config.run.init_from if left_out(self._final()) else None
