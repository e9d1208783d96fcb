"""`train.lr_scale`. Rates are scaled only during an update, so no scheduler or snapshot sees it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from elastic.errors import ConfigError


def check_scalable(optimizers: Sequence[Optimizer], scale: float) -> None:
    for optimizer in optimizers:
        if scale != 1 and isinstance(optimizer, torch.optim.Rprop):
            raise ConfigError(
                f"train.lr_scale is {scale}, but Rprop reads its 'lr' only in the first step. "
                "Leave train.lr_scale at 1."
            )
        if scale != 1 and any(group.get("lr") is None for group in optimizer.param_groups):
            raise ConfigError(
                f"train.lr_scale is {scale}, but {type(optimizer).__name__} has no 'lr' to "
                "multiply: it chooses its own rate. Give it one, or leave train.lr_scale at 1."
            )


@contextmanager
def scaled_rates(optimizers: Sequence[Optimizer], scale: float) -> Iterator[None]:
    if scale == 1:
        yield
        return
    groups = {id(group): group for each in optimizers for group in each.param_groups}
    rates = [(group, group["lr"]) for group in groups.values() if group.get("lr") is not None]
    for group, rate in rates:
        group["lr"] = rate * scale
    try:
        yield
    finally:
        for group, rate in rates:
            group["lr"] = _unscaled(group["lr"], rate, scale)


def _unscaled(now: Any, rate: Any, scale: float) -> Any:
    """`rate` itself, unless the optimizer has set a new one in its step."""
    untouched = now == rate * scale
    if isinstance(rate, torch.Tensor):  # in place, since groups and schedulers may share it
        return rate.copy_(torch.where(untouched, rate, now / scale))
    return rate if untouched else now / scale
