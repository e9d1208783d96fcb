"""A run's status as text for people, and as JSON for programs."""

import json
import math
import time
from dataclasses import asdict

from elastic.control.lookup import Recorded
from elastic.rundir.storage import Folder
from elastic.status import RunStatus, WorkerInfo

NODE_DIGITS = 8
_RESUME = "The same run.name and run.storage_path resume it from its newest checkpoint."


def as_json(run: Folder, status: RunStatus | Recorded) -> str:
    values = {"run": str(run), "live": isinstance(status, RunStatus), **asdict(status)}
    if status.loss is not None and not math.isfinite(status.loss):
        values["loss"] = None  # JSON has no NaN
    return json.dumps(values)


def as_text(run: Folder, status: RunStatus | Recorded) -> str:
    lines = _live(status) if isinstance(status, RunStatus) else _recorded(status)
    return "\n".join([f"{run}: {status.state}", *filter(None, lines)])


def _loss(loss: float | None) -> str:
    return "" if loss is None else f", loss {loss:.5g}"


def _recorded(status: Recorded) -> list[str]:
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(status.time))
    ended = status.state not in ("running", "crashed")
    return [
        f"step {status.step}{_loss(status.loss)}, {'ended' if ended else 'last seen'} {when}",
        status.message,
        "" if status.state in ("running", "finished") else _RESUME,
    ]


def _live(status: RunStatus) -> list[str]:
    total = f" of {status.total_steps}" if status.total_steps else ""
    members = sum(worker.state in ("training", "leaving") for worker in status.workers)
    return [
        status.waiting_for,
        f"step {status.step}{total}{_loss(status.loss)}, {status.samples_per_s:,.1f} samples/s",
        f"{members} of {status.target_workers} workers, generation {status.generation}, "
        f"stalled {status.stall_s:.1f} s, goodput {status.goodput:.0%}",
        *_table(status.workers),
    ]


def _table(workers: tuple[WorkerInfo, ...]) -> list[str]:
    if not workers:
        return []
    nodes = {worker.node for worker in workers}
    digits = NODE_DIGITS
    while len({node[:digits] for node in nodes}) < len(nodes):  # `drain` needs a unique prefix
        digits += 1
    rows = [["WORKER", "STATE", "NODE", "ADDRESS", "PID", "SHARE"]] + [
        [str(w.id), w.state, w.node[:digits], w.address, str(w.pid or ""), f"{w.share:.0%}"]
        for w in workers
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            (cell or "-").ljust(width) for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    ]
