"""Mixed precision as a Trainer has it: in the model's `forward`, and not in the loss around it."""

import functools
from types import MethodType
from typing import Any

import torch
from accelerate.utils import convert_to_fp32
from torch import nn

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def narrow_forward(model: nn.Module, device: torch.device, precision: str) -> None:
    """Make `model` compute under autocast, and return float32."""
    if precision not in _DTYPES:
        return
    # A method stays one, so that a deep copy of the model calls its own weights.
    owner = getattr(model.forward, "__self__", None)
    plain = getattr(model.forward, "__func__", model.forward)

    @functools.wraps(plain)  # `generate` reads the signature
    def forward(*args: Any, **kwargs: Any) -> Any:
        with torch.autocast(device.type, _DTYPES[precision]):
            return convert_to_fp32(plain(*args, **kwargs))

    model.forward = forward if owner is None else MethodType(forward, owner)
