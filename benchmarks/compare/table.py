"""Medians, spread, ratios and verdicts, as a Markdown table."""

from dataclasses import dataclass
from statistics import median
from typing import Any, Literal

from benchmarks.compare.measures import ROWS, Row
from benchmarks.compare.results import Results


@dataclass(frozen=True)
class Series:
    """One contender's figure in each round."""

    values: list[Any]
    cut_off: bool
    """A round was stopped before it finished, so the true figure is larger."""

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
            cut_off = row.figure == "finish_s" and any(one.get("cut_off") for one in rounds)
            series[name] = Series(values, cut_off)

    ours = series.get(row.ours)
    peers = [series[name] for name in row.against if name in series]
    remarks = _remarks(named, row.experiment, results)
    if ours is None or (row.against and not peers):
        return Comparison(row, series, None, "not measured", remarks)

    ratio = None
    if row.target is None:
        met = len({value for one in [ours, *peers] for value in one.values}) == 1
    elif row.target.relative:
        best = (max if row.target.relation == "at least" else min)(peer.median for peer in peers)
        ratio = ours.median / best if best else float("inf")
        met = row.target.holds(ratio) and not ours.cut_off
        if not met and all(peer.cut_off for peer in peers if peer.median == best):
            remarks.append("the best peer was cut off")
            return Comparison(row, series, None, "not measured", remarks)
    else:
        # A bound of zero is a promise for every round, not for the typical one.
        met = row.target.holds(ours.median if row.target.bound else max(ours.values))
    return Comparison(row, series, ratio, "met" if met else "missed", remarks)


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
    if figure.endswith("_bytes"):
        return 2**-20, "MiB"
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
    factor, name = unit(row.figure, row.target.bound)
    return f"{row.target.relation} {number(row.target.bound * factor)} {name}".strip()


def _cell(row: Row, series: Series) -> str:
    if row.target is None:
        return ", ".join(sorted({value[:8] for value in series.values}))
    factor, name = unit(row.figure, series.median)
    text = f"{'> ' if series.cut_off else ''}{number(series.median * factor)} {name}".strip()
    if len(series.values) == 1:
        return text
    low, high = (number(pick(series.values) * factor) for pick in (min, max))
    return f"{text} ({low}-{high}, n={len(series.values)})"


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
                "" if one.ratio is None else f"{one.ratio:.3f}",
                describe_target(one.row),
                " ".join((one.verdict + remarks).split()),
            ]
        )
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
