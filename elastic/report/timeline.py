"""What a run's events say about its time: who was a member when, and where the time went."""

import heapq
from dataclasses import dataclass, replace

import numpy as np

from elastic.events import Event

# What time is used for. Where spans overlap, the later use here wins: a stall may hold a wait.
USES = ("steps", "start-up", "finishing", "repeated", "stalls", "waiting")
DEPARTURES = ("leave", "death", "eviction")
ENDS = ("finish", "stop", "failure")


@dataclass(frozen=True)
class Membership:
    """One worker's time as a member."""

    worker: int
    node: str
    lane: int
    """The worker's row in the chart. A replacement takes the first free one."""
    start_s: float
    end_s: float


class Timeline:
    """A run's events and steps on a clock of running time, without the gaps between fits."""

    def __init__(self, events: list[Event], steps: np.ndarray, times: np.ndarray) -> None:
        # Rows are stamped by workers, whose clocks may disagree a little.
        self._steps = steps
        self._forked_at = next((e.step for e in reversed(events) if e.kind == "fork"), 0)
        self._times = np.maximum.accumulate(times)
        self._fits = _fits(events, self._times)
        edges = np.array([[fit[0].time, fit[-1].time] for fit in self._fits]).reshape(-1, 2)
        lengths = edges[:, 1] - edges[:, 0]
        ends = np.cumsum(lengths)
        self._unix = edges.ravel()
        self._running = np.stack([ends - lengths, ends], 1).ravel()
        self.total_s = float(lengths.sum())

    def at(self, unix: np.ndarray | float) -> np.ndarray:
        """Convert Unix time to seconds of running time."""
        return np.interp(unix, self._unix, self._running) if self._fits else np.zeros_like(unix)

    def step_ends(self) -> np.ndarray:
        """When each step ended, without those that a fork has from its source."""
        return self.at(self._times[self._steps > self._forked_at])

    def memberships(self) -> list[Membership]:
        found: list[Membership] = []
        for fit in self._fits:
            members: dict[int, int] = {}
            free: list[int] = []
            for event in fit:
                if event.worker is None:
                    continue
                if event.kind == "join" and event.worker not in members:
                    lane = heapq.heappop(free) if free else len(members)
                    start_s = float(self.at(event.time))
                    end_s = float(self.at(fit[-1].time))
                    members[event.worker] = len(found)
                    found.append(Membership(event.worker, event.node or "", lane, start_s, end_s))
                elif event.kind in DEPARTURES and event.worker in members:
                    index = members.pop(event.worker)
                    found[index] = replace(found[index], end_s=float(self.at(event.time)))
                    heapq.heappush(free, found[index].lane)
        return found

    def spans(self) -> list[tuple[str, float, float]]:
        """(use, start, end) of all time that did not go into the history's steps."""
        spans: list[tuple[str, float, float]] = []
        for index, fit in enumerate(self._fits):
            start = fit[0].time
            end = fit[-1].time
            began = next((e.time for e in fit if e.kind in ("join", "regroup")), end)
            waiting: float | None = None
            spans.append(("start-up", start, began))
            for event in fit:
                if event.kind == "stall":
                    spans.append(("stalls", event.time - (event.seconds or 0), event.time))
                elif event.kind == "rollback":
                    spans.append(("repeated", max(began, self._end_of(event.step)), event.time))
                elif event.kind == "waiting" and waiting is None and event.time > began:
                    waiting = event.time
                if waiting is not None and (event.kind == "regroup" or event is fit[-1]):
                    spans.append(("waiting", waiting, event.time))
                    waiting = None
            last = np.searchsorted(self._times, end, side="right") - 1
            kept = max(began, self._times[last]) if last >= 0 else began
            following = self._fits[index + 1][0] if index + 1 < len(self._fits) else None
            if following and following.step < fit[-1].step:
                spans.append(("repeated", kept, end))
            elif fit[-1].kind in ENDS:
                spans.append(("finishing", kept, end))
        return [(use, float(self.at(a)), float(self.at(b))) for use, a, b in spans if a < b]

    def wall_time(self) -> dict[str, float]:
        """Seconds for each of `USES`. They add up to `total_s`."""
        spans = sorted(self.spans(), key=lambda span: USES.index(span[0]))
        edges = np.unique([0, self.total_s, *(time for span in spans for time in span[1:])])
        uses = np.zeros(len(edges) - 1, dtype=int)
        for use, start, end in spans:
            uses[np.searchsorted(edges, start) : np.searchsorted(edges, end)] = USES.index(use)
        seconds = np.bincount(uses, np.diff(edges), len(USES))
        return dict(zip(USES, seconds.tolist(), strict=True))

    def _end_of(self, step: int) -> float:
        index = np.searchsorted(self._steps, step, side="right") - 1
        return float(self._times[index]) if index >= 0 else 0.0


def _fits(events: list[Event], times: np.ndarray) -> list[list[Event]]:
    """The events of each `fit()`. A fit that crashed, or still runs, ends with its last step."""
    fits: list[list[Event]] = []
    for event in sorted(events, key=lambda event: event.time):
        if not fits or event.kind in ("start", "resume"):
            fits.append([])
        fits[-1].append(event)
    for index, fit in enumerate(fits):
        limit = fits[index + 1][0].time if index + 1 < len(fits) else np.inf
        last = np.searchsorted(times, limit) - 1
        if last >= 0 and times[last] > fit[-1].time and fit[-1].kind not in ENDS:
            fit.append(Event("warning", fit[-1].step, float(times[last]), "the last step"))
    return fits
