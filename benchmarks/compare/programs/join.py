"""How a driver hears that the harness wants the second worker, and a spare that it is needed."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from benchmarks.compare.trial import Trial

REQUEST = "join"


def call_of(trial: Trial, slot: int) -> Path:
    """The file that lets the replica in this slot join."""
    return trial.path(f"{REQUEST}-{slot}")


def stand_by(trial: Trial, slot: int) -> None:
    while not call_of(trial, slot).exists():
        time.sleep(0.01)


def on_request(trial: Trial, add_worker: Callable[[], object]) -> None:
    def watch() -> None:
        # A daemon thread of a process that the harness ends at its deadline.
        while not trial.path(REQUEST).exists():
            time.sleep(0.05)
        try:
            add_worker()
        except Exception:
            traceback.print_exc()
            os.kill(os.getpid(), signal.SIGINT)  # or the trial would run on to its deadline

    threading.Thread(target=watch, daemon=True).start()
