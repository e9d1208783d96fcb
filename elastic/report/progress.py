"""A run's progress: a live bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections import deque
from typing import Any, Self, TextIO

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from elastic.callbacks import Callback
from elastic.errors import ElasticError
from elastic.events import Event
from elastic.protocol.records import is_evaluated
from elastic.report.text import count, duration, number
from elastic.status import RunStatus
from elastic.util.printable import printable

_STYLES = {
    **dict.fromkeys(["death", "eviction", "rollback", "drift", "dispute", "verdict"], "red"),
    **dict.fromkeys(["waiting", "stall", "warning", "drain", "coordinator", "recovery"], "yellow"),
    **dict.fromkeys(["join", "finish"], "green"),
}
_ENDS = ("finish", "stop", "failure")
# Joins and deaths say what a regroup would, a rebalance is routine, and fit() raises a failure.
_HIDDEN = ("regroup", "rebalance", "failure")
_MOST_CHARACTERS = 40


class ProgressDisplay(Callback):
    """Shows a run on `stream`, by default the standard output.

    Lines that could come at every step come at most once in `interval_s`. As a context manager
    it restores the terminal however `fit()` ends.
    """

    def __init__(self, stream: TextIO | None = None, interval_s: float = 5.0) -> None:
        stream = stream or sys.stdout
        self._console = Console(file=stream, force_terminal=stream.isatty(), highlight=False)
        self._console.on_broken_pipe = lambda: None  # type: ignore[method-assign]
        self._interval_s = interval_s
        self._live: Live | None = None
        self._printed_at: dict[str, float] = {}
        self._status: RunStatus | None = None
        self._marks: deque[tuple[int, float]] = deque(maxlen=30)
        self._step_s: float | None = None
        self._unprinted: dict[str, Any] | None = None

    def __enter__(self) -> Self:
        terminal = self._console.is_terminal and not self._console.is_dumb_terminal
        if terminal and not self._live:
            self._live = Live(
                console=self._console,
                get_renderable=self._bar,
                transient=True,
                # rich would send a redirected stream to this console, wherever it went before.
                redirect_stdout=self._console.file is sys.stdout,
                redirect_stderr=sys.stderr.isatty(),
            )
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()
            self._live = None
        self._print_last_step()

    def on_step(self, record: dict[str, Any]) -> None:
        self._time(record["step"], record["time"])
        self._unprinted = record
        if is_evaluated(record):
            due = self._due("evaluation", self._interval_s / 5)
        else:
            due = not self._live and self._due("step", self._interval_s)
        if due:
            self._print_last_step()

    def on_event(self, event: Event) -> None:
        if event.kind in ("start", "resume", "rollback"):
            self._marks.clear()
            self._unprinted = None
            self.__enter__()
        if event.kind in _ENDS:
            self.__exit__()
        frequent = event.kind == "checkpoint"
        if event.kind in _HIDDEN or (frequent and not self._due(event.kind, self._interval_s)):
            return
        first, *more = event.message.split("\n")
        first = f"Warning: {first}" if event.kind == "warning" else first
        self._print(f"step {event.step}  {first}", _STYLES.get(event.kind, "dim"))
        for line in more:
            self._print(f"    {line}", "dim")

    def _time(self, step: int, now: float) -> None:
        """Update the time per step. With a mark a second, it follows the last half minute."""
        if self._marks and step > self._marks[0][0]:
            self._step_s = max(0.0, now - self._marks[0][1]) / (step - self._marks[0][0])
        if not self._marks or now - self._marks[-1][1] >= 1:
            self._marks.append((step, now))

    def _due(self, kind: str, interval_s: float) -> bool:
        now = time.monotonic()
        if now - self._printed_at.get(kind, -math.inf) < interval_s:
            return False
        self._printed_at[kind] = now
        return True

    def _print_last_step(self) -> None:
        record, self._unprinted = self._unprinted, None
        if record is None:
            return
        parts = self._figures(
            record["step"], record["loss"], record["workers"], self._latest_status()
        )
        scores = {k: v for k, v in record.items() if k.startswith("eval_") and v is not None}
        parts += [f"{k} {number(v)}" for k, v in scores.items() if not isinstance(v, str)]
        for name, value in scores.items():
            if isinstance(value, str):
                cut = "..." * (len(value) > _MOST_CHARACTERS)
                parts.append(f'{name} "{value[:_MOST_CHARACTERS]}"{cut}')
        self._print("  ".join(parts))

    def _print(self, line: str, style: str = "") -> None:
        # A closed pipe or a lost terminal must not end the run.
        with contextlib.suppress(OSError):
            encoding = self._console.encoding
            line = printable(line).encode(encoding, "backslashreplace").decode(encoding)
            self._console.print(Text(line, style), soft_wrap=True)

    def _latest_status(self) -> RunStatus | None:
        """The newest status that the trainer gave. It has none before and after `fit()`."""
        if hasattr(self, "trainer"):
            with contextlib.suppress(ElasticError):
                self._status = self.trainer.status()
        return self._status

    def _figures(
        self, step: int, loss: float | None, workers: int, status: RunStatus | None
    ) -> list[str]:
        total = status.total_steps if status else 0
        parts = [f"step {step}/{total}" if total else f"step {step}"]
        if loss is not None:
            parts.append(f"loss {loss:.4f}")
        if status and status.samples_per_s:
            parts.append(f"{number(float(f'{status.samples_per_s:.3g}'))} samples/s")
        parts.append(count(workers, "worker"))
        if self._step_s is not None and step < total:
            parts.append(f"{duration(math.ceil(self._step_s * (total - step)))} left")
        return parts

    def _bar(self) -> RenderableType:
        status = self._latest_status()
        if status and status.state == "training":
            members = sum(worker.state in ("training", "leaving") for worker in status.workers)
            words = "  ".join(self._figures(status.step, status.loss, members, status))
        elif status and status.waiting_for:
            awaited = printable(status.waiting_for).removeprefix("Waiting: ")
            words = f"step {status.step}  waiting: {awaited}"
        else:
            words = status.state if status else "starting"
        done, total = (status.step, status.total_steps) if status else (0, 0)
        room = self._console.width - 1
        width = max(4, min(30, room - 70))
        text = Text(words, no_wrap=True)
        text.truncate(max(1, room - width), overflow="ellipsis")
        line = Table.grid(padding=(0, 1))
        line.add_row(ProgressBar(total or None, done, width), text)
        return line
