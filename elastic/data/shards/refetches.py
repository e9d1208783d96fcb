"""Noticing that a process fetches the same blocks again and again."""

from collections import Counter

_TIMES = 4
"""A pass may need a block thrice: for its lane, for a short last step, and for the next epoch."""
_BLOCKS = 4


class Refetches:
    """Threads share it without a lock: a count that is lost only delays the warning."""

    def __init__(self, blocks: int) -> None:
        self._enough = max(1, min(_BLOCKS, blocks // 2))
        self._last = -1
        self._counts: Counter[int] = Counter()
        self._repeated: set[int] = set()
        self._has_warned = False

    def start_pass(self) -> None:
        self._counts.clear()
        self._repeated.clear()

    def count(self, number: int) -> None:
        self._counts[number] += 1
        # A loop in file order announces no passes, but turns back only to its first block.
        if self._counts[number] >= _TIMES and number <= self._last:
            self._repeated.add(number)
        self._last = number

    def take_warning(self, first_file: str) -> str:
        """Empty, except for once."""
        if self._has_warned or len(self._repeated) < self._enough:
            return ""
        self._has_warned = True
        return (
            f"The Shards that start with {first_file} fetch the same blocks again and again, which "
            "is slow. Inside a Subset, random_split, ConcatDataset or a Dataset of your own, their "
            "rows are read in a random order: return the Shards itself, split it as shards[a:b], "
            "join several with a list of paths or a Mixture, and transform in Task.collate. "
            "Otherwise the open blocks outgrow cache_gb, as when Parquet has repeated strings "
            "inside lists or structs: raise cache_gb, or lower window"
        )
