"""What `Task.loss` returned, checked; and means of it over micro-batches."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from elastic.comm.shards import whole
from elastic.errors import TaskError
from elastic.protocol.records import EVALUATION_MARKS
from elastic.state.buffers import Draft
from elastic.state.optimizers import EVERY
from elastic.state.readback import Readback
from elastic.step.loss_weight import Number
from elastic.step.sums import PartialSums, Sums, checked_sums
from elastic.task import Loss

RESERVED = {"step", "epoch", "loss", "grad_norm", "lr", "skipped", "workers", "time"}
RESERVED.update(EVALUATION_MARKS)


class LossStats(NamedTuple):
    """The weight, loss and metrics of a micro-batch, or their mean over several."""

    weight: float
    loss: float
    metrics: dict[str, float]


class PendingLoss(NamedTuple):
    """A micro-batch's `Loss`, perhaps still on the device, where reading it would mean waiting."""

    weight: Number
    value: torch.Tensor | None
    """For the history. None for a part of a joint loss, which micro-batch 0 reports."""
    terms: list[torch.Tensor | None]
    """What backward starts from: one for all optimizers, or with `is_list` one for each."""
    is_list: bool
    stepping: int
    """The bits of the optimizers that have a term."""
    metrics: Mapping[str, Any]
    outputs: Mapping[str, Any] | None
    sums: Sums
    embeddings: Mapping[str | None, torch.Tensor] | None = None
    """A JointTask's, in a rehearsal."""

    def detached(self) -> "PendingLoss":
        return self._replace(terms=[], outputs=None, sums={})

    def to_read(self) -> list[Any]:
        """What the `Readback` for `on_host` must have. `read` refuses a larger metric."""
        metrics = self.metrics.values()
        numbers = (each for each in metrics if isinstance(each, torch.Tensor) and each.numel() == 1)
        return [self.weight, self.value, *numbers]

    def on_host(self, readback: Readback) -> "PendingLoss":
        return self._replace(
            weight=readback.of(self.weight),
            value=readback.of(self.value),
            metrics={name: readback.of(each) for name, each in self.metrics.items()},
        )

    def read(self) -> LossStats:
        assert self.value is not None
        return LossStats(
            _valid(float(self.weight)), self.value.item(), scalars(self.metrics, "Loss.metrics")
        )


@dataclass
class Attempt:
    """What a worker's micro-batches gave in one attempt at a step, beside their gradients."""

    losses: dict[int, PendingLoss] = field(default_factory=dict)
    used: dict[int, int] = field(default_factory=dict)
    """The bits of the parameters that each micro-batch gave a gradient."""
    buffers: Draft | None = None
    """The model's buffers as micro-batch 0 left them, if this worker ran it."""
    sums: PartialSums = field(default_factory=PartialSums)

    def only(self, micro_batches: set[int]) -> "Attempt":
        """Not for an attempt with `sums`, which cannot be taken apart."""
        return Attempt(
            {index: loss for index, loss in self.losses.items() if index in micro_batches},
            {index: self.used[index] for index in micro_batches},
            self.buffers if 0 in micro_batches else None,
        )


def checked_loss(
    returned: Any, samples: int, optimizers: int, training: bool, method: str = "loss()"
) -> PendingLoss:
    """`returned` is from the Task's `method`, and the Task has so many `optimizers`."""
    loss = returned if isinstance(returned, Loss) else Loss(_term(returned, method))
    for name in ("metrics", "outputs", "sums"):
        if not isinstance(getattr(loss, name), Mapping | None):
            raise TaskError(
                f"Loss.{name} must be a dict, not {type(getattr(loss, name)).__name__}."
            )
    is_list = isinstance(loss.value, list | tuple)
    terms: list[torch.Tensor | None]
    if isinstance(loss.value, list | tuple):
        if len(loss.value) != optimizers:
            raise TaskError(
                f"{method} returned a list of {len(loss.value)} losses, and optimizer() has made "
                f"{optimizers}. Give one loss, or None, for each optimizer, in their order."
            )
        terms = [None if each is None else _term(each, method) for each in loss.value]
        given = [term.detach().double().reshape(()) for term in terms if term is not None]
        value = sum(given, torch.zeros((), dtype=torch.float64))
    else:
        only_predicts = loss.value is None and not training
        term = torch.tensor(math.nan) if only_predicts else _term(loss.value, method)
        terms = [term]
        value = term.detach()
    present = sum(1 << index for index, term in enumerate(terms) if term is not None)
    return PendingLoss(
        weight=_weight(samples if loss.weight is None else loss.weight),
        value=value,
        terms=terms,
        is_list=is_list,
        stepping=present if is_list else EVERY,
        metrics={
            name: number.detach() if isinstance(number, torch.Tensor) else number
            for name, number in (loss.metrics or {}).items()
        },
        outputs=loss.outputs,
        sums=checked_sums(loss.sums or {}) if training else {},
    )


def _term(value: Any, method: str) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        what = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TaskError(
            f"{method} returned {what}. Return a floating-point scalar Tensor, or "
            "elastic.Loss(value, weight, metrics) around one, or around a list with one for each "
            "optimizer."
        )
    if value.numel() != 1:
        raise TaskError(
            f"{method} returned a tensor of shape {tuple(value.shape)}, not a scalar. "
            "Return the mean over the batch: loss.mean()."
        )
    return whole(value)


def _weight(weight: Any) -> Number:
    if isinstance(weight, torch.Tensor) and not weight.is_cpu and weight.numel() == 1:
        return whole(weight.detach()).reshape(())
    return _valid(_scalar(weight, "Loss.weight"))


def _valid(weight: float) -> float:
    if not 0 <= weight < math.inf:
        raise TaskError(
            f"Loss.weight is {weight}. It counts the items that the mean is over, "
            "so it must be finite and not negative."
        )
    return weight


def _scalar(value: Any, what: str) -> float:
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        is_texts = isinstance(value, str | list | tuple) or "U" in str(getattr(value, "dtype", ""))
        raise TaskError(
            f"{what} must be one number, not a {type(value).__name__}{shape}."
            + (" Text can come from eval_metrics(), as a str or a list of str." if is_texts else "")
        ) from None


def scalars(values: Mapping[str, Any], what: str) -> dict[str, float]:
    for name in values:
        if not isinstance(name, str) or name in RESERVED:
            raise TaskError(
                f"{what} has the key {name!r}. Use a string other than the history's own "
                f"columns: {', '.join(sorted(RESERVED))}."
            )
    return {name: _scalar(value, f"{what}[{name!r}]") for name, value in values.items()}


def mean(losses: Iterable[LossStats]) -> LossStats:
    """The weighted mean. Give the micro-batches in order: the order of a sum shows in its bits."""
    weight = loss = 0.0
    sums: dict[str, float] = {}
    weights: dict[str, float] = {}
    for stats in losses:
        if stats.weight:
            weight += stats.weight
            loss += stats.weight * stats.loss
            for name, value in stats.metrics.items():
                sums[name] = sums.get(name, 0.0) + stats.weight * value
                weights[name] = weights.get(name, 0.0) + stats.weight
    metrics = {name: sums[name] / weights[name] for name in sums}
    return LossStats(weight, loss / weight if weight else math.nan, metrics)
