"""Taking checkpoints out of `best/`, where `KeepBest` puts them."""

import json
import math
from collections.abc import Iterable

from elastic.events import Event
from elastic.rundir import checkpoints
from elastic.rundir.disputes import disputes
from elastic.rundir.storage import Folder


def drop_after(run: Folder, step: int, saved_before: float = math.inf) -> None:
    """Delete those of later steps, as far as they were saved before that Unix time."""
    kept = run / "best" / "checkpoints"
    for name in checkpoints.names(kept):
        if name.step > step and _saved_at(kept / str(name)) < saved_before:
            checkpoints.delete(kept, name)


def drop_undone(run: Folder, events: Iterable[Event]) -> None:
    """Delete those of steps that a verdict has undone, should `KeepBest` not have heard of it."""
    for dispute in disputes(events):
        if rollback := dispute.rollback:
            drop_after(run, rollback.step, rollback.time)


def _saved_at(checkpoint: Folder) -> float:
    try:
        return float(json.loads(checkpoint.read(checkpoints.MANIFEST))["time"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return math.inf  # nothing loads it, and its weights may be of use
