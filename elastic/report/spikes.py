"""Finding the steps at which a curve jumps: the ones to replay."""

import numpy as np

_WINDOW = 20
_LEAST_KNOWN = 5
_MOST = 10


def spikes(loss: np.ndarray, grad_norm: np.ndarray) -> list[int]:
    """The rows at which the largest spikes begin, in order."""
    heights = np.maximum(_heights(loss), _heights(grad_norm))
    # Both, since a gradient alone overflows routinely in fp16, and a batch may have no weight.
    broken = ~np.isfinite(loss) & ~np.isfinite(grad_norm)
    heights[broken & ~np.append(False, broken[:-1])] = np.inf
    rows = np.flatnonzero(heights)
    return sorted(rows[np.argsort(-heights[rows], kind="stable")[:_MOST]].tolist())


def _heights(values: np.ndarray) -> np.ndarray:
    """By how many times their range a value tops those before it, or 0 where that is no spike.

    The steps right after a spike have it among theirs, so only its beginning counts.
    """
    values = np.where(np.isfinite(values), np.clip(values, -1e100, 1e100), np.nan)
    low = np.full(len(values), np.nan)
    high = low.copy()
    for back in range(1, _WINDOW + 1):
        np.fmin(low[back:], values[:-back], out=low[back:])
        np.fmax(high[back:], values[:-back], out=high[back:])
    # The floor keeps a flat curve's last digits from counting.
    heights = (values - high) / np.maximum(high - low, 0.05 * np.abs(high) + 1e-12)
    heights[:_LEAST_KNOWN] = 0
    return np.where(heights > 2, heights, 0.0)
