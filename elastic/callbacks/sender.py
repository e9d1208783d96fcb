"""Bringing a run's rows to a tracker, each once and in order, on a thread of its own.

Trackers cannot take a step back, and steps that repeat have the same bits. So the tracker's last
step is a mark: rows up to it are dropped, and whatever lies between it and the rows at hand is read
from the history. That one rule covers rollbacks, resumes, forks, a killed driver and an outage.
Steps that a verdict has undone stay in the tracker too, with a warning.
"""

import math
import os
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from itertools import islice
from typing import Any

from elastic.callbacks.tracked_run import Connection, Mark, Row, TrackedRun, run_id
from elastic.events import Event
from elastic.rundir.disputes import CorrectionWatch
from elastic.rundir.history import read_events, read_history
from elastic.rundir.lease import read_run
from elastic.rundir.rows import between, last_step, rows_of
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials
from elastic.util.printable import printable

GATHER_S = 1.0
"""Rows gather this long. After each error in a row the pause doubles, up to `_LONGEST_PAUSE_S`."""
_LONGEST_PAUSE_S = 30.0
_ROWS_AT_ONCE = 100
_MOST_ROWS = 10_000
"""Older unsent rows leave memory, since the history has them."""
_SECRET_VARIABLE = re.compile(r"(MLFLOW|DATABRICKS|WANDB)_\w*(PASSWORD|TOKEN|KEY|SECRET)")


def described(error: BaseException) -> str:
    """A library's error as one short line. It may quote a URI or a header, with their secrets."""
    text = without_credentials(f"{type(error).__name__}: {error}")
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and value.strip():
            text = text.replace(value.strip(), "<redacted>")
    return printable(" ".join(text.split())[:800]).rstrip(".")


def keeps_undone(tracker: str, after: int, up_to: int) -> str:
    """The warning for a tracker that has steps which a verdict has undone."""
    return (
        f"{tracker} cannot take steps back, so after step {after} and up to step {up_to} it keeps "
        "values that a faulty worker may have spoiled. The history gets the right ones"
    )


class Sender:
    """Its public methods are for the thread of `fit()`, and only `wait` blocks."""

    def __init__(
        self,
        name: str,
        connection: Connection,
        folder: Folder,
        settings: dict[str, Any],
        warn: Callable[[str], None],
        timeout_s: float,
    ) -> None:
        self._name = name
        self._connection = connection
        self._folder = folder
        self._settings = settings
        self._warn = warn
        self._timeout_s = timeout_s
        self._lock = threading.Lock()
        self._rows: deque[Row] = deque(maxlen=_MOST_ROWS)
        self._step = 0
        """How far the run has got."""
        self._origin: Event | None = None
        """This launch's `start` or `fork`, which must be in the folder before the id is taken."""
        self._id: str | None = None
        self._mark: Mark | None = None
        """None while the tracker has to be asked."""
        self._corrections = CorrectionWatch()
        self._undone_after: int | None = None
        """The step to which a verdict has gone back, until it has been set against the mark."""
        self._trouble: str | None = None
        self._busy_since: float | None = None
        self._ending = threading.Event()
        self._is_abandoned = False
        self._thread = threading.Thread(target=self._run, name="elastic-tracker", daemon=True)

    def add_event(self, event: Event) -> None:
        is_correction = self._corrections.is_correction(event)
        if event.kind in ("start", "fork"):
            self._origin = event
        if event.kind in ("start", "resume", "rollback"):
            with self._lock:
                self._step = event.step
                if is_correction and (
                    self._undone_after is None or event.step < self._undone_after
                ):
                    self._undone_after = event.step
                while self._rows and self._rows[-1]["step"] > event.step:
                    self._rows.pop()
            self._start()

    def add_row(self, row: Row) -> None:
        with self._lock:
            self._rows.append(row)
            self._step = row["step"]
        since = self._busy_since
        if since is not None and time.monotonic() - since > self._timeout_s:
            self._note_trouble(f"no answer for {self._timeout_s:g} s")

    def end(self, step: int) -> None:
        """Have all up to `step` sent, and the tracked run closed."""
        with self._lock:
            self._step = max(self._step, step)
        self._ending.set()
        self._start()

    def wait(self, limit_s: float, tell: Callable[[str], None]) -> str | None:
        """After `end`: wait while rows get through, within a limit. Returns a warning or None."""
        began = time.monotonic()
        has_told = False
        while self._thread.is_alive():
            now = time.monotonic()
            if now - max(began, self._busy_since or 0) > self._timeout_s or now - began > limit_s:
                self._is_abandoned = True
                self._trouble = f"not done after {now - began:.0f} s"
                break
            if now - began > 2 and not has_told:
                has_told = True
                tell(f"waiting for {self._name} to take the last steps")
            self._thread.join(0.1)
        if self._trouble is None:
            return None
        return (
            f"{self._name} may lack some of the steps up to {self._step} ({self._trouble}). "
            "To send them from the history, resume the run, even if it has finished"
        )

    def _start(self) -> None:
        if self._thread.ident is None:
            self._thread.start()

    def _note_trouble(self, trouble: str) -> None:
        is_new = self._trouble is None
        self._trouble = trouble
        if is_new and not self._ending.is_set():
            self._warn(
                f"Cannot send to {self._name} ({trouble}). Training goes on, and the steps follow "
                "once that works again"
            )

    # The sender's thread

    def _run(self) -> None:
        pause_s = GATHER_S
        while not self._is_abandoned:
            is_last = self._ending.is_set()
            self._busy_since = time.monotonic()
            try:
                self._catch_up(is_last)
                self._trouble = None
                pause_s = GATHER_S
            except Exception as error:
                self._mark = None  # a part of the batch may have got through
                self._note_trouble(described(error))
                pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)
            self._busy_since = None
            if is_last:
                return
            self._ending.wait(pause_s)

    def _catch_up(self, is_last: bool) -> None:
        self._id = self._id or self._identify(is_last)
        if self._id is None:
            return
        if self._mark is None:
            self._mark = self._connection.open(TrackedRun(self._id, self._folder, self._settings))
        while self._send_some(self._mark):
            pass
        if is_last and not self._is_abandoned:
            state = (read_run(self._folder) or {}).get("state", "failed")
            self._connection.close(state)
            if self._mark.step < self._step and state != "running":
                raise FileNotFoundError(f"the history ends at step {self._mark.step}")

    def _identify(self, is_last: bool) -> str | None:
        """None until the run's first event is stored, so that any later `fit()` gets this id."""
        events = read_events(self._folder)
        if events and (self._origin is None or self._origin in events):
            return run_id(self._folder.name, events)
        if is_last:
            raise FileNotFoundError(f"{self._folder / 'events.jsonl'} lacks the run's start")
        return None

    def _send_some(self, mark: Mark) -> bool:
        """Returns whether there may be more to send at once."""
        with self._lock:
            undone_after, self._undone_after = self._undone_after, None
            if undone_after is not None and undone_after < mark.step:
                self._warn(keeps_undone(self._name, undone_after, mark.step))
                mark = self._mark = Mark(mark.step)  # so that another loss is no second warning
            while self._rows and self._rows[0]["step"] <= mark.step:
                self._compare(self._rows.popleft(), mark)
            rows = list(islice(self._rows, _ROWS_AT_ONCE))
            before = rows[0]["step"] - 1 if rows else self._step
        if self._is_abandoned:
            return False
        if before > mark.step:
            return self._send_stored(mark.step, before)
        self._send(rows)
        return len(rows) == _ROWS_AT_ONCE

    def _send_stored(self, after: int, up_to: int) -> bool:
        history = read_history(self._folder)
        missed = between(history, after, up_to)
        for start in range(0, len(missed), _ROWS_AT_ONCE):
            self._send(rows_of(missed.slice(start, _ROWS_AT_ONCE)))
        if last_step(history) < up_to:
            return False  # the folder is a few seconds behind the run
        if last_step(missed) < up_to:
            self._mark = Mark(up_to)  # the history has a hole, of which the run has warned
        return True

    def _send(self, rows: list[Row]) -> None:
        if rows and not self._is_abandoned:
            self._connection.send(rows)
            self._mark = Mark(rows[-1]["step"], rows[-1]["loss"])
            self._busy_since = time.monotonic()

    def _compare(self, row: Row, mark: Mark) -> None:
        if row["step"] != mark.step or mark.loss is None or not math.isfinite(mark.loss):
            return
        if row["loss"] != mark.loss:
            self._warn(
                f"Step {mark.step} has repeated with a loss of {row['loss']}, not {mark.loss}. "
                f"{self._name} cannot take steps back, so up to there it keeps the earlier values"
            )
