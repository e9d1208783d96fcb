"""Filling in a worker's ballot, with one wait for the device.

All that the ballot needs is queued behind the reduction, and copied to the host as one tensor.
"""

import math
from collections.abc import Iterator

import torch

from elastic.comm.generation import GenerationGroups
from elastic.state.readback import Readback
from elastic.step.clip import chunk_norms, read_norm
from elastic.step.context import StepContext
from elastic.step.loss_stats import Attempt
from elastic.step.sums import SumsBySubtree
from elastic.step.vote import Ballot, BoundaryRequest

NORMS_AHEAD = 128
"""So many norms may be queued behind a reduction. Work that piles up behind a stuck one fills the
driver's queue, and may then block the abort. A worker with more chunks waits twice."""


def fill_in(
    context: StepContext, groups: GenerationGroups, attempt: Attempt
) -> tuple[Ballot, list[torch.Tensor]]:
    """The ballot without its timings and requests, and the bytes of its patches.

    Call it once the reduction is queued. It returns when that has truly ended, or raises
    `GroupBroken`.
    """
    order = context.config.train.clip_norm_type
    chunks = context.gradients.totals()[groups.rank :: groups.size]  # the replicas take turns
    if len(chunks) > NORMS_AHEAD and groups.size > 1:
        groups.data.confirm()
    pending = chunk_norms([chunk for chunk, _ in chunks], order)
    speaks = context.mesh.tensor_rank == 0
    sums = attempt.sums.by_subtree() if speaks else {}
    readback = Readback([*pending, *_to_read(attempt, sums)], context.mesh.device)
    groups.data.confirm()
    readback.wait()

    # A chunk that a sibling counts is reported only if it is not finite here.
    norms = [
        value
        for norm, (chunk, counted) in zip(pending, chunks, strict=True)
        if not math.isfinite(value := read_norm(readback.of(norm), chunk, order)) or counted
    ]
    losses = {index: loss.on_host(readback).read() for index, loss in attempt.losses.items()}
    weightless = {index for index, stats in losses.items() if not stats.weight}
    used = stepping = 0
    for index in attempt.used.keys() - weightless:
        used |= attempt.used[index]
    for index in losses.keys() - weightless:
        stepping |= attempt.losses[index].stepping
    draft = attempt.buffers if attempt.buffers and losses[0].weight else None
    changes = draft.changes(readback) if draft else {}
    patches = draft.patches(readback) if draft else {}
    ballot = Ballot.blank(BoundaryRequest())._replace(
        losses=losses if speaks else {},
        used=used,
        stepping=stepping,
        sums={
            # Copies, since a pickled view takes all the memory that it is part of.
            subtree: {name: readback.of(each).to("cpu", copy=True) for name, each in own.items()}
            for subtree, own in sums.items()
        },
        norms=norms,
        buffers=changes if attempt.buffers else None,
        patches=tuple(patches),
        redo=context.gradients.arrived_twice,
    )
    return ballot, list(patches.values())


def _to_read(attempt: Attempt, sums: SumsBySubtree) -> Iterator[object]:
    for loss in attempt.losses.values():
        yield from loss.to_read()
    for own in sums.values():
        yield from own.values()
    if attempt.buffers:
        yield from attempt.buffers.to_read()
