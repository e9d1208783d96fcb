"""Computing figures from a list of finished steps, without clocks or processes."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from statistics import median

from benchmarks.compare.journal import Step

WINDOW = 3
"""Steps after a change in which its gap is sought: a system may notice a step or two late."""


@dataclass(frozen=True)
class Stall:
    gap_s: float
    usual_s: float
    """The usual time of the step that ended the gap."""
    redone_steps: int
    unfinished_s: float
    """How long the step under way had run when a worker was killed in it."""

    @property
    def seconds(self) -> float:
        return max(0.0, self.gap_s - self.usual_s) + self.redone_steps * self.usual_s

    @property
    def beyond_unfinished_s(self) -> float:
        return max(0.0, self.seconds - self.unfinished_s)


def gaps(steps: Sequence[Step]) -> list[float]:
    return [after.time - before.time for before, after in pairwise(steps)]


def usual_step_s(steps: Sequence[Step], workers: int) -> float:
    """The median gap between consecutive steps that both had this many workers."""
    return median(
        after.time - before.time
        for before, after in pairwise(steps)
        if before.workers == after.workers == workers and after.step == before.step + 1
    )


def kill_stall(steps: Sequence[Step], killed: float, usual: Mapping[int, float]) -> Stall:
    """The stall at a kill at time `killed`. `usual` is the step time by number of workers."""
    first = next(index for index, step in enumerate(steps) if step.time > killed)
    window = list(steps[first - 1 : first + 1])
    for step in steps[first + 1 : first + WINDOW]:
        if step.workers > window[-1].workers:
            break  # the replacement's join is another stall
        window.append(step)
    return _stall(window, usual, killed)


def join_stall(steps: Sequence[Step], asked: float, usual: Mapping[int, float]) -> Stall:
    first = next(
        index
        for index, (before, after) in enumerate(pairwise(steps), start=1)
        if after.time > asked and after.workers > before.workers
    )
    return _stall(steps[max(0, first - 2) : first + WINDOW], usual, killed=None)


def _stall(window: Sequence[Step], usual: Mapping[int, float], killed: float | None) -> Stall:
    # Less the usual time: an ordinary step of one worker can outlast a join and a step of two.
    before, after = max(
        pairwise(window), key=lambda pair: pair[1].time - pair[0].time - usual[pair[1].workers]
    )
    return Stall(
        gap_s=after.time - before.time,
        usual_s=usual[after.workers],
        redone_steps=redone_steps(window),
        unfinished_s=0.0 if killed is None else max(0.0, killed - before.time),
    )


def redone_steps(steps: Sequence[Step]) -> int:
    """Finished steps that were undone, and so have to be done again."""
    return sum(max(0, before.step + 1 - after.step) for before, after in pairwise(steps))


def progress(steps: Sequence[Step], at: float) -> float:
    """The highest step finished by time `at`, plus the part of the next that lies before it."""
    earlier = [step for step in steps if step.time <= at]
    highest = max(step.step for step in earlier)
    later = steps[len(earlier) :]
    if not later or later[0].step <= highest:
        return highest
    return highest + (at - earlier[-1].time) / (later[0].time - earlier[-1].time)


def carried_per_step(readings: Sequence[tuple[float, int]], steps: Sequence[Step]) -> float:
    """From a counter's (time, value) readings. The link is idle just after a step's end."""
    first, last = (
        next(value for time, value in readings if time >= step.time)
        for step in (steps[0], steps[-1])
    )
    return (last - first) / (len(steps) - 1)


def window_steps_s(
    steps: Sequence[Step], turns: Sequence[tuple[float, float]], edges: Sequence[float]
) -> list[float]:
    """The mean step between each two `edges`, on a clock that runs only during `turns`."""

    def own(time: float) -> float:
        return sum(min(time, end) - began for began, end in turns if began < time)

    own_steps = [replace(step, time=own(step.time)) for step in steps]
    return [
        (end - began) / (progress(own_steps, end) - progress(own_steps, began))
        for began, end in pairwise(map(own, edges))
    ]


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The sign test's 95% interval for the median, if there are enough values for one."""
    ordered = sorted(values)
    count = len(ordered)
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
    rank = sum(tail <= 0.025 for tail in tails)
    return (ordered[rank - 1], ordered[-rank]) if rank else None


def lost_samples(tally: Iterable[float]) -> int:
    """Samples whose own weight never moved: see `workloads.Model`."""
    return sum(weight == 0 for weight in tally)


def checkpoint_pause_s(steps: Sequence[Step], every: int) -> float:
    """What a save adds, whether to the gap before its step's end or to the one after."""
    by_phase: dict[int, list[float]] = {phase: [] for phase in range(every)}
    for step, gap in zip(steps[1:], gaps(steps), strict=True):
        if step.step >= every:
            by_phase[step.step % every].append(gap)
    usual = median(gap for phase in range(2, every) for gap in by_phase[phase])
    return max(0.0, median(by_phase[0]) - usual, median(by_phase[1]) - usual)
