"""The history's text columns as HTML, whose size does not grow with the steps or the text."""

from html import escape

import numpy as np
import pyarrow as pa

from elastic.report.text import count
from elastic.util.printable import excerpt

_MOST_STEPS = 8
_NEWEST_CHARACTERS = 10_000
_OLDER_CHARACTERS = 2_000


def text_columns(history: pa.Table) -> list[str]:
    names = [field.name for field in history.schema if field.type == pa.string()]
    return [name for name in names if history[name].null_count < len(history)]


def by_step(history: pa.Table, name: str) -> str:
    """The column's newest text, and below it, folded, earlier ones from all over the run."""
    rows = np.flatnonzero(np.asarray(history[name].is_valid()))
    shown = rows[np.linspace(len(rows) - 1, 0, min(len(rows), _MOST_STEPS)).round().astype(int)]
    parts: list[str] = []
    for row in shown.tolist():
        is_newest = not parts
        most = _NEWEST_CHARACTERS if is_newest else _OLDER_CHARACTERS
        words = escape(excerpt(history[name][row].as_py(), most))
        # A browser drops a line break that follows <pre>, so the text's own first one stays.
        body = f'<pre class="scroll">\n{words}</pre>' if words else '<p class="empty">Empty.</p>'
        summary = f"<summary>step {history['step'][row].as_py():,}</summary>"
        parts.append(f"<details{' open' * is_newest}>{summary}{body}</details>")
    if len(shown) < len(rows):
        some = f"{len(shown)} of {count(len(rows), 'step')}"
        parts.append(f'<p class="empty">{some}. The history has them all.</p>')
    return "".join(parts)
