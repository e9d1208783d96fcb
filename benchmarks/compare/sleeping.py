"""A network whose compute is a sleep, as a GPU's is to its host.

It has another network's parameters, and backward gives each a real, dense gradient, last layer
first. A layer's gradient is due at a fixed time after backward began. So what the host does
meanwhile, such as adding up the layer before, runs beside the sleep as it would beside a GPU.
"""

import time
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

FORWARD_SHARE = 1 / 3


@dataclass
class _Pass:
    """What the layers of one micro-batch share."""

    value: float
    """Follows from the samples. Every element of the gradient is this, times the loss's factor."""
    backward_s: float
    backward_began: float | None = None


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, shared: _Pass, due: float, *parameters: Tensor) -> Tensor:
        """`due` is the share of the backward pass after which this layer has its gradients."""
        ctx.shared = shared
        ctx.due = due
        ctx.save_for_backward(*parameters)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        shared = ctx.shared
        if shared.backward_began is None:
            shared.backward_began = time.perf_counter()
        # Sleep first, so that the gradient is still in the cache when it is added.
        _sleep_until(shared.backward_began + ctx.due * shared.backward_s)
        value = shared.value * float(factor)
        # New tensors, as a real layer's are: autograd may keep them, and add to them in place.
        gradients = [torch.full_like(parameter, value) for parameter in ctx.saved_tensors]
        return factor, None, None, *gradients


class Sleeping(nn.Module):
    """Inputs in, a loss out. Forward and backward together take `pass_s`."""

    def __init__(self, shapes: nn.Module, pass_s: float) -> None:
        super().__init__()
        self.shapes = shapes
        self.pass_s = pass_s

    def forward(self, inputs: Tensor) -> Tensor:
        began = time.perf_counter()
        loss = inputs.float().mean().sin()
        shared = _Pass(float(loss), (1 - FORWARD_SHARE) * self.pass_s)
        layers = [own for each in self.shapes.modules() if (own := list(each.parameters(False)))]
        sizes = [sum(parameter.numel() for parameter in layer) for layer in layers]
        total = sum(sizes)
        for layer, before in zip(layers, accumulate(sizes, initial=0), strict=False):
            loss = _Layer.apply(loss, shared, 1 - before / total, *layer)
        _sleep_until(began + FORWARD_SHARE * self.pass_s)
        return loss


def _sleep_until(deadline: float) -> None:
    if (seconds := deadline - time.perf_counter()) > 0:
        time.sleep(seconds)
