"""`validation_step` as a Task's loss, and the end of a validation on all of its batches."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from elastic import Loss, TaskError
from elastic.adapters.lightning import logs
from elastic.adapters.lightning.attached import Attached
from elastic.adapters.lightning.collected import Collected, lending, spelled
from elastic.adapters.lightning.epochs import EpochState
from elastic.adapters.lightning.library import checksums, overrides, own_generators
from elastic.adapters.lightning.loaders import Slot
from elastic.adapters.lightning.logs import Entry, Recording
from elastic.adapters.lightning.packing import pack, unpack

RECORDS = "lightning_records"


def start(attached: Attached, seed: int) -> list[Entry]:
    """Call `on_validation_epoch_start`, as each worker does before its first batch."""
    module = attached.module
    no_autocast = torch.autocast(attached.device.type, enabled=False)
    with own_generators(seed), no_autocast, _eval_mode(module):
        return _run_read_only(attached, "on_validation_epoch_start")


def _run_read_only(attached: Attached, hook: str) -> list[Entry]:
    """A worker that is lost or joins could not follow a change that a validation makes."""
    module = attached.module
    if not overrides(module, hook):
        return []
    weights = checksums(module.parameters())
    rates = _rates(attached)
    entries = attached.run(hook)
    if checksums(module.parameters()) != weights:
        raise TaskError(
            f"{hook} changes the weights, which a worker that is lost or joins could not follow. "
            "To score an average of the weights, keep it in a submodule, and call that in "
            "validation_step."
        )
    if _rates(attached) != rates:
        raise TaskError(
            f"{hook} changes the learning rate, which a worker that is lost or joins could not "
            'follow. Return a scheduler from configure_optimizers, with a "monitor".'
        )
    return entries


def _rates(attached: Attached) -> list[float]:
    groups = (group for each in attached.trainer.optimizers for group in each.param_groups)
    return [float(group.get("lr") or 0) for group in groups]


def validation_loss(attached: Attached, slots: list[Slot], loaders: int) -> Loss:
    """Each slot has one collated batch of a loader. A micro-batch may have none."""
    records = []
    total = torch.zeros((), dtype=torch.float64, device=attached.device)
    weight = 0
    for slot in slots:
        indices = (slot.batch_idx, slot.loader)[: 1 + (loaders > 1)]
        suffix = f"/dataloader_idx_{slot.loader}" if loaders > 1 else ""
        batch = attached.transferred(slot.samples, slot.loader)
        before, step, after = (
            Recording(hook, batch, slot.size, suffix)
            for hook in ("on_validation_batch_start", "validation_step", "on_validation_batch_end")
        )
        collected = Collected()
        with lending(attached.module, collected):
            attached.call(before, batch, *indices)
            returned = attached.step(step, *indices)
            attached.call(after, returned, batch, *indices)
        entries = before.entries + step.entries + after.entries
        records.append(pack((entries, collected.metrics, collected.lists), attached.device))
        if (loss := _loss_of(returned, step)) is not None:
            total += loss * slot.size
            weight += slot.size
    return Loss(total / weight if weight else None, weight, outputs={RECORDS: records})


def _loss_of(returned: Any, step: Recording) -> Any:
    """For `eval_loss`: what is logged as val_loss or loss, or else a returned scalar."""
    logged = {each["name"].removesuffix(step.suffix): each.get("value") for each in step.entries}
    if isinstance(returned, Mapping):
        returned = returned.get("val_loss", returned.get("loss"))
    for value in (logged.get("val_loss"), logged.get("loss"), returned):
        if isinstance(value, float):
            return value
        if isinstance(value, torch.Tensor) and value.numel() == 1 and value.is_floating_point():
            return value.detach().double().reshape(())
    return None


def end(
    attached: Attached, epochs: EpochState, started: list[Entry], records: list[Any]
) -> dict[str, float]:
    """Call `on_validation_epoch_end` as if this worker had run every batch. Returns the logs."""
    module = attached.module
    totals = logs.accumulate({}, started)
    collected = Collected()
    for outline, words in records:
        entries, metrics, lists = unpack(outline, words, attached.device)
        logs.accumulate(totals, entries)
        collected.add(Collected(metrics, lists))
    training = epochs.for_validation()
    collected.metrics = training.metrics | collected.metrics
    collected.lists = training.lists | collected.lists
    lasting = training.lists.keys() & epochs.collected.lists.keys()

    position = attached.position
    logged = position.logged
    position.logged = lambda: logged() | logs.values(module, totals)
    try:
        with _eval_mode(module), lending(module, collected, takes_new=False):
            logs.accumulate(totals, _run_read_only(attached, "on_validation_epoch_end"))
            values = logs.values(module, totals)
            logs.reset_logged_metrics(module, totals)
    finally:
        position.logged = logged
    position.of_validation = dict.fromkeys(values, False) | position.of_validation
    for path in lasting - collected.lists.keys():
        raise TaskError(
            f"on_validation_epoch_end clears {spelled(path)}, which training fills, and a "
            "validation cannot change the training state. Clear it in on_train_epoch_end."
        )
    return values


def monitored(
    monitor: str, strict: bool, values: dict[str, float], training: dict[str, float]
) -> float:
    """The value for a plateau's column. NaN if a scheduler that is not `strict` has none."""
    own = values.get(monitor, values.get(monitor.removesuffix("_epoch")))
    if own is not None and monitor in training:
        raise TaskError(
            f"A scheduler monitors {monitor!r}, which both training and validation log. Give "
            "them different names."
        )
    if (value := training.get(monitor, own)) is None and strict:
        raise TaskError(
            f"A scheduler monitors {monitor!r}, which is not logged. These are: "
            f"{', '.join([*values, *training]) or 'none'}."
        )
    return math.nan if value is None else value


@contextlib.contextmanager
def _eval_mode(module: Any) -> Iterator[None]:
    modes = [(each, each.training) for each in module.modules()]
    for each, _ in modes:
        each.training = False
    try:
        yield
    finally:
        for each, training in modes:
            each.training = training
