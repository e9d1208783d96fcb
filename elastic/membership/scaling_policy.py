"""The `efficient` scaling policy: keep only the workers that add enough throughput.

One worker's worth is the throughput per worker at `min_workers`. Charge every worker
`min_efficiency` of that; the best size has the most throughput left over. So workers that add
too little go, but a size that pays only after a plateau (8 micro-batches on 5, 6, 7 and then
8 workers) stays.

Each size is measured once and tried at most once, so a survey ends and cannot flap.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

Rates = Mapping[int, float]
"""Samples a second, by number of workers."""
Block = tuple[int, float]
"""The samples and seconds of consecutive steps."""

BLOCK_S = 0.5  # shorter steps are pooled, so that their jitter averages out
PASSING_S = 60.0  # a size held for less on the way to another is slowed by starting workers
PATIENCE_S = 300.0  # how long the cluster may take to supply the next worker
WORTH_A_TRY = 0.05  # the part of the throughput that trying a size must be able to gain
DRIFT = 1.5  # a lasting change of speed by this factor voids the survey
DRIFT_S = 600.0  # "lasting"; it doubles with each new survey


@dataclass(frozen=True)
class Limits:
    min_workers: int
    max_workers: int
    unit: int
    """Workers in a replica."""
    min_efficiency: float

    @property
    def sizes(self) -> range:
        return range(-(-self.min_workers // self.unit) * self.unit, self.max_workers + 1, self.unit)


def throughput(blocks: Sequence[Block]) -> float | None:
    """Samples a second once warm, or None while there are too few blocks to tell."""
    slow = sum(seconds for _, seconds in blocks[1:]) >= 120
    warm_up, needed = (1, 3) if slow else (2, 7)
    if len(blocks) < warm_up + needed:
        return None
    return median(samples / seconds for samples, seconds in blocks[warm_up:])


def best_size(rates: Rates, min_efficiency: float) -> int:
    """The best of the measured sizes. The smallest of them sets one worker's worth."""
    price = min_efficiency * _worth(rates)
    return max(rates, key=lambda size: (rates[size] - price * size, size))


def next_trial(rates: Rates, tried: Collection[int], limits: Limits) -> int | None:
    """The size to measure next, up to the largest that the cluster has supplied."""
    sizes = limits.sizes
    if sizes[0] not in rates:
        return sizes[0]
    if len(tried) >= 2 + math.log2(len(sizes)):
        return None
    price = limits.min_efficiency * _worth(rates)
    top = max(rates)
    hopes = {
        size: _at_best(rates, size) - price * size
        for size in sizes
        if size < top and size not in rates and size not in tried
    }
    best = best_size(rates, limits.min_efficiency)
    to_beat = rates[best] * (1 + WORTH_A_TRY) - price * best
    trial = max(hopes, key=hopes.__getitem__, default=None)
    return trial if trial is not None and hopes[trial] > to_beat else None


def final_size(rates: Rates, limits: Limits) -> int:
    """Where a survey ends. While every worker supplied so far pays, go on asking for all."""
    best = best_size(rates, limits.min_efficiency)
    return limits.sizes[-1] if best == max(rates) else best


def _worth(rates: Rates) -> float:
    return rates[min(rates)] / min(rates)


def _at_best(rates: Rates, size: int) -> float:
    """A hopeful guess between two measured sizes: more hopeful the farther from both."""
    below = max(known for known in rates if known < size)
    above = min(known for known in rates if known > size)
    linear = rates[below] + (rates[above] - rates[below]) * (size - below) / (above - below)
    return min(linear + _worth(rates) * min(size - below, above - size), _worth(rates) * size)


class EfficientPolicy:
    """Holds the measurements for the functions above. The run starts aiming at `max_workers`."""

    def __init__(self, min_workers: int, max_workers: int, unit: int, min_efficiency: float):
        self._limits = Limits(min_workers, max_workers, unit, min_efficiency)
        self._target = self._limits.sizes[-1]
        self._rates: dict[int, float] = {}
        self._tried: set[int] = set()
        self._workers = 0
        self._blocks: list[Block] = []
        self._open: Block = (0, 0.0)
        self._changed_at = 0.0  # the size or the target
        self._as_measured_at = 0.0
        self._drift_s = DRIFT_S

    @property
    def rates(self) -> Rates:
        return dict(self._rates)

    def observe(self, workers: int, samples: int, seconds: float, now: float) -> int | None:
        """Take one finished step. Returns a new target, or None to keep the present one."""
        if workers != self._workers:
            self._workers = workers
            self._blocks = []
            self._open = (0, 0.0)
            self._changed_at = self._as_measured_at = now
        rate = self._measure(samples, seconds)
        if not rate or workers not in self._limits.sizes:
            return None
        if workers != self._target and now - self._changed_at < PASSING_S:
            return None
        if 1 / DRIFT < rate / self._rates.setdefault(workers, rate) < DRIFT:
            self._as_measured_at = now
        if workers != self._target and now - self._changed_at < PATIENCE_S:
            return None
        if now - self._as_measured_at > max(self._drift_s, 30 * seconds):
            self._rates = {}
            self._tried = set()
            self._as_measured_at = now
            self._drift_s *= 2
            return self._aim(self._limits.sizes[-1], now)
        trial = next_trial(self._rates, self._tried, self._limits)
        if trial is None:
            return self._aim(final_size(self._rates, self._limits), now)
        self._tried.add(trial)
        return self._aim(trial, now)

    def _measure(self, samples: int, seconds: float) -> float | None:
        self._open = (self._open[0] + samples, self._open[1] + seconds)
        if self._open[1] < BLOCK_S:
            return None
        self._blocks.append(self._open)
        self._open = (0, 0.0)
        rate = throughput(self._blocks)
        if rate is not None:
            self._blocks = []
        return rate

    def _aim(self, target: int, now: float) -> int | None:
        if target == self._target:
            return None
        self._target = target
        self._changed_at = now
        return target
