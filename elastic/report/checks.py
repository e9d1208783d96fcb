"""The report's section on `faults.verify_every_steps`: the checked steps, and each dispute."""

import numpy as np

from elastic.report.charts import text
from elastic.report.text import count
from elastic.rundir.disputes import Dispute
from elastic.util.credentials import without_credentials

_MOST_RANGES = 300
_MOST_DISPUTES = 200


def summary(steps: np.ndarray, micro_batches: np.ndarray) -> str:
    """A line that opens to list the steps whose check was clean."""
    if not len(steps):
        return '<p class="empty">No check has been clean.</p>'
    found = _ranges(steps)
    listed = "; ".join(map(_words, found[-_MOST_RANGES:]))
    if earlier := sum(map(len, found[:-_MOST_RANGES])):
        listed = f"{count(earlier, 'earlier step')} (the history's column verified); {listed}"
    return (
        f"<details><summary>{count(len(steps), 'clean check')}, the last at step {steps[-1]:,}. "
        f"Micro-batches that were computed twice: {micro_batches.sum():,.0f}</summary>"
        f"<pre>Checked steps: {listed}</pre></details>"
    )


def table(disputes: list[Dispute]) -> str:
    if not disputes:
        return ""
    rows = [
        f'<tr><td>{text(each.event.step + 1)}</td><td><span class="state {outcome(each)}">'
        f"{_verdict(each)}</span></td><td>{_account(each)}</td></tr>"
        for each in disputes[-_MOST_DISPUTES:]
    ]
    cut = f"<p>The last {len(rows):,} of {len(disputes):,}. events.jsonl holds them all.</p>"
    return (
        f'{cut if len(rows) < len(disputes) else ""}<div class="scroll"><table>'
        f"<tr><th>disputed step</th><th>verdict</th><th>what happened</th></tr>{''.join(rows)}"
        "</table></div>"
    )


def outcome(dispute: Dispute) -> str:
    """Its style in report.css."""
    if not dispute.verdicts:
        return "unsettled"
    return "culprit" if _culprits(dispute) else "blameless"


def _culprits(dispute: Dispute) -> list[str]:
    return [f"worker {each.worker}" for each in dispute.verdicts if each.worker is not None]


def _verdict(dispute: Dispute) -> str:
    if not dispute.verdicts:
        return "unsettled"
    return text(", ".join(_culprits(dispute)) or "no culprit found")


def _account(dispute: Dispute) -> str:
    told = [each.message for each in (dispute.event, *dispute.verdicts, dispute.rollback) if each]
    return "\n".join(text(without_credentials(message)) for message in told)


def _ranges(steps: np.ndarray) -> list[range]:
    """`steps` as lone steps, and as runs of three or more that are evenly spaced."""
    gaps = np.diff(steps)
    run_ends = np.append(np.flatnonzero(np.diff(gaps)) + 1, len(gaps))
    found = []
    first = 0
    while first < len(steps):
        last = run_ends[np.searchsorted(run_ends[:-1], first, side="right")]
        if last - first < 2:
            last = first
        found.append(range(steps[first], steps[last] + 1, gaps[first] if last > first else 1))
        first = last + 1
    return found


def _words(steps: range) -> str:
    if len(steps) == 1:
        return f"{steps[0]:,}"
    return f"{steps[0]:,} to {steps[-1]:,}" + f" every {steps.step:,}" * (steps.step > 1)
