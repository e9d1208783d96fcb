"""report.html: a run on one page, with no scripts and nothing to fetch."""

import shlex
import time
from collections import Counter
from collections.abc import Iterable
from importlib import resources
from typing import Any

import numpy as np
import pyarrow as pa
import yaml

from elastic.events import Event
from elastic.report import charts, checks, evaluations, samples
from elastic.report.charts import text
from elastic.report.spikes import spikes
from elastic.report.text import count, duration, number
from elastic.report.timeline import Timeline
from elastic.rundir.disputes import VERIFIED, check_interval, disputes
from elastic.rundir.history import COLUMNS, read_events, read_history
from elastic.rundir.lease import LAPSE_S, read_run
from elastic.rundir.settings import read_spans
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials

_MOST_EVENTS = 1000
_MOST_METRICS = 24
_MOST_TEXTS = 12
_COLORS = 8
_STATES = {"finish": "finished", "stop": "stopped", "failure": "failed"}
_USES = {
    "steps": "steps and evaluations",
    "start-up": "start-up",
    "stalls": "stalls",
    "waiting": "waiting for workers",
    "repeated": "steps that were repeated",
    "finishing": "last evaluation and save",
}
_CHECKS = {
    "check": "clean check",
    "culprit": "dispute with a culprit",
    "blameless": "dispute with none",
    "unsettled": "unsettled dispute",
}


def write_report(run: Folder) -> str:
    """Write `report.html` into the run's folder, and return its location."""
    run.write("report.html", render(run).encode())
    return str(run / "report.html")


def render(run: Folder) -> str:
    history = read_history(run)
    events = read_events(run)
    config = run.read("config.yaml").decode(errors="replace") if run.exists("config.yaml") else ""
    timeline = Timeline(events, _column(history, "step"), _column(history, "time"))
    state, error = _state(run, events)
    batch_size = _batch_size(config)
    verified = np.full(len(history), np.nan)
    if VERIFIED in history.column_names and _verifies(config, events):
        verified = _column(history, VERIFIED)
        history = history.drop_columns(VERIFIED)
    marks = {"join": "join", "death": "death or eviction", "leave": "leave", "stalls": "stall"}
    curves = evaluations.curves(history)
    first = [_curve(history, name, curves) for name in ("loss", "grad_norm")]
    further = [_curve(history, name, curves) for name in _metrics(curves)]
    body = [
        f'<h1>{text(run.name)} <span class="state {state}">{state}</span></h1>',
        f'<pre class="error">{_lines(error)}</pre>' if error else "",
        _figures(history, events, timeline, curves.get("loss", {})),
        f'<div class="pair">{"".join(first)}</div>',
        _spikes(run, history),
        _checks(history, verified, events),
        _card("Workers", charts.workers(timeline, events), _legend(marks.items())),
        _card(
            "Samples a second" if batch_size else "Steps a second",
            charts.throughput(timeline, batch_size or 1),
        ),
        _card("Where the wall time went", _wall_time(timeline)),
        f'<div class="pair">{"".join(further)}</div>',
        _texts(history),
        _card("Events", _event_table(events, timeline)),
        _card("Config", f"<pre>{_lines(config)}</pre>") if config else "",
    ]
    style = resources.files("elastic.report").joinpath("report.css").read_text()
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{text(run.name)}</title><style>{style}</style></head>"
        f"<body>{''.join(body)}</body></html>\n"
    )


def _state(run: Folder, events: list[Event]) -> tuple[str, str]:
    """How the last `fit()` ended, and its error. Without a closing event, `run.json` tells."""
    last = next((e for e in reversed(events) if e.kind in (*_STATES, "start", "resume")), None)
    if last and last.kind in _STATES:
        return _STATES[last.kind], last.message if last.kind == "failure" else ""
    info = read_run(run) or {}
    if info.get("state") in _STATES.values():
        return info["state"], info.get("error", "")
    return "running" if time.time() - info.get("heartbeat", 0) < LAPSE_S else "crashed", ""


def _batch_size(config: str) -> int | None:
    try:
        return int(yaml.safe_load(config)["train"]["global_batch_size"])
    except (yaml.YAMLError, KeyError, TypeError, ValueError):
        return None


def _verifies(config: str, events: list[Event]) -> bool:
    """config.yaml has only the last `fit()`'s settings, and a dispute tells of earlier ones."""
    return check_interval(config) is not None or any(event.kind == "dispute" for event in events)


def _column(history: pa.Table, name: str) -> np.ndarray:
    """A column as floats, with NaN where it has no value."""
    if name not in history.column_names or history[name].type == pa.string():
        return np.full(len(history), np.nan)
    return history[name].cast(pa.float64()).to_numpy()


def _last(history: pa.Table, name: str) -> str | None:
    values = history[name].drop_null() if name in history.column_names else []
    return number(values[-1].as_py()) if len(values) else None


def _figures(
    history: pa.Table, events: list[Event], timeline: Timeline, losses: dict[str, str]
) -> str:
    kinds = Counter(event.kind for event in events)
    seconds = timeline.wall_time()
    figures: dict[str, Any] = {
        "steps": f"{len(history):,}",
        "last loss": _last(history, "loss"),
        **{f"last {column}": _last(history, column) for column in losses.values()},
        "wall time": duration(timeline.total_s),
        "workers lost": kinds["death"] + kinds["eviction"],
        "in stalls": duration(seconds["stalls"]),
        "rollbacks": kinds["rollback"],
        "recoveries": kinds["recovery"] or None,
        "disputes": kinds["dispute"] or None,
        "resumes": kinds["resume"] or None,
        "steps skipped": int(np.nansum(_column(history, "skipped"))) or None,
    }
    cells = [f"<div><b>{v}</b>{text(name)}</div>" for name, v in figures.items() if v is not None]
    return f'<div class="figures">{"".join(cells)}</div>'


def _metrics(curves: dict[str, dict[str, str]]) -> list[str]:
    """The names of the curves beyond loss and norm."""
    names = sorted(curves, key=lambda name: name.startswith("data_"))  # a Mixture's many go last
    return [name for name in dict.fromkeys(["lr", *names]) if name != "loss"][:_MOST_METRICS]


def _curve(history: pa.Table, name: str, curves: dict[str, dict[str, str]]) -> str:
    """A metric in training, and in the evaluation of each set."""
    title = {"loss": "Loss", "grad_norm": "Gradient norm", "lr": "Learning rate"}.get(name, name)
    steps, values = (_column(history, n) for n in ("step", name))
    sets = list(dict.fromkeys(each for by_set in curves.values() for each in by_set))
    evaluated = []
    for each, column in curves.get(name, {}).items():
        color = sets.index(each) % _COLORS  # the same in every chart
        style = f"evaluation set-{color}" if color else "evaluation"
        if np.isfinite(scores := _column(history, column)).any():
            evaluated.append(charts.Dots(each or "evaluation", style, scores))
    notes = _legend((dots.style, dots.name) for dots in evaluated) if evaluated else ""
    if name in COLUMNS and (bad := int((~np.isfinite(values)).sum())):
        notes += f'<span class="legend">not finite at {count(bad, "step")}</span>'
    return _card(f"{title} by step", charts.curve(title, steps, values, evaluated), notes)


def _texts(history: pa.Table) -> str:
    names = samples.text_columns(history)
    cards = [_card(name, samples.by_step(history, name)) for name in names[:_MOST_TEXTS]]
    if more := len(names) - len(cards):
        cards.append(f'<p class="empty">The history has {count(more, "more text column")}.</p>')
    return "".join(cards)


def _spikes(run: Folder, history: pa.Table) -> str:
    steps, loss, norm = (_column(history, name) for name in ("step", "loss", "grad_norm"))
    # A step of train.skip_steps has no loss, and is no spike.
    left_out = [
        step for span in read_spans(run) for step in span.config["train"].get("skip_steps", ())
    ]
    kept = ~(np.isin(steps, left_out) & np.isnan(loss))
    steps, loss, norm = steps[kept], loss[kept], norm[kept]
    rows = []
    for row in spikes(loss, norm):
        cells = [f"{steps[row]:.0f}"]
        for values in (loss, norm):
            cells.append(number(values[row]) + (f" after {number(values[row - 1])}" if row else ""))
        cells.append(f"elastic replay {shlex.quote(str(run))} {cells[0]}")
        rows.append(f"<tr>{''.join(f'<td>{text(cell)}</td>' for cell in cells)}</tr>")
    head = "<tr><th>step</th><th>loss</th><th>gradient norm</th><th>to see its samples</th></tr>"
    return _card("Spikes", f"<table>{head}{''.join(rows)}</table>") if rows else ""


def _checks(history: pa.Table, verified: np.ndarray, events: list[Event]) -> str:
    steps = _column(history, "step").astype(int)
    is_checked = np.isfinite(verified)
    found = disputes(events)
    if not (is_checked.any() or found):
        return ""
    disputed = [(each.event.step + 1, checks.outcome(each)) for each in found]
    shown = {"check", *(style for _, style in disputed)}
    parts = [
        charts.checks(steps[is_checked], int(steps.max(initial=0)), disputed),
        checks.summary(steps[is_checked], verified[is_checked]),
        checks.table(found),
    ]
    legend = _legend(each for each in _CHECKS.items() if each[0] in shown)
    return _card("Checks by step", "".join(parts), legend)


def _wall_time(timeline: Timeline) -> str:
    if not timeline.total_s:
        return '<p class="empty">Nothing has run yet.</p>'
    seconds = timeline.wall_time()
    shares = {use: seconds[use] / timeline.total_s for use in _USES if seconds[use]}
    bar = "".join(
        f'<i class="{use}" style="width:{share:.3%}"></i>' for use, share in shares.items()
    )
    names = {use: f"{_USES[use]} {duration(seconds[use])} ({shares[use]:.1%})" for use in shares}
    return f'<div class="stack">{bar}</div>{_legend(names.items())}'


def _event_table(events: list[Event], timeline: Timeline) -> str:
    rows = [
        f"<tr><td>{duration(float(timeline.at(event.time)))}</td><td>{text(event.step)}</td>"
        f"<td>{text(event.kind)}</td><td>{_lines(event.message)}</td></tr>"
        for event in events[-_MOST_EVENTS:]
    ]
    cut = f"<p>The last {len(rows):,} of {len(events):,}. events.jsonl holds them all.</p>"
    return (
        f'{cut if len(rows) < len(events) else ""}<div class="scroll"><table>'
        f"<tr><th>time</th><th>step</th><th>kind</th><th>message</th></tr>{''.join(rows)}"
        "</table></div>"
    )


def _card(title: str, content: str, notes: str = "") -> str:
    return f"<section><header><h2>{text(title)}</h2>{notes}</header>{content}</section>"


def _legend(names: Iterable[tuple[str, str]]) -> str:
    keys = [f'<span><i class="{style}"></i>{text(name)}</span>' for style, name in names]
    return f'<span class="legend">{"".join(keys)}</span>'


def _lines(words: str) -> str:
    return "\n".join(map(text, without_credentials(words).splitlines()))
