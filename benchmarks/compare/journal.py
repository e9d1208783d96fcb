"""The one file through which a trial's processes tell the harness what happened."""

import json
import os
import time
from dataclasses import dataclass
from typing import Any

from benchmarks.compare.trial import Trial

NAME = "journal.jsonl"
FLUSH_EVERY_S = 0.25


@dataclass(frozen=True)
class Step:
    step: int
    """Counts from 1, and goes back where a system redoes steps."""
    time: float
    """Unix seconds at the step's end."""
    workers: int


class Writer:
    def __init__(self, trial: Trial) -> None:
        self._path = trial.path(NAME)
        # A write for each step would show in a step of a millisecond, but a process that may be
        # killed can hold nothing back.
        self._hold_s = 0.0 if trial.faults else FLUSH_EVERY_S
        self._held: list[tuple[int, float, int]] = []
        self._flushed = 0.0

    def step(self, step: int, end: float, workers: int) -> None:
        self._held.append((step, end, workers))
        if end - self._flushed >= self._hold_s:
            self._flushed = end
            self._write()

    def note(self, kind: str, **facts: Any) -> None:
        self._write({"kind": kind, "time": time.time(), **facts})

    def _write(self, *notes: dict[str, Any]) -> None:
        steps = [{"kind": "steps", "steps": self._held}] if self._held else []
        text = "".join(json.dumps(entry) + "\n" for entry in [*steps, *notes])
        self._held = []
        # One appending write, so that lines of several processes never mix.
        file = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(file, text.encode())
        finally:
            os.close(file)


class Reader:
    def __init__(self, trial: Trial) -> None:
        self._path = trial.path(NAME)
        self._path.touch()
        self._offset = 0
        self._notes: list[dict[str, Any]] = []
        self.steps: list[Step] = []

    def refresh(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            whole_lines, newline, _ = file.read().rpartition(b"\n")
        self._offset += len(whole_lines) + len(newline)
        for entry in map(json.loads, whole_lines.splitlines()):
            if entry["kind"] == "steps":
                self.steps.extend(Step(*step) for step in entry["steps"])
            else:
                self._notes.append(entry)

    def notes(self, kind: str) -> list[dict[str, Any]]:
        return [note for note in self._notes if note["kind"] == kind]
