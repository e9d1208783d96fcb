"""How many blocks are open at once: so many lanes, each with a window of so many blocks."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from elastic.errors import DataError

_OPEN = 64
_LANES = 16
_BLOCKS_A_LANE = 16
_IN_FILE_ORDER = 4
_SHARE = 0.4
"""Of the cache, for the open blocks. As much is for the next ones, and the rest for laggards."""


class Layout(NamedTuple):
    lanes: int
    window: int
    looks_ahead: bool
    """Whether the cache has room for the next windows too."""


def in_file_order(sizes: np.ndarray, limit: int) -> Layout:
    fitting = _fitting(sizes, _SHARE * limit)
    return Layout(1, max(1, min(_IN_FILE_ORDER, fitting)), _fitting(sizes, limit) > 1)


def shuffled(
    sizes: np.ndarray,
    limit: int,
    batch: int,
    lanes: int | None,
    window: int | None,
    warn: Callable[[str], None],
) -> Layout:
    """`sizes` are the blocks' bytes in the cache. `lanes` and `window` are the user's, if any."""
    is_chosen = lanes is not None or window is not None
    blocks = len(sizes)
    if lanes is None:
        lanes = 1 if blocks <= _OPEN else min(_LANES, _power_of_two(blocks // _BLOCKS_A_LANE))
    if lanes > batch:  # a lane needs a slot. As many blocks stay open
        window = window and lanes * window // batch
        lanes = batch
    window = window or max(1, _OPEN // lanes)
    wanted = min(blocks, lanes * window)
    fitting = _fitting(sizes, _SHARE * limit)
    if wanted <= fitting or sizes.sum() <= limit:
        return Layout(lanes, window, True)
    enough = min(sizes.sum(), np.sort(sizes)[-wanted:].sum() / _SHARE)
    advice = f"a cache_gb of {1.01 * enough / 1e9:.3g}"
    if is_chosen:
        if wanted > _fitting(sizes, limit):
            raise DataError(
                f"Shards: lanes={lanes} and window={window} keep {wanted} blocks open, which do "
                f"not fit in cache_gb={limit / 1e9:g}. Lower them, or give {advice}."
            )
        warn(f"Shards has no room to fetch blocks ahead of their use. That takes {advice}")
        return Layout(lanes, window, False)
    lanes = min(lanes, _power_of_two(fitting))
    window = max(1, fitting // lanes)
    warn(
        f"Shards would shuffle {wanted} blocks together, but cache_gb={limit / 1e9:g} has room "
        f"for {lanes * window}. So the order of samples is less random, and depends on cache_gb. "
        f"Smaller row groups or files avoid that, as does {advice}"
    )
    return Layout(lanes, window, _fitting(sizes, limit) >= 2 * lanes * window)


def _fitting(sizes: np.ndarray, room: float) -> int:
    """How many blocks fit, whichever they are."""
    return int(np.searchsorted(np.cumsum(np.sort(sizes)[::-1]), room, side="right"))


def _power_of_two(most: int) -> int:
    return 1 << max(0, most.bit_length() - 1)
