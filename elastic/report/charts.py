"""The report's charts, as SVG whose size does not grow with the number of steps."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from typing import Any

import numpy as np

from elastic.events import Event
from elastic.report.text import count, duration, number
from elastic.report.timeline import DEPARTURES, Timeline
from elastic.util.printable import printable

POINTS = 500
_LEFT = 58
_RIGHT = 26
_TOP = 10
_BOTTOM = 24

Ticks = list[tuple[float, str]]


def text(words: object) -> str:
    return escape(printable(str(words)))


@dataclass(frozen=True)
class Dots:
    """One evaluation set's values of a metric."""

    name: str
    style: str
    values: np.ndarray


@dataclass(frozen=True)
class Plot:
    """Maps data coordinates to pixels, and draws SVG marks at them."""

    width: int
    height: int
    x_range: tuple[float, float]
    y_range: tuple[float, float]

    def x(self, value: np.ndarray | float) -> Any:
        return np.interp(value, self.x_range, (_LEFT, self.width - _RIGHT))

    def y(self, value: np.ndarray | float) -> Any:
        return np.interp(value, self.y_range, (self.height - _BOTTOM, _TOP))

    def points(self, x: np.ndarray, y: np.ndarray) -> str:
        return " ".join(f"{a:.1f},{b:.1f}" for a, b in zip(self.x(x), self.y(y), strict=True))

    def box(self, style: str, x: tuple[float, float], y: tuple[float, float], tip: str) -> str:
        left = self.x(x[0])
        right = self.x(x[1])
        top = self.y(y[1])
        bottom = self.y(y[0])
        return (
            f'<rect class="{style}" x="{left:.1f}" y="{top:.1f}" height="{bottom - top:.1f}" '
            f'width="{max(1.5, float(right - left)):.1f}"><title>{text(tip)}</title></rect>'
        )

    def dot(self, style: str, x: float, y: float, radius: float, tip: str) -> str:
        return (
            f'<circle class="{style}" cx="{self.x(x):.1f}" cy="{self.y(y):.1f}" r="{radius}">'
            f"<title>{text(tip)}</title></circle>"
        )

    def svg(self, label: str, x_ticks: Ticks, y_ticks: Ticks, marks: list[str]) -> str:
        axes = [
            f'<path class="grid" d="M{_LEFT} {self.y(y):.1f}H{self.width - _RIGHT}"/>'
            f'<text x="{_LEFT - 7}" y="{self.y(y) + 4:.1f}" text-anchor="end">{name}</text>'
            for y, name in y_ticks
        ] + [
            f'<text x="{self.x(x):.1f}" y="{self.height - 6}" text-anchor="middle">{name}</text>'
            for x, name in x_ticks
        ]
        return (
            f'<svg viewBox="0 0 {self.width} {self.height}" role="img" aria-label="{text(label)}">'
            f"{''.join(axes + marks)}</svg>"
        )


def curve(label: str, steps: np.ndarray, values: np.ndarray, evaluated: Sequence[Dots]) -> str:
    """A chart of `values` as a line and `evaluated` as dots. NaN marks a step without a value."""
    x, low, mean, high = _buckets(steps, values)
    buckets = [_buckets(steps, each.values, POINTS // len(evaluated)) for each in evaluated]
    seen = np.concatenate([low, high, *(means for _, _, means, _ in buckets)])
    if not len(seen):
        return '<p class="empty">No finite values.</p>'
    bottom = float(seen.min())
    top = float(seen.max())
    # One spike would flatten everything else on a linear scale.
    log = bottom > 0 and top > 30 * float(np.median(seen))
    if log:
        low, mean, high = (np.log10(part) for part in (low, mean, high))
        bottom, top = math.floor(math.log10(bottom)), math.ceil(math.log10(top))
        y_ticks = _ticks(bottom, top, lambda power: number(10.0**power), finest=1)
    else:
        margin = max((top - bottom) * 0.05, abs(top) * 0.01) or 1
        bottom, top = bottom - margin, top + margin
        y_ticks = _ticks(bottom, top, number)
    plot = Plot(540, 200, (0, float(steps[-1])), (bottom, top))
    band = f"{plot.points(x, low)} {plot.points(x[::-1], high[::-1])}"
    line = f"{plot.points(x, mean)} {plot.points(x[-1:], mean[-1:])}"  # so a lone point shows
    marks = [f'<polygon class="band" points="{band}"/><polyline class="line" points="{line}"/>']
    for each, (dots_x, _, dots, _) in zip(evaluated, buckets, strict=True):
        for step, y, value in zip(dots_x, np.log10(dots) if log else dots, dots, strict=True):
            tip = f"{each.name}, step {step:,.0f}: {number(value)}"
            marks.append(plot.dot(each.style, step, y, 3.2, tip))
    return plot.svg(label, _ticks(0, plot.x_range[1], number, finest=1), y_ticks, marks)


def throughput(timeline: Timeline, batch_size: int) -> str:
    ends = timeline.step_ends()
    if not len(ends) or not timeline.total_s:
        return '<p class="empty">No steps yet.</p>'
    # Several steps to a bucket, or the line would only show which buckets held one more.
    edges = np.linspace(0, timeline.total_s, max(2, min(POINTS // 2, len(ends) // 4)) + 1)
    rates = np.diff(np.interp(edges, ends, np.arange(1, len(ends) + 1))) / edges[1] * batch_size
    plot = Plot(1120, 150, (0, timeline.total_s), (0, rates.max() * 1.08 or 1))
    points = plot.points(np.repeat(edges, 2), np.pad(np.repeat(rates, 2), 1))
    marks = [f'<polygon class="band" points="{points}"/><polyline class="line" points="{points}"/>']
    return plot.svg("throughput", _time_ticks(timeline), _ticks(*plot.y_range, number), marks)


def workers(timeline: Timeline, events: list[Event]) -> str:
    """A chart of each worker's time as a member, with joins, departures and stalls."""
    members = timeline.memberships()
    if not members or not timeline.total_s:
        return '<p class="empty">No worker has joined.</p>'
    lanes = max(member.lane for member in members) + 1
    lane_px = min(26.0, 400 / lanes)
    # Stalls get a strip of their own below the lanes: a few hundred would hide them.
    strip = -14 / lane_px
    height = round((lanes - strip) * lane_px) + _TOP + _BOTTOM
    plot = Plot(1120, height, (0, timeline.total_s), (strip, lanes))
    bars = []
    dots = []
    lane_of = {}
    for member in members:
        span = (member.start_s, member.end_s)
        y = member.lane + 0.5
        name = f"worker {member.worker}"
        tip = f"{name}, {duration(span[1] - span[0])}, node {member.node[:8] or 'unknown'}"
        bars.append(plot.box("member", span, (y - 0.36, y + 0.36), tip))
        if lane_px > 18 and plot.x(span[1]) - plot.x(span[0]) > 75:
            x = plot.x(span[0]) + 10
            bars.append(f'<text class="name" x="{x:.1f}" y="{plot.y(y) + 4:.1f}">{name}</text>')
        lane_of.update({(member.worker, time): y for time in span})
    for use, start, end in timeline.spans():
        if use in ("stalls", "waiting", "repeated"):
            rows = (strip, 0) if use == "stalls" else (0, lanes)
            bars.append(plot.box(use, (start, end), rows, f"{use}: {duration(end - start)}"))
    for event in sorted(events, key=lambda event: event.kind != "join"):  # departures on top
        time = float(timeline.at(event.time))
        if event.kind in ("join", *DEPARTURES):
            # A worker that died without being a member has no lane, so its dot sits on the axis.
            y = lane_of.get((event.worker or 0, time), 0)
            tip = f"step {event.step}, {event.kind}: {event.message[:200]}"
            dots.append(plot.dot(event.kind, time, y, round(max(2.5, lane_px / 5), 1), tip))
        elif event.kind == "resume":
            tip = f"resumed from step {event.step}"
            dots.append(plot.box("resume", (time, time), (0, lanes), tip))
    return plot.svg(f"up to {count(lanes, 'worker')}", _time_ticks(timeline), [], bars + dots)


def checks(steps: np.ndarray, last_step: int, disputed: list[tuple[int, str]]) -> str:
    """A strip with a mark for the checked `steps`, under a dot for each (step, style) disputed."""
    end = max(1, last_step, *(step for step, _ in disputed))
    plot = Plot(1120, 64, (0, end), (0, 1))
    # Checks that lie too close to be told apart share a mark.
    starts = np.flatnonzero(np.diff(steps * POINTS // end, prepend=-1))
    marks = []
    for group in np.split(steps, starts)[1:]:
        first = int(group[0])
        last = int(group[-1])
        where = f"step {first:,}" if first == last else f"steps {first:,} to {last:,}"
        tip = f"{where}: {count(len(group), 'clean check')}"
        marks.append(plot.box("check", (first, last), (0, 0.55), tip))
    for step, style in disputed[-POINTS:]:
        marks.append(plot.dot(style, step, 0.85, 4.5, f"step {step:,}: dispute"))
    return plot.svg("checks", _ticks(0, end, number, finest=1), [], marks)


def _buckets(steps: np.ndarray, values: np.ndarray, most: int = POINTS) -> tuple[np.ndarray, ...]:
    """The (step, lowest, mean, highest) of up to `most` buckets, so that no spike is lost."""
    finite = np.isfinite(values)
    steps, values = steps[finite], np.clip(values[finite], -1e100, 1e100)
    starts = np.arange(0, len(values), max(1, math.ceil(len(values) / max(1, most))))
    sizes = np.diff(starts, append=len(values))
    return (
        np.add.reduceat(steps, starts) / sizes,
        np.minimum.reduceat(values, starts),
        np.add.reduceat(values, starts) / sizes,
        np.maximum.reduceat(values, starts),
    )


def _ticks(low: float, high: float, name: Callable[[float], str], finest: float = 1e-300) -> Ticks:
    rough = max((high - low) / 6, finest)
    power = 10.0 ** math.floor(math.log10(rough))
    gap = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)
    return [(i * gap, name(i * gap)) for i in range(math.ceil(low / gap), int(high // gap) + 1)]


def _time_ticks(timeline: Timeline) -> Ticks:
    total = timeline.total_s
    size, unit = (3600, "h") if total > 3 * 3600 else (60, "min") if total > 300 else (1, "s")
    ticks = _ticks(0, total / size, lambda value: f"{number(value)} {unit}")
    return [(value * size, name) for value, name in ticks]
