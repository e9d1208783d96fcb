"""Optimizers that keep a gradient itself, and no copy of it, for their next step.

In a plain loop each step's gradient has memory of its own. Here it is a view of a bucket, which
the next step overwrites.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from elastic.comm.shards import local
from elastic.state.wrappers import members

_DEPTH = 3


def copy_kept_gradients(optimizers: Sequence[Optimizer]) -> None:
    """Call it after their step, while the gradients are still attached."""
    for optimizer in optimizers:
        if type(optimizer).__module__.startswith("torch.optim."):
            continue
        gradients = [p.grad for p in members(optimizer) if p.grad is not None]
        buckets = {_memory(gradient) for gradient in gradients} - {0}
        _copy_views(vars(optimizer), buckets, {}, _DEPTH)


def _memory(tensor: torch.Tensor) -> int:
    if tensor.layout != torch.strided:
        return 0
    return (tensor if type(tensor) is torch.Tensor else local(tensor)).untyped_storage().data_ptr()


def _copy_views(holder: Any, buckets: set[int], copies: dict[int, Any], depth: int) -> None:
    for key, value in list(holder.items() if isinstance(holder, dict) else enumerate(holder)):
        if isinstance(value, dict | list | deque) and depth:
            _copy_views(value, buckets, copies, depth - 1)
        elif isinstance(value, torch.Tensor) and _memory(value) in buckets:
            holder[key] = copies.setdefault(id(value), (value, value.clone()))[1]
