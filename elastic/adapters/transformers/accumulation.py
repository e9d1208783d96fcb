"""One micro-batch's share of a step's loss, as the Trainer's gradient accumulation gives it.

The Trainer counts the items, usually tokens, of a whole step before it computes any of it. A worker
has only its own micro-batch, so it tells `compute_loss` that all of the step's are as large, and
leaves the rest to the loss's weight.
"""

from typing import Any, ClassVar

import torch
from transformers import Trainer

_PASSES_ON = ("to", "cuda", "cpu", "detach", "clone")
_READS_NO_VALUE = ("__get__", "is_floating_point", "dim", "size", "numel", "__hash__")


class _Count(torch.Tensor):
    """Notes whether the loss depends on it. Many models take the count, and ignore it."""

    is_used: ClassVar[bool] = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ in _PASSES_ON:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        if func.__name__ not in _READS_NO_VALUE:
            cls.is_used = True
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def loss_and_weight(trainer: Any, batch: Any, micro_batches: int) -> tuple[torch.Tensor, Any]:
    """The weighted mean of these, over a step of `micro_batches`, is the Trainer's loss."""
    items = trainer.get_batch_samples(iter([batch]), 1, trainer.args.device)[1]
    count = None if items is None else torch.as_tensor(items * micro_batches).as_subclass(_Count)
    trainer.current_gradient_accumulation_steps = micro_batches
    inputs = trainer._prepare_inputs(batch)
    _Count.is_used = False
    with trainer.compute_loss_context_manager():
        value = trainer.compute_loss(trainer.model, inputs, num_items_in_batch=count)
    if not _adds_up(trainer, items is not None):
        return value, 1
    return value * micro_batches, items if _Count.is_used else 1


def _adds_up(trainer: Any, has_count: bool) -> bool:
    """Whether the Trainer takes the sum of its micro-batches' losses, and not their mean."""
    is_read = hasattr(Trainer, "loss_is_scaled_for_ga")  # since transformers 5.19
    if is_read and trainer.loss_is_scaled_for_ga is not None:
        return bool(trainer.loss_is_scaled_for_ga)
    return has_count or trainer.compute_loss_func is not None
