"""What `train.precision` means: autocast, and for fp16 a loss scale."""

import contextlib
from typing import Any

import torch

from elastic.state.loss_scale import LossScale

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
INITIAL_SCALE = 2.0**16


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


def initial_loss_scale(precision: str) -> LossScale:
    return LossScale(True, INITIAL_SCALE) if precision == "fp16" else LossScale(False, 1.0)
