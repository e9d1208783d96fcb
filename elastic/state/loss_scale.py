"""fp16's loss scale."""

from dataclasses import dataclass

GROWTH_INTERVAL = 2000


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

    def back_off(self) -> None:
        if self.enabled:
            self.scale /= 2
            self.good_steps = 0

    def advance(self) -> None:
        if self.enabled:
            self.good_steps += 1
            if self.good_steps >= GROWTH_INTERVAL:
                self.scale = min(self.scale * 2, 2.0**64)
                self.good_steps = 0
