"""Medians, spread, ratios and verdicts, as a Markdown table."""

from dataclasses import dataclass, field
from statistics import median
from typing import Any, Literal

from benchmarks.compare.figures import median_interval
from benchmarks.compare.measures import ROWS, Row
from benchmarks.compare.results import Results


@dataclass(frozen=True)
class Series:
    """One contender's figure in each round."""

    values: list[Any]
    cut_off: bool
    """A round was stopped before it finished, so the true figure is larger."""
    beside: dict[str, float] = field(default_factory=dict)
    """The medians of the row's further figures, by key."""

    @property
    def median(self) -> float:
        return median(self.values)


@dataclass(frozen=True)
class Comparison:
    row: Row
    series: dict[str, Series]
    ratio: float | None
    verdict: Literal["met", "missed", "not measured"]
    remarks: list[str]
    pairs: list[float] = field(default_factory=list)
    """For a paired row: the ratio of each window."""


def compare(row: Row, results: Results) -> Comparison:
    named = [row.ours, *row.against]
    others = [
        name
        for name in results.experiments.get(row.experiment, {})
        if row.target and name not in named and not name.startswith("elastic")
    ]
    series = {}
    for name in named + others:
        rounds = results.rounds(row.experiment, name)
        if values := [one[row.figure] for one in rounds if one.get(row.figure) is not None]:
            cut_off = row.open_ended and any(one.get("cut_off") for one in rounds)
            whole = [one for one in rounds if row.figure in one]
            beside = {key: median(one[key] for one in whole) for _, key in row.beside}
            series[name] = Series(values, cut_off, beside)

    ours = series.get(row.ours)
    peers = [series[name] for name in row.against if name in series]
    remarks = _remarks(named, row.experiment, results)
    if ours is None or (row.against and not peers):
        return Comparison(row, series, None, "not measured", remarks)

    ratio = None
    if row.target is None:
        met = len({value for one in [ours, *peers] for value in one.values}) == 1
    elif row.paired:
        return _compare_pairs(row, results, series, remarks)
    elif row.target.relative:
        best = (max if row.target.more_is_better else min)(peer.median for peer in peers)
        ratio = ours.median / best if best else float("inf")
        met = row.target.holds(ratio) and not ours.cut_off
        if not met and all(peer.cut_off for peer in peers if peer.median == best):
            remarks.append("the best peer was cut off")
            return Comparison(row, series, None, "not measured", remarks)
    else:
        # A bound of zero is a promise for every round, not for the typical one.
        met = row.target.holds(ours.median if row.target.bound else max(ours.values))
        met &= not ours.cut_off
    return Comparison(row, series, ratio, "met" if met else "missed", remarks)


def _compare_pairs(
    row: Row, results: Results, series: dict[str, Series], remarks: list[str]
) -> Comparison:
    assert row.target
    sides = (results.rounds(row.experiment, name) for name in (row.ours, *row.against))
    pairs = [
        own_s / other_s
        for own, other in zip(*sides, strict=False)
        if own["invocation"] == other["invocation"] and row.figure in own and row.figure in other
        for own_s, other_s in zip(own["window_steps_s"], other["window_steps_s"], strict=True)
    ]
    if (interval := median_interval(pairs)) is None:
        return Comparison(row, series, None, "not measured", remarks)
    if len(set(map(row.target.holds, interval))) > 1:
        remarks.append("the interval includes the bound")
    ratio = median(pairs)
    met = row.target.holds(ratio)
    return Comparison(row, series, ratio, "met" if met else "missed", remarks, pairs)


def _remarks(names: list[str], experiment: str, results: Results) -> list[str]:
    remarks = []
    invocations = set()
    for name in names:
        rounds = results.rounds(experiment, name)
        invocations |= {one["invocation"] for one in rounds}
        if not rounds:
            remarks.append(f"{name} not run")
        for key, word in (("error", "failed"), ("skipped", "skipped")):
            remarks += sorted({f"{name} {word}: {one[key]}" for one in rounds if key in one})
    return remarks + (["not interleaved"] if len(invocations) > 1 else [])


def comparisons(results: Results) -> list[Comparison]:
    return [compare(row, results) for row in ROWS if row.experiment in results.experiments]


def unit(figure: str, typical: float) -> tuple[float, str]:
    """The factor and the name under which a figure reads best."""
    if figure == "samples_per_s":
        return 1, "samples/s"
    if figure.endswith(("_bytes", "_bytes_per_step")):
        return 2**-20, "MiB"
    if figure.endswith("_share"):
        return 100, "%"
    if figure.endswith("_s"):
        return (1000, "ms") if typical < 1 else (1, "s")
    return 1, ""


def number(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"


def describe_target(row: Row) -> str:
    if row.target is None:
        return "same bits"
    if row.target.relative:
        peer = row.against[0] if len(row.against) == 1 else "the best peer"
        return f"{row.target.relation} {row.target.bound:.3g} x {peer}"
    return f"{row.target.relation} {_amount(row.figure, row.target.bound)}"


def _cell(row: Row, series: Series) -> str:
    if row.target is None:
        return ", ".join(sorted({value[:8] for value in series.values}))
    factor, name = unit(row.figure, series.median)
    text = f"{'> ' if series.cut_off else ''}{number(series.median * factor)} {name}".strip()
    if len(series.values) > 1:
        low, high = (number(pick(series.values) * factor) for pick in (min, max))
        text += f" ({low}-{high}, n={len(series.values)})"
    beside = [f"{label} {_amount(key, series.beside[key])}" for label, key in row.beside]
    return ", ".join([text, *beside])


def _amount(figure: str, value: float) -> str:
    factor, name = unit(figure, value)
    return f"{number(value * factor)} {name}".strip()


def _ratio_cell(one: Comparison) -> str:
    if one.ratio is None:
        return ""
    if (interval := median_interval(one.pairs)) is None:
        return f"{one.ratio:.3f}"
    return f"{one.ratio:.3f} (95%: {interval[0]:.3f}-{interval[1]:.3f}, {len(one.pairs)} pairs)"


def markdown(compared: list[Comparison]) -> str:
    lines = [["Measure", "elastic", "Peers", "Ratio", "Target", "Verdict"], ["---"] * 6]
    for one in compared:
        cells = {name: _cell(one.row, series) for name, series in one.series.items()}
        ours = cells.pop(one.row.ours, "")
        remarks = f" ({'; '.join(one.remarks)})" if one.remarks else ""
        lines.append(
            [
                one.row.title,
                ours,
                "; ".join(f"{name} {cell}" for name, cell in cells.items()),
                _ratio_cell(one),
                describe_target(one.row),
                " ".join((one.verdict + remarks).split()),
            ]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
