"""What `fit()` and `evaluate()` return."""

from __future__ import annotations

import copy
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
        from elastic.rundir.checkpoints import left_out
        from elastic.state.exclusion import magnitude, mismatch
        from elastic.state.loading import read_weights

        if self._checkpoint is None:
            raise CheckpointError("The run was stopped before it had any weights.")
        saved = read_weights(self._checkpoint)
        if not (absent := left_out(self._checkpoint)):
            return saved
        rebuilt = self._rebuilt()
        magnitudes = {key: magnitude(rebuilt[key]) for key in absent}
        if problem := mismatch(magnitudes, absent, str(self._checkpoint)):
            raise CheckpointError(f"{problem} elastic.load_weights() returns the other weights.")
        return rebuilt | saved

    def _rebuilt(self) -> dict[str, Any]:
        """The initial weights, made as a worker makes them, for those that were left out."""
        import torch

        from elastic.state.loading import initialize
        from elastic.task import method_of
        from elastic.util.seeds import seed_all, unchanged_generators
        from elastic.worker.materialize import Blueprint

        task = copy.deepcopy(self._task)
        run = self._config.run
        cpu = torch.device("cpu")
        with unchanged_generators():
            seed_all(run.seed, "setup")
            task.setup(cpu)
            for method in ("dataset", "eval_dataset", "model"):
                seed_all(run.seed, method)
                model = method_of(task, method)()
            if blueprint := Blueprint.of(model):
                blueprint.materialize(model, cpu, run.seed)
        if run.init_from:
            initialize(model, run.init_from)
        return dict(model.cpu().state_dict())
