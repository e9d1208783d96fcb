"""Which samples a step sees: one global order, whoever the workers are."""

from typing import Any, NamedTuple, Protocol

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


class FullShuffle:
    """Any sample may come anywhere in an epoch. Without a seed, they come in index order."""

    description = ""

    def __init__(self, size: int, seed: int | None) -> None:
        self._size = size
        self._seed = seed
        self._block: tuple[int, range, list[int]] = (-1, range(0), [])

    def indices(self, epoch: int, positions: range) -> list[int]:
        if self._seed is None:
            return list(positions)
        cached_epoch, span, indices = self._block
        if cached_epoch != epoch or positions[0] not in span or positions[-1] not in span:
            # Permute a whole block: numpy's overhead for each call would outweigh a small step.
            span = range(positions.start, min(self._size, positions.stop + _BLOCK))
            key = derive(self._seed, "order", epoch)
            indices = permute(np.arange(span.start, span.stop), self._size, key).tolist()
            self._block = (epoch, span, indices)
        return indices[positions.start - span.start : positions.stop - span.start]

    def prefetch(self, epoch: int, positions: range) -> None:
        pass


class Picks(NamedTuple):
    """The samples of one micro-batch, before they are fetched."""

    epoch: int
    indices: list[int]
    positions: range | None = None
    """Their places in the epoch's permutation, if they are from one."""
    draws: list[Any] | None = None
    """The `Draw`s, if they are from a stream."""

    def only(self, slot: int) -> "Picks":
        return Picks(self.epoch, [self.indices[slot]], None, self.draws and [self.draws[slot]])


class StepEnd(NamedTuple):
    """What a step's data leaves behind."""

    cursor: dict[str, Any] | None
    """For the training state, if the data has a position to save."""
    digests: dict[str, str]
    """For the vote, by the name of each source on which the workers must agree."""
    columns: dict[str, float]
    """For the history."""


class StepSampler:
    """Which samples each step has. Steps count from 1; epochs and micro-batches from 0.

    The defaults are those of a sampler that can compute any step at any time.
    """

    steps_per_epoch: int | None = None

    def epoch(self, step: int) -> int:
        raise NotImplementedError

    def micro_batches(self, step: int) -> int:
        raise NotImplementedError

    def batch_size(self, step: int) -> int:
        raise NotImplementedError

    def picks(self, step: int, micro_batch: int) -> Picks:
        raise NotImplementedError

    def end(self, step: int) -> StepEnd:
        return StepEnd(None, {}, {})

    def ends_after(self, step: int, epochs: int) -> bool:
        return self.steps_per_epoch is not None and step >= epochs * self.steps_per_epoch

    def ends_epoch(self, step: int) -> bool:
        return self.steps_per_epoch is not None and step % self.steps_per_epoch == 0

    def follow(self, step: int, cursor: dict[str, Any] | None) -> None:
        """Take note of the last finished step, and of the cursor with which it ended."""

    def catch_up(self) -> None:
        """Move to that cursor now, and not when the next step is prepared."""

    def prepare(self, step: int) -> None:
        """Call it before asking about the next step. It may run the Task's code, and take long."""

    def is_ready(self, step: int) -> bool:
        """Whether a later step can be asked about, with no wait and no error."""
        return True

    def stand_in(self, step: int) -> int:
        """A step whose samples a rehearsal of `step` can have without `prepare`."""
        return step


def steps_per_epoch(size: int, batch: int, drop_last: bool) -> int:
    return size // batch if drop_last else -(-size // batch)


class Sampler(StepSampler):
    """Cuts each epoch of `size` samples into steps: in `permutation`, or else a `FullShuffle`."""

    steps_per_epoch: int

    def __init__(
        self,
        size: int,
        batch: int,
        micro_batch: int,
        *,
        shuffle_seed: int | None = None,
        permutation: Permutation | None = None,
        drop_last: bool = False,
    ) -> None:
        self.size = size
        self.steps_per_epoch = steps_per_epoch(size, batch, drop_last)
        self.permutation = permutation or FullShuffle(size, shuffle_seed)
        self._batch = batch
        self._micro_batch = micro_batch

    def epoch(self, step: int) -> int:
        return max(0, step - 1) // self.steps_per_epoch

    def positions(self, step: int) -> range:
        """The step's positions in its epoch's order."""
        start = (step - 1) % self.steps_per_epoch * self._batch
        return range(start, min(start + self._batch, self.size))

    def batch_size(self, step: int) -> int:
        return len(self.positions(step))

    def micro_batches(self, step: int) -> int:
        return -(-self.batch_size(step) // self._micro_batch)

    def picks(self, step: int, micro_batch: int) -> Picks:
        first = micro_batch * self._micro_batch
        positions = self.positions(step)[first : first + self._micro_batch]
        epoch = self.epoch(step)
        return Picks(epoch, self.permutation.indices(epoch, positions), positions)

    def samples(self, step: int, micro_batch: int) -> list[int]:
        """The dataset indices of one micro-batch."""
        return self.picks(step, micro_batch).indices
