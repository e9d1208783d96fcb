"""Running the stages of successive buckets side by side, in one exchange for each bucket.

Exchange k carries the first stage of bucket k and the later stages of earlier ones. So slices go
out while results come back, and a node's own links work while the network does. The order follows
from the buckets alone, so it is the same on every worker.
"""

from collections import deque
from collections.abc import Callable, Iterator

from elastic.comm.group import Group, Messages

Stages = Iterator[tuple[Messages, Messages]]
"""Yields sends and receives, and is resumed once those are done."""


class Pipeline:
    def __init__(self, group: Group) -> None:
        self._group = group
        self._in_flight: deque[tuple[Callable[[], None], list[Stages]]] = deque()

    def add(self, stages: Stages) -> None:
        is_full = len(self._in_flight) >= self._group.depth
        self._start([*(self._wait() if is_full else ()), stages])

    def drain(self) -> None:
        while self._in_flight:
            self._start(self._wait())

    def _wait(self) -> list[Stages]:
        wait, waiting = self._in_flight.popleft()
        wait()
        return waiting

    def _start(self, ready: list[Stages]) -> None:
        batch = {stages: messages for stages in ready if (messages := next(stages, None))}
        if batch:
            sends = [message for each, _ in batch.values() for message in each]
            receives = [message for _, each in batch.values() for message in each]
            self._in_flight.append((self._group.start(sends, receives), list(batch)))
