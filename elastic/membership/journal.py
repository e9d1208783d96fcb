"""How a coordinator's work outlives it: nothing leaves the process before it is written down.

Each coordinator claims a higher epoch and then reads the last record. Each writes its record and
then checks that its epoch is still the highest. So if an old one lives on, either it sees the claim
and stops, or the new one has seen all that it went on to do.
"""

import pickle
from collections import deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

R = TypeVar("R")
_EPOCH = "epoch-"
_RECORD = "record-"


class Store(Protocol):
    """One launch's keys and values, kept outside the coordinator's process."""

    def get(self, key: str) -> bytes | None: ...

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        """Returns whether the key is new."""

    def keys(self, prefix: str) -> list[str]: ...

    def delete(self, key: str) -> None: ...


class MemoryStore:
    """A `Store` for a coordinator that shares its process with the driver."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def put(self, key: str, value: bytes, overwrite: bool = True) -> bool:
        is_new = key not in self._values
        if is_new or overwrite:
            self._values[key] = value
        return is_new

    def keys(self, prefix: str) -> list[str]:
        return [key for key in list(self._values) if key.startswith(prefix)]

    def delete(self, key: str) -> None:
        self._values.pop(key, None)


class Superseded(Exception):
    """A newer coordinator has taken over, or the run is over."""


class Journal(Generic[R]):
    """Making one claims the next epoch. `first` gives the record of a run that has none yet."""

    def __init__(self, store: Store, first: Callable[[], R]) -> None:
        self._store = store
        self.epoch = max(self._numbers(_EPOCH), default=0) + 1
        while not store.put(f"{_EPOCH}{self.epoch}", b"", overwrite=False):
            self.epoch += 1
        earlier = self._numbers(_RECORD)
        last = store.get(f"{_RECORD}{max(earlier)}") if earlier else None
        if earlier and last is None:
            raise Superseded
        self.record: R = pickle.loads(last) if last else first()
        """Change it in place, and call `touch`."""
        self.is_new = last is None
        self._changed = True
        self._effects: deque[Callable[[], object]] = deque()
        self.commit()
        for prefix in (_RECORD, _EPOCH):
            for number in self._numbers(prefix):
                if number < self.epoch:
                    store.delete(f"{prefix}{number}")

    def touch(self) -> None:
        """A successor must know of what has just changed."""
        self._changed = True

    def then(self, effect: Callable[[], object]) -> None:
        """Do this once all that has been touched so far is written."""
        self._effects.append(effect)

    def commit(self) -> None:
        """Write the record if it has changed, and then carry out the effects in order."""
        if self._changed:
            self._store.put(f"{_RECORD}{self.epoch}", pickle.dumps(self.record))
            self._require_newest()
            self._changed = False
        while self._effects:  # if one raises, the next commit does the rest
            self._effects.popleft()()

    def _require_newest(self) -> None:
        epochs = self._numbers(_EPOCH)
        if not epochs:  # the run is over, and its keys have been removed
            self._store.delete(f"{_RECORD}{self.epoch}")
        if max(epochs, default=0) != self.epoch:
            raise Superseded

    def _numbers(self, prefix: str) -> list[int]:
        return [int(key.removeprefix(prefix)) for key in self._store.keys(prefix)]
