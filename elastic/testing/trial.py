"""A short run of a Task that goes through all that a cluster would put it through."""

import contextlib
import tempfile
from concurrent.futures import Future
from dataclasses import replace

from elastic.config import Config, ConfigSource, load_config
from elastic.coordinator.admission import content_differs
from elastic.driver import preflight
from elastic.errors import CheckpointError, ElasticError, TaskError
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from elastic.state.optimizers import EVERY
from elastic.state.saving import Files, Saver
from elastic.state.snapshot import capture, digest
from elastic.step.evaluate import evaluate
from elastic.step.hidden.search import HiddenStateSearch, start_search
from elastic.task import Task
from elastic.worker.solo import Solo, open_solo
from elastic.worker.summary import summarize

_STEPS = 4
_MICRO_BATCHES = 4
_EVAL_SAMPLES = 64
_INTERVALS = ("epoch", "eval")
"""The trial is too short to see these end, so it checks their schedules' metrics by itself."""


def check(task: Task, config: ConfigSource) -> None:
    """Raise `TaskError` for anything in `task` that would make results depend on the cluster.

    It takes a few short steps on a copy of the Task, evaluates a few samples, saves, and repeats
    the last step on a second copy that has loaded the save. The run's folder is not touched.
    """
    preflight.pickled(preflight.checked_task(task))
    shortened = _shortened(load_config(config))
    try:
        with tempfile.TemporaryDirectory(prefix="elastic-check-") as path:
            _try(task, shortened, Folder.at(path))
    except ElasticError:
        raise
    except Exception as error:
        raise TaskError(f"The Task raised {type(error).__name__}: {error}") from error


def _shortened(config: Config) -> Config:
    train = config.train
    size = min(train.global_batch_size, _MICRO_BATCHES * train.micro_batch_size)
    return replace(config, train=replace(train, global_batch_size=size, skip_steps=[]))


def _try(task: Task, config: Config, checkpoint: Folder) -> None:
    with open_solo(task, config) as solo:
        search = start_search(solo.context)
        built = summarize(solo.context, hardware="")
        rows = []
        for step in range(1, _STEPS):
            solo.context.prepare_next_step()
            if solo.context.source.ends_after(step):
                break
            rows.append(solo.step().row)
            search.before_step(always=True)
        schedules = solo.context.state.optimizers.schedules
        if rows:
            schedules.require_metrics(schedules.due(EVERY, _INTERVALS), rows[-1])
        _evaluate(solo)
        search.before_step()
        _refuse(search)
        _save(solo, checkpoint)
        expected = _states_around_a_step(solo)
        rounds = search.findings.rounds
    del solo, search  # the first model goes before the second comes

    with open_solo(task, config) as solo:
        start_search(solo.context)
        again = summarize(solo.context, hardware="")
        differing = [key for key, _ in built.shape.items() ^ again.shape.items()]
        if differing:
            raise TaskError(
                f"{min(differing)} differs when the Task is built again. A Task must build the "
                "same model and data on every worker."
            )
        if problem := content_differs(again.digests, built.digests):
            raise TaskError(f"{problem}.")
        if again.digests.get("weights") != built.digests.get("weights"):
            raise TaskError(
                "model() gives other weights when the Task is built again, so run.seed does not "
                "decide the run. Draw them from the global generators, which the trainer seeds."
            )
        solo.restore(checkpoint)
        loaded, stepped = _states_around_a_step(solo)
    if loaded != expected[0]:
        raise TaskError(
            "The training state differs after a save and a load. Some state_dict() of the model, "
            "an optimizer or a scheduler holds what its load_state_dict() does not restore."
        )
    if stepped != expected[1] and not rounds:
        raise TaskError(
            "A step gives other weights after a save and a load. The Task reads something that is "
            "neither in a state_dict() nor the same in each build, such as a library's own state."
        )


def _refuse(search: HiddenStateSearch) -> None:
    if search.findings.all:
        raise TaskError("\n\n".join(f"{finding}." for finding in search.findings.all))


def _evaluate(solo: Solo) -> None:
    source = solo.context.source
    whole = source.eval_sets
    source.eval_sets = {name: each.sample(_EVAL_SAMPLES) for name, each in whole.items()}
    scored = None
    if any(source.eval_sets[name] is not each for name, each in whole.items()):
        with contextlib.suppress(Exception):  # eval_metrics() may need every sample, in order
            scored = evaluate(solo.context, solo.groups)
    source.eval_sets = whole
    solo.context.scores = {}
    if whole and (scored := scored or evaluate(solo.context, solo.groups)):
        schedules = solo.context.state.optimizers.schedules
        schedules.note_evaluation(scored.columns, _INTERVALS)


def _save(solo: Solo, checkpoint: Folder) -> None:
    state = solo.context.state
    written: Future[tuple[Files, str]] = Future()
    Saver(state.mesh.device).start(
        capture(state),
        {},
        checkpoint,
        state.mesh,
        done=lambda files, failure, _: written.set_result((files, failure)),
        last=True,
    )
    files, failure = written.result()
    if failure:
        raise CheckpointError(f"Cannot save the training state to {checkpoint}: {failure}")
    checkpoints.write_manifest(checkpoint, {"step": state.step, "files": files})


def _states_around_a_step(solo: Solo) -> tuple[str, str]:
    before = digest(capture(solo.context.state))
    solo.step()
    return before, digest(capture(solo.context.state))
