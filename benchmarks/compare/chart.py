"""A panel of bars for each row of the table, with its spread and its ratio."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.compare.table import Comparison, number, unit

COLUMNS = 3
OURS = "#1f6fb2"
THEIRS = "#b4b9bf"


def draw(compared: list[Comparison], path: Path) -> None:
    # Digests and a count that should be zero have no length to draw.
    shown = [one for one in compared if one.series and one.row.target and one.row.target.bound]
    if not shown:
        path.unlink(missing_ok=True)
        return
    columns = min(COLUMNS, len(shown))
    rows = math.ceil(len(shown) / columns)
    figure = Figure(figsize=(4.8 * columns, 1.9 * rows + 0.3), layout="constrained")
    for index, one in enumerate(shown, start=1):
        _panel(figure.add_subplot(rows, columns, index), one)
    figure.supxlabel("Bars: medians. Whiskers: range of rounds.", fontsize=8)
    figure.savefig(path, dpi=120)


def _panel(axes: Axes, one: Comparison) -> None:
    row = one.row
    bars = one.series
    if not row.against and row.ours in bars:
        bars = {row.ours: bars[row.ours]}  # a peer's seconds would hide our milliseconds
    factor, name = unit(row.figure, max(series.median for series in bars.values()))
    for place, (contender, series) in enumerate(bars.items()):
        middle, low, high = (
            factor * value for value in (series.median, min(series.values), max(series.values))
        )
        colour = OURS if contender == row.ours else THEIRS
        axes.barh(place, middle, xerr=[[middle - low], [high - middle]], color=colour, height=0.65)
        label = f" {'> ' if series.cut_off else ''}{number(middle)} {name}"
        axes.text(high, place, label, va="center", fontsize=8)

    axes.set_yticks(range(len(bars)), ["elastic" if n == row.ours else n for n in bars])
    axes.set_ylim(max(len(bars), 2) - 0.5, -0.5)
    axes.set_xlim(0, axes.get_xlim()[1] * 1.25)
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title(row.title, fontsize=10, loc="left")
    if one.ratio is not None:
        peer = row.against[0] if len(row.against) == 1 else "the best peer"
        axes.set_xlabel(f"{one.ratio:.2f} x {peer}", fontsize=8)
