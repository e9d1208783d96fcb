"""Which samples a step sees: one global order, whoever the workers are."""

from typing import Protocol

import numpy as np

from elastic.util.seeds import derive

_ROUNDS = 8
_BLOCK = 8192


def permute(positions: np.ndarray, size: int, key: int) -> np.ndarray:
    """The values at `positions` of a keyed permutation of range(size), without building it.

    A Feistel network permutes the next power of four. A value outside the range goes through again.
    """
    half = max(4, ((size - 1).bit_length() + 1) // 2)
    if size <= _BLOCK:
        # Too few bits for the network to mix well: sort the indices by their images instead.
        return np.argsort(_feistel(np.arange(size, dtype=np.uint64), 32, key))[positions]
    values = _feistel(positions.astype(np.uint64), half, key)
    while (outside := values >= size).any():
        values[outside] = _feistel(values[outside], half, key)
    return values


def _feistel(values: np.ndarray, half: int, key: int) -> np.ndarray:
    bits = np.uint64(half)
    mask = np.uint64((1 << half) - 1)
    left = values >> bits
    right = values & mask
    for turn in range(_ROUNDS):
        mixed = (right + np.uint64(derive(key, turn))) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ ((mixed >> np.uint64(32)) & mask)
    return (left << bits) | right


class Permutation(Protocol):
    """The order of a dataset's samples in each epoch. It has no state to save."""

    description: str
    """What decides the order beside the seed and the size, or "". A resume compares it."""

    def indices(self, epoch: int, positions: range) -> list[int]:
        """The dataset's indices at these adjacent positions of the epoch."""

    def prefetch(self, epoch: int, positions: range) -> None:
        """This process is about to fetch those samples, and later the ones that follow them."""


class Sampler:
    """Maps a step and a micro-batch to sample indices, with no state to save.

    Steps count from 1; epochs and micro-batches from 0.
    """

    def __init__(
        self,
        size: int,
        batch: int,
        micro_batch: int,
        *,
        shuffle_seed: int | None,
        drop_last: bool = False,
    ) -> None:
        self.size = size
        self.steps_per_epoch = size // batch if drop_last else -(-size // batch)
        self._batch = batch
        self._micro_batch = micro_batch
        self._seed = shuffle_seed
        self._block: tuple[int, range, list[int]] = (-1, range(0), [])

    def epoch(self, step: int) -> int:
        return max(0, step - 1) // self.steps_per_epoch

    def positions(self, step: int) -> range:
        """The step's positions in its epoch's order."""
        start = (step - 1) % self.steps_per_epoch * self._batch
        return range(start, min(start + self._batch, self.size))

    def micro_batches(self, step: int) -> int:
        return -(-len(self.positions(step)) // self._micro_batch)

    def samples(self, step: int, micro_batch: int) -> list[int]:
        """The dataset indices of one micro-batch."""
        first = micro_batch * self._micro_batch
        wanted = self.positions(step)[first : first + self._micro_batch]
        if self._seed is None:
            return list(wanted)
        epoch = self.epoch(step)
        cached_epoch, span, indices = self._block
        if cached_epoch != epoch or wanted[0] not in span or wanted[-1] not in span:
            # Permute a whole block: numpy's overhead for each call would outweigh a small step.
            span = range(wanted.start, min(self.size, wanted.stop + _BLOCK))
            key = derive(self._seed, "order", epoch)
            indices = permute(np.arange(span.start, span.stop), self.size, key).tolist()
            self._block = (epoch, span, indices)
        return indices[wanted.start - span.start : wanted.stop - span.start]
