"""`training_step` as a Task's loss, and what its micro-batches leave for `after_update`."""

import json
import operator
from collections.abc import Mapping
from typing import Any

import torch

from elastic import Loss, TaskError
from elastic.adapters.lightning.attached import Attached
from elastic.adapters.lightning.collected import Collected, lending, spelled
from elastic.adapters.lightning.epochs import EpochState, as_json
from elastic.adapters.lightning.logs import Entry, Recording
from elastic.adapters.lightning.packing import pack, unpack


class _Outputs(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise TaskError(
            f"on_train_batch_end reads outputs[{key!r}], and under from_lightning it gets only "
            "the step's loss. Move that code into training_step."
        )


def training_loss(attached: Attached, epochs: EpochState, batch: Any, samples: int) -> Loss:
    # Each micro-batch has a seed of its own, whichever worker runs it. As part of a key in
    # Loss.sums, it keeps this one's record from being added to the others'.
    seed = torch.initial_seed()
    batch_idx = epochs.batch_idx(attached.position.now().step)
    recording = Recording("training_step", attached.transferred(batch, 0), samples)
    earlier = epochs.collected.lists
    collected = Collected(lists=dict(earlier))
    with (
        attached.counters.watching(),
        lending(attached.module, collected),
        attached.expecting_forward(),
    ):
        loss = attached.as_forward(lambda: _loss_of(attached.step(recording, batch_idx)))
    for path, items in earlier.items():
        now = collected.lists.get(path, [])
        if len(now) < len(items) or not all(map(operator.is_, items, now)):
            raise TaskError(
                f"training_step changes or removes items of {spelled(path)}, and the workers can "
                "share only what it appends. Clear the list in on_train_batch_end or "
                "on_train_epoch_end, or keep a queue in a buffer."
            )
        collected.lists[path] = now[len(items) :]
    record = recording.entries, collected.metrics, collected.lists, loss, samples
    outline, words = pack(record, attached.device)
    sums = {f"{seed:020} {as_json(outline)}": words}
    return Loss([None] if loss is None else loss, sums=sums)


def _loss_of(returned: Any) -> torch.Tensor | None:
    if returned is None or isinstance(returned, torch.Tensor):
        return returned
    if isinstance(returned, Mapping) and "loss" in returned:
        return returned["loss"]
    raise TaskError(
        f"training_step returned a {type(returned).__name__} without a loss. Return a tensor, a "
        'dict with the key "loss", or None.'
    )


def step_records(
    sums: Mapping[str, torch.Tensor], device: torch.device
) -> tuple[list[Entry], Collected, dict[str, Any]]:
    """What all of a step's micro-batches have logged and collected, and the step's outputs."""
    entries: list[Entry] = []
    collected = Collected()
    total = torch.zeros((), device=device)
    count = 0
    for key in sorted(sums):
        outline = json.loads(key.partition(" ")[2])
        own, metrics, lists, loss, samples = unpack(outline, sums[key], device)
        entries += own
        collected.add(Collected(metrics, lists))
        total += 0 if loss is None else loss.reshape(()) * samples
        count += samples
    return entries, collected, _Outputs(loss=total / count)
