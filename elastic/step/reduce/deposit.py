"""Moving one leaf's gradients, weighted, into a buffer."""

from collections import defaultdict

import torch

from elastic.step.loss_weight import Number, weighted
from elastic.step.reduce.buckets import BUCKET_BYTES, Bucket, Slot
from elastic.step.reduce.buffer_pool import GradientBuffer


class Deposit:
    """Moves each gradient at once, while it is in the CPU's cache."""

    def __init__(self, target: GradientBuffer, overwrites: bool, power: Number) -> None:
        self._target = target
        self._overwrites = overwrites
        self._power = power

    def add(self, slot: Slot, gradient: torch.Tensor | None) -> None:
        power = self._power
        if gradient is not None and (isinstance(power, torch.Tensor) or power):
            self._add(slot, gradient.to_dense() if gradient.is_sparse else gradient)
        elif self._overwrites:
            self._target.views[slot].fill_(-0.0)  # the one zero that changes no bit of a sum

    def _add(self, slot: Slot, gradient: torch.Tensor) -> None:
        view = self._target.views[slot]
        power = self._power
        if gradient.dtype != view.dtype:
            gradient = gradient.to(view.dtype)
        if isinstance(power, torch.Tensor):
            gradient = weighted(gradient, power)
            power = 1.0
        if self._overwrites:
            torch.mul(gradient, power, out=view)
        else:
            view.add_(gradient, alpha=power)

    def flush(self, bucket: Bucket) -> None:
        """Call it once the bucket has all its gradients."""

    def finish(self) -> None:
        """Call it before anything reads the buckets that were flushed."""


class BatchedDeposit(Deposit):
    """For a GPU: moves a bucket's gradients together, in a few kernel launches."""

    def __init__(self, target: GradientBuffer, overwrites: bool, power: Number) -> None:
        super().__init__(target, overwrites, power)
        if isinstance(power, torch.Tensor):
            self._counts = power > 0
            self._nothing = torch.full_like(power, -0.0)
        self._waiting: dict[Bucket, dict[Slot, torch.Tensor]] = defaultdict(dict)
        self._bytes = 0
        self._unweighted: list[torch.Tensor] = []

    def _add(self, slot: Slot, gradient: torch.Tensor) -> None:
        # Unused parameters keep buckets open, whose gradients must not add up to a third buffer.
        if self._bytes > 2 * BUCKET_BYTES["cuda"]:
            for bucket in list(self._waiting):
                self.flush(bucket)
        self._waiting[slot.bucket][slot] = gradient
        self._bytes += gradient.nbytes

    def flush(self, bucket: Bucket) -> None:
        if not (waiting := self._waiting.pop(bucket, None)):
            return
        gradients = list(waiting.values())
        self._bytes -= sum(gradient.nbytes for gradient in gradients)
        views = [self._target.views[slot] for slot in waiting]
        power = self._power
        if isinstance(power, torch.Tensor):
            # `weighted` has no batched form, so it is given the gradients as one tensor.
            flat = torch.empty_like(self._target.flats[bucket])
            parts = [slot.view(flat) for slot in waiting]
            torch._foreach_copy_(parts, gradients)
            torch.where(self._counts, flat.mul_(power), self._nothing, out=flat)
            gradients = parts
            power = 1.0
        if not self._overwrites:
            torch._foreach_add_(views, gradients, alpha=power)
            return
        torch._foreach_copy_(views, gradients)
        if power != 1:
            self._unweighted += views

    def finish(self) -> None:
        if self._unweighted:
            torch._foreach_mul_(self._unweighted, self._power)
            self._unweighted = []
