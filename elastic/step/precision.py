"""Autocast, and fp16's loss scale."""

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
INITIAL_SCALE = 2.0**16
GROWTH_INTERVAL = 2000


def autocast(precision: str, device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if precision == "fp32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


@dataclass
class LossScale:
    """The schedule of torch's GradScaler, as plain numbers.

    GradScaler itself keeps state for each attempt and looks for overflow on its own rank only,
    while here the vote decides, and an attempt may be abandoned at any point. The scale is a
    power of two, so dividing by it is exact.
    """

    enabled: bool
    scale: float
    good_steps: int = 0

    @staticmethod
    def initial(precision: str) -> "LossScale":
        return LossScale(True, INITIAL_SCALE) if precision == "fp16" else LossScale(False, 1.0)

    def back_off(self) -> None:
        if self.enabled:
            self.scale, self.good_steps = self.scale / 2, 0

    def advance(self) -> None:
        if self.enabled:
            self.good_steps += 1
            if self.good_steps >= GROWTH_INTERVAL:
                self.scale, self.good_steps = min(self.scale * 2, 2.0**64), 0
