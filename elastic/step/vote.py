"""The one small exchange that ends a step, and what it decides."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from elastic.state.buffers import Changes
from elastic.state.patches import Patch
from elastic.step.checks import Check, CheckOutcome, compare
from elastic.step.clip import total_norm
from elastic.step.loss_stats import LossStats, mean
from elastic.step.sums import Sums, SumsBySubtree, total_sums


class BoundaryRequest(NamedTuple):
    """What a worker would like to happen at the next step boundary. It binds all members."""

    pause: bool = False
    stop: bool = False
    hold: bool = False
    """The driver's callbacks have yet to see the last evaluation."""
    save: int = 0
    """The number of the coordinator's open request for a checkpoint."""
    audit: bool = False
    """The worker has found hidden state that may make the replicas drift apart."""

    @staticmethod
    def of_all(requests: Iterable["BoundaryRequest"]) -> "BoundaryRequest":
        return BoundaryRequest(*map(max, zip(*requests, strict=True)))


class Ballot(NamedTuple):
    """What one worker knows of a step, once its gradient is reduced."""

    losses: dict[int, LossStats]
    """The losses of its micro-batches, by index."""
    used: int
    """The bits of the parameters that got a gradient."""
    stepping: int
    """The bits of the optimizers that got a loss."""
    sums: SumsBySubtree
    """Its micro-batches' `Loss.sums`."""
    norms: list[float]
    """The norms of its chunks of the reduced gradient, still scaled and weighted."""
    buffers: Changes | None
    """The small buffers that micro-batch 0 changed, if this worker ran it."""
    patches: tuple[Patch, ...]
    """The large ones. Their bytes follow the vote, on the data group."""
    data: dict[str, str]
    """Digests of what it has read, by source. Data with an index has none."""
    redo: bool
    """Its sums are void: see `GradientAccumulator.arrived_twice`."""
    compute_s: float
    step_s: float
    time: float
    request: BoundaryRequest
    check: Check | None = None
    """On a verified step."""

    @staticmethod
    def blank(request: BoundaryRequest) -> "Ballot":
        """With nothing computed, as in one of `train.skip_steps`."""
        return Ballot(
            losses={},
            used=0,
            stepping=0,
            sums={},
            norms=[],
            buffers=None,
            patches=(),
            data={},
            redo=False,
            compute_s=0.0,
            step_s=0.0,
            time=time.time(),
            request=request,
        )


@dataclass(frozen=True)
class Verdict:
    """All that a worker needs, beside what it holds, to finish the step."""

    generation: int
    step: int
    workers: int
    stats: LossStats
    norm: float
    """The norm of the unscaled mean gradient. It is not finite after an overflow anywhere."""
    used: int
    stepping: int
    sums: Sums
    buffers: list[Changes]
    """The changed small buffers, by tensor rank."""
    patches: list[tuple[Patch, ...]]
    """The changed large buffers, by tensor rank."""
    buffers_from: int
    """The replica that ran micro-batch 0."""
    disputed: str
    """A source from which the workers have read different records, or ""."""
    redo: bool
    compute_s: list[float]
    """Each replica's time for its micro-batches."""
    step_s: float
    time: float
    request: BoundaryRequest
    check: CheckOutcome | None

    @property
    def overflow(self) -> bool:
        return not math.isfinite(self.norm)

    @property
    def skipped(self) -> bool:
        return self.overflow or self.stats.weight == 0


def count_ballots(
    replicas: list[list[Ballot]], *, generation: int, step: int, loss_scale: float, norm_type: float
) -> Verdict:
    """Every member counts the same ballots, in the same order, to the same verdict."""
    ballots = [ballot for replica in replicas for ballot in replica]
    losses: dict[int, LossStats] = {}
    used = stepping = 0
    for ballot in ballots:
        losses |= ballot.losses
        used |= ballot.used
        stepping |= ballot.stepping
    stats = mean(losses[index] for index in sorted(losses))
    norm = total_norm([norm for ballot in ballots for norm in ballot.norms], norm_type)
    checks = [ballot.check for ballot in ballots if ballot.check]
    return Verdict(
        generation=generation,
        step=step,
        workers=len(ballots),
        stats=stats,
        norm=norm / loss_scale / stats.weight if stats.weight else 0.0,
        used=used,
        stepping=stepping,
        sums=total_sums([[ballot.sums for ballot in replica] for replica in replicas]),
        buffers=[ballot.buffers for ballot in ballots if ballot.buffers is not None],
        patches=[ballot.patches for ballot in ballots if ballot.buffers is not None],
        buffers_from=next((r for r, own in enumerate(replicas) if own[0].buffers is not None), 0),
        disputed=_disputed([ballot.data for ballot in ballots]),
        redo=any(ballot.redo for ballot in ballots),
        compute_s=[max(ballot.compute_s for ballot in replica) for replica in replicas],
        step_s=min(ballot.step_s for ballot in ballots),
        time=ballots[0].time,
        request=BoundaryRequest.of_all(ballot.request for ballot in ballots),
        check=compare(checks) if checks else None,
    )


def _disputed(digests: list[dict[str, str]]) -> str:
    first = digests[0]
    return next((name for name in first for each in digests if each.get(name) != first[name]), "")
