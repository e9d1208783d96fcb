"""What a worker has built, in digests that the coordinator compares with others'."""

import contextlib
from typing import Any

from elastic.data.datasets import is_shards
from elastic.data.records import fetch
from elastic.data.source import MicroBatchId
from elastic.step.context import StepContext
from elastic.step.hidden.cells import Cell
from elastic.step.hidden.comparison import Findings
from elastic.step.hidden.fingerprint import fingerprint
from elastic.step.hidden.inventory import DATA_ROOTS, Inventory
from elastic.step.hidden.rehearsal import read, undone, write
from elastic.step.hidden.roots import as_it_is
from elastic.step.hidden.weights import parameter_digests
from elastic.util.seeds import seed_all

_SAMPLES = 8
_TENSORS = 64


def data_digests(
    context: StepContext, findings: Findings, seed: int | None = None
) -> dict[str, str]:
    """Of a few samples from all over each dataset. Manifests store them, so the choice is fixed."""
    source = context.source
    now = as_it_is(context, with_training_state=False)

    left: dict[Cell, Any] = {}
    names = {id(each.dataset): name for name, each in source.eval_sets.items()}

    def digest(dataset: Any, indices: list[int]) -> str:
        with undone(context, now, ()):
            source.announce(1, rehearsal=True, dataset=names.get(id(dataset)))
            seed_all(context.config.run.seed if seed is None else seed, "check")
            samples = fingerprint(fetch(dataset, indices))
            left.update(read(now.changed()))
            return samples

    training, evaluation = DATA_ROOTS
    datasets = [(training, each.dataset) for each in source.indexed]
    datasets += [(evaluation, each.dataset) for each in source.eval_sets.values()]
    digests = {}
    if read_in_order := source.sampler.end(1).digests:
        digests[training] = fingerprint(read_in_order)
    for name, dataset in datasets:
        if is_shards(dataset):  # each of its samples would cost a download
            continue
        last = len(dataset) - 1
        indices = sorted({last * part // (_SAMPLES - 1) for part in range(_SAMPLES)})
        with contextlib.suppress(Exception):  # left for the step that has that sample
            first = digest(dataset, [0])
            try:
                again = digest(dataset, [0])
            except Exception:  # the first load did what cannot be done twice, such as make a folder
                write(left)
                findings.set_aside(left)
                now = as_it_is(context, with_training_state=False)
                raise
            if first == again:  # else it may just hold the time
                digests[name] = digests.get(name, "") + digest(dataset, indices)
    return digests


def eval_batch_varies(context: StepContext) -> bool:
    """Whether two loads in a row differ. Loader processes would keep that from their worker."""
    source = context.source
    for name in source.eval_sets:
        batch_id = MicroBatchId(1, 0, training=False, dataset=name)
        now = as_it_is(context, with_training_state=False)
        with undone(context, now, ()), contextlib.suppress(Exception):
            source.announce(1, training=False, rehearsal=True, dataset=name)
            if fingerprint(source.load(batch_id)) != fingerprint(source.load(batch_id)):
                return True
    return False


def model_digests(context: StepContext, built: Inventory) -> dict[str, str]:
    """Of the weights and buffers, and by name of the first tensors outside the training state."""
    weights = [parameter_digests(context), context.state.buffers.live()]
    cells = [cell for cell in built.cells if cell.address and not cell.path.startswith(DATA_ROOTS)]
    others = {f"tensor {cell}": fingerprint(cell.noted.values) for cell in cells[:_TENSORS]}
    return others | {"weights": fingerprint(weights)}
