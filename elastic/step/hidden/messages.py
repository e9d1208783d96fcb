"""What a finding says: which state is hidden, what depends on it, and what to do."""

from collections.abc import Sequence

from elastic.step.hidden.cells import Cell
from elastic.step.hidden.inventory import DATA_ROOTS
from elastic.step.hidden.rehearsal import BATCH, UPDATE

_NAMED = 4
_SEEDED = (
    "Draw random numbers from the global generators of torch, NumPy or `random`, which the trainer "
    "seeds"
)
_BY_INDEX = f"Let each sample follow from its index alone. {_SEEDED}"
_OUTPUTS = (
    "Return what the metric needs in Loss.outputs, and compute it from those in eval_metrics()"
)


def depends_on(cells: Sequence[Cell], results: Sequence[str]) -> str:
    """`results` are the names of those that differ. With no `cells`, a snapshot is at fault."""
    what = results[0]
    if not cells:
        return (
            f"Saving and loading the training state changes {what}, so the result depends on the "
            "cluster. Some load_state_dict() of the model, an optimizer or a scheduler does not "
            "restore all that the object needs"
        )
    return (
        f"Hidden state: {what} depends on {_listed(cells)}, which changes during the run and is "
        "not part of the training state. Each worker has its own, and one that joins or resumes "
        f"starts anew, so the result depends on the cluster. {_advice(cells[0], what)}"
    )


def unrepeatable(result: str, dataset: object, hints: Sequence[str]) -> str:
    """`dataset` is None unless it gave another batch."""
    hint = f", perhaps {' or '.join(hints[:_NAMED])}" if hints else ""
    if dataset is None:
        cause = f"{result} comes out differently"
        advice = f"Keep state in the model's parameters and buffers. {_SEEDED}"
    else:
        cause = f"dataset() ({type(dataset).__name__}) or collate() gives another batch"
        advice = _BY_INDEX
    return (
        f"Hidden state: {cause} when a micro-batch runs again with the same seed. So it reads "
        f"something outside the training state{hint}, and the result depends on the cluster. "
        f"{advice}"
    )


LEFT_BY_EMBED = (
    "joint_loss() reads what embed() has left on the Task, on the model or in a buffer. That is of "
    "whichever micro-batch a worker ran last, so the gradient is wrong, and may depend on the "
    "cluster. Return it from embed() with the embeddings"
)


def left_in_another_mode(module: str) -> str:
    return (
        f"loss() leaves {module} in another mode, which changes the next micro-batch on the same "
        "worker, so the result depends on the cluster. Switch it back before loss() returns, or "
        "set modes in after_update()"
    )


def too_large(cell: Cell) -> str:
    return (
        f"Hidden state: {cell} changes during the run, and is not part of the training state. "
        "It is too large for a test of whether it matters. Unless it is a mere cache, the result "
        f"depends on the cluster. {_advice(cell, '')}"
    )


def _listed(cells: Sequence[Cell]) -> str:
    more = f" or {len(cells) - _NAMED} more" if len(cells) > _NAMED else ""
    return " or ".join(map(str, cells[:_NAMED])) + more


def _advice(cell: Cell, what: str) -> str:
    if cell.path.startswith(DATA_ROOTS) or what == BATCH:
        return _BY_INDEX
    if what.startswith("eval_metrics"):
        return _OUTPUTS
    if "metric" in what:
        return "Give Loss.metrics this micro-batch's own value, which the trainer averages"
    if cell.path.startswith(("optimizer", "scheduler")):
        return "Add it to that object's state_dict() and load_state_dict()"
    if isinstance(cell.noted, bytes):  # a generator's state
        return _SEEDED
    if what == UPDATE:
        return (
            "If loss() counts in it, return the count in Loss.sums, and read self.progress.sums in "
            "after_update(). Otherwise keep it in the model, in a persistent buffer"
        )
    return "Keep it in the model, in a persistent buffer, or compute it from self.progress.step"
