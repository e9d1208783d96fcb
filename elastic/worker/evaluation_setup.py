"""Setting a worker up for an evaluation alone: its data, and a model with the saved weights.

Every replica reads the weights itself as it is built, so no state passes between workers.
"""

import contextlib
import json
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError

from elastic.data.host import Host
from elastic.data.sampler import Sampler, StepSampler, steps_per_epoch
from elastic.data.source import Source
from elastic.errors import CheckpointError, ConfigError, TaskError
from elastic.protocol.worker import WorkerSpec
from elastic.rundir import throw_away
from elastic.rundir.storage import Folder
from elastic.state.codec import decode
from elastic.state.loading import load_into, restore, restore_model
from elastic.step.context import StepContext
from elastic.step.hidden.digests import data_digests
from elastic.step.hidden.search import HiddenStateSearch
from elastic.task import Task, set_progress
from elastic.util.credentials import without_credentials
from elastic.worker.summary import summarize

_WAY_OUT = "Evaluate with the model that was trained."
_OF_A_FILE = f"{_WAY_OUT} After checkpoint.exclude, give the checkpoint's folder."


class EvaluationSource(Source):
    """Opens the data as the checkpoint's run did, and shows the Task that run's progress."""

    def __init__(self, task: Task, spec: WorkerSpec, host: Host) -> None:
        config = spec.config
        as_trained = replace(config, run=replace(config.run, seed=spec.build_seed))
        self._progress: dict[str, Any] = {}
        super().__init__(task, as_trained, spec.fit_id, host)
        if spec.evaluation and (manifest := spec.evaluation.manifest):
            with contextlib.suppress(OSError):  # a worker that lacks the folder is refused next
                self._progress = _saved_progress(_weights(spec), manifest, self.sampler)
        self._seed = config.run.seed
        if not self.eval_sets:
            raise TaskError(
                "eval_dataset() returned no samples to score, so there is nothing to evaluate. "
                "A recipe needs an eval_fraction above 0."
            )

    def announce(self, step: int, *args: Any, **kwargs: Any) -> None:
        super().announce(step, *args, **kwargs)
        if not self._task.progress.training:
            set_progress(self._task, replace(self._task.progress, **self._progress))


def load_for_evaluation(context: StepContext, spec: WorkerSpec) -> None:
    """Give a newly built model its weights. Siblings call it together."""
    assert spec.evaluation
    state = context.state
    weights = _weights(spec)
    manifest = spec.evaluation.manifest
    for optimizer in state.optimizers.family:
        optimizer.state.clear()  # else a schedule-free one would move the weights again
    try:
        if manifest:
            _load_checkpoint(context, weights, manifest)
        else:
            files = [spec.evaluation.file or ""]
            loaded = load_into(state.model, weights, files, "evaluate()", check_ties=True)
            _require_all(context, loaded, weights, _OF_A_FILE)
    except (OSError, SafetensorError) as error:
        raise CheckpointError(without_credentials(f"Cannot read {weights}: {error}")) from None
    state.refresh_copies()
    # It rehearses no step, but compares the workers' samples, and watches `eval_metrics`.
    search = context.search = HiddenStateSearch(context)
    search.digests = data_digests(context, search.findings, spec.build_seed)
    if manifest and _streams_otherwise(context, manifest):
        search.digests.pop("dataset()", None)


def _streams_otherwise(context: StepContext, manifest: dict[str, Any]) -> bool:
    """A stream's digest is of its first global batch, so the run's is then of other samples."""
    train = context.config.train
    keys = ("global_batch_size", "shuffle", "drop_last")
    differs = any(manifest["settings"][f"train.{key}"] != getattr(train, key) for key in keys)
    return differs and bool(context.source.sampler.end(1).digests)


def _weights(spec: WorkerSpec) -> Folder:
    """The driver's copy, which errors name by its origin."""
    assert spec.evaluation
    return replace(Folder.at(spec.folder) / throw_away.WEIGHTS, location=spec.evaluation.origin)


def _entry(checkpoint: Folder, name: str) -> Any:
    """A part of the saved state, without its tensors."""
    return decode(json.loads(checkpoint.read("state.json")).get(name), lambda _: torch.empty(0))


def _saved_progress(
    checkpoint: Folder, manifest: dict[str, Any], sampler: StepSampler
) -> dict[str, Any]:
    """Fields of `Progress`. An older checkpoint does not record them, so its epoch is derived."""
    if progress := manifest.get("progress"):
        return dict(progress)
    if cursor := _entry(checkpoint, "cursor"):
        return {"epoch": cursor["epoch"]}
    if not isinstance(sampler, Sampler):
        return {}
    then = [manifest["settings"][f"train.{key}"] for key in ("global_batch_size", "drop_last")]
    steps = steps_per_epoch(sampler.size, *then) or 1
    return {"epoch": max(0, manifest["step"] - 1) // steps, "steps_per_epoch": steps}


def _load_checkpoint(context: StepContext, checkpoint: Folder, manifest: dict[str, Any]) -> None:
    saved = _entry(checkpoint, "model")
    live = context.state.model.state_dict()
    if unknown := [key for key in saved if key not in live]:
        raise ConfigError(
            f"{checkpoint} has {len(unknown)} weights that the model lacks, such as "
            f"{unknown[0]}. {_WAY_OUT}"
        )
    _require_all(context, saved, checkpoint, _WAY_OUT)
    is_whole = _sees_optimizers(context) and _has_same_training(context, manifest["shape"])
    (restore if is_whole else restore_model)(context.state, checkpoint, context.phases)


def _require_all(
    context: StepContext, loaded: Collection[str], weights: Folder, way_out: str
) -> None:
    if missing := [key for key in context.state.model.state_dict() if key not in loaded]:
        raise ConfigError(
            f"{weights} lacks {len(missing)} of the model's keys, such as {missing[0]}, which "
            f"would be scored untrained. {way_out}"
        )


def _sees_optimizers(context: StepContext) -> bool:
    """Whether `loss()` could read an optimizer or a scheduler. Else their state is left unread."""
    optimizers = context.state.optimizers
    ours = set(map(id, [*optimizers.family, *optimizers.schedulers, *optimizers.task_schedulers]))
    for value in [*vars(context.task).values(), *vars(context.state.model).values()]:
        held = value.values() if isinstance(value, dict) else value
        if not ours.isdisjoint(map(id, held if isinstance(value, list | tuple | dict) else [held])):
            return True
    return False


def _has_same_training(context: StepContext, saved: dict[str, str]) -> bool:
    built = summarize(context, hardware="").shape
    keys = {key for key in saved | built if not key.endswith("dataset()")}
    return all(saved.get(key) == built.get(key) for key in keys)
