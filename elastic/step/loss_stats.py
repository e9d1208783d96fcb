"""What `Task.loss` returned, checked; and means of it over micro-batches."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from elastic.comm.shards import is_sharded
from elastic.errors import TaskError
from elastic.step.loss_weight import Number
from elastic.task import Loss

RESERVED = {"step", "epoch", "loss", "grad_norm", "lr", "skipped", "workers", "time", "eval_loss"}


class LossStats(NamedTuple):
    """The weight, loss and metrics of a micro-batch, or their mean over several."""

    weight: float
    loss: float
    metrics: dict[str, float]


class PendingLoss(NamedTuple):
    """A micro-batch's `Loss`, perhaps still on the device, where reading it would mean waiting."""

    weight: Number
    value: torch.Tensor
    metrics: Mapping[str, Any]
    outputs: Mapping[str, Any] | None

    def detached(self) -> "PendingLoss":
        return self._replace(value=self.value.detach(), outputs=None)

    def read(self) -> LossStats:
        return LossStats(
            _valid(float(self.weight)), self.value.item(), scalars(self.metrics, "Loss.metrics")
        )


@dataclass
class Attempt:
    """What a worker's micro-batches gave in one attempt at a step, beside their gradients."""

    losses: dict[int, PendingLoss] = field(default_factory=dict)
    used: dict[int, int] = field(default_factory=dict)
    """The bits of the parameters that each micro-batch gave a gradient."""
    buffers: list[torch.Tensor] | None = None
    """The model's buffers as micro-batch 0 left them, if this worker ran it."""

    def only(self, micro_batches: range) -> "Attempt":
        return Attempt(
            {index: self.losses[index] for index in micro_batches},
            {index: self.used[index] for index in micro_batches},
            self.buffers if 0 in micro_batches else None,
        )


def checked_loss(returned: Any, samples: int) -> PendingLoss:
    loss = returned if isinstance(returned, Loss) else Loss(returned)
    value: Any = loss.value
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        what = value.dtype if isinstance(value, torch.Tensor) else type(value).__name__
        raise TaskError(
            f"loss() returned {what}. Return a floating-point scalar Tensor, or "
            "elastic.Loss(value, weight, metrics) around one."
        )
    if value.numel() != 1:
        raise TaskError(
            f"loss() returned a tensor of shape {tuple(value.shape)}, not a scalar. "
            "Return the mean over the micro-batch: loss.mean()."
        )
    for name in ("metrics", "outputs"):
        if not isinstance(getattr(loss, name), Mapping | None):
            raise TaskError(
                f"Loss.{name} must be a dict, not {type(getattr(loss, name)).__name__}."
            )
    metrics = {
        name: number.detach() if isinstance(number, torch.Tensor) else number
        for name, number in (loss.metrics or {}).items()
    }
    weight = _weight(samples if loss.weight is None else loss.weight)
    return PendingLoss(weight, _whole(value), metrics, loss.outputs)


def _whole(value: Any) -> Any:
    return value.full_tensor() if is_sharded(value) else value


def _weight(weight: Any) -> Number:
    if isinstance(weight, torch.Tensor) and not weight.is_cpu and weight.numel() == 1:
        return _whole(weight.detach()).reshape(())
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
        raise TaskError(
            f"{what} must be one number, not a {type(value).__name__}{shape}."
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
