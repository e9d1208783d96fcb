"""Weighting a micro-batch's gradient so that the bits do not depend on the worker.

A weight is split into a factor below two, which goes into backward, and a power of two, which is
applied afterwards. So backward sees a loss of a mean's size, and the later product is exact:
a fused multiply-add rounds as the separate operations on two workers would.
"""

import math

import torch

Number = float | torch.Tensor
"""A tensor where reading the value would make the CPU wait for the device."""


def split(weight: Number) -> tuple[Number, Number]:
    """(factor, power), whose product is the weight. The power is 0 if the weight is."""
    if isinstance(weight, torch.Tensor):
        weight = weight.double()
        mantissa, _ = torch.frexp(weight)
        factor = torch.where(weight > 1, 2 * mantissa, weight)
        return factor.float(), torch.where(weight > 0, weight / factor, 0).float()
    fraction = 2 * math.frexp(weight)[0] if weight > 1 else weight
    return fraction, weight / fraction if weight > 0 else 0.0


def weighted(gradient: torch.Tensor, power: Number) -> torch.Tensor:
    """The gradient times `power`. A power of 0 gives -0.0, even where the gradient is NaN."""
    if isinstance(power, torch.Tensor):
        return torch.where(power > 0, gradient * power, -0.0)
    return gradient * power if power else torch.full_like(gradient, -0.0)
