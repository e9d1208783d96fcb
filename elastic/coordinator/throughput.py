"""Speed, stalls and goodput, from the published steps."""

import time
from array import array
from collections import deque

from elastic.protocol.records import StepRecord

_WINDOW_S = 5.0


class ThroughputMeter:
    def __init__(self, elapsed_s: float = 0.0, useful_s: float = 0.0, stall_s: float = 0.0) -> None:
        """The arguments are the totals of earlier coordinators."""
        self.stall_s = stall_s
        self.loss: float | None = None
        self._began = time.monotonic() - elapsed_s
        self._last: StepRecord | None = None
        self._recent: deque[tuple[float, int]] = deque()
        self._samples = 0
        self._useful_s = array("d", [useful_s])
        """Running totals, one for each step."""

    @property
    def useful_s(self) -> float:
        return self._useful_s[-1]

    def recall(self, record: StepRecord) -> None:
        """For a step that an earlier coordinator has counted."""
        self._last = record
        self.loss = record.row["loss"]

    def add(self, record: StepRecord) -> float | None:
        """Count a step. If it is the first of a later generation, return the stall before it."""
        last = self._last
        self._last = record
        end = record.row["time"]
        self.loss = record.row["loss"]
        self._useful_s.append(self._useful_s[-1] + record.seconds)
        self._samples += record.samples
        self._recent.append((end, self._samples))
        while len(self._recent) > 2 and end - self._recent[0][0] > _WINDOW_S:
            self._recent.popleft()
        if last is None or last.generation == record.generation:
            return None
        stall_s = max(0.0, end - last.row["time"] - record.seconds - record.pause_s)
        self.stall_s += stall_s
        return stall_s

    def undo(self, steps: int) -> None:
        del self._useful_s[max(1, len(self._useful_s) - steps) :]

    @property
    def samples_per_s(self) -> float:
        if len(self._recent) < 2:
            return 0.0
        (start, before) = self._recent[0]
        (end, after) = self._recent[-1]
        return (after - before) / (end - start) if end > start else 0.0

    @property
    def goodput(self) -> float:
        return min(1.0, self._useful_s[-1] / max(1e-9, time.monotonic() - self._began))
