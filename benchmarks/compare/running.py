"""A trial under way: its folder, its processes, its journal and its deadline."""

import os
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil

from benchmarks.compare.journal import Reader
from benchmarks.compare.processes import ROOT, Processes, inherited_environment
from benchmarks.compare.systems import SYSTEMS
from benchmarks.compare.trial import THREADS, Trial
from elastic.ray_backend.connect import quiet_environment

DEADLINE_S = 240.0
POLL_S = 0.05
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(2**31 - 1)}
"""The allocator settings that elastic's workers choose for themselves. The peers get them too."""


class TrialError(Exception):
    """The trial gave no figures."""


class Running:
    def __init__(self, trial: Trial, processes: Processes) -> None:
        self.trial = trial
        self.journal = Reader(trial)
        self.system = SYSTEMS[trial.system](trial, processes)
        self._processes = processes
        self._deadline = time.monotonic() + DEADLINE_S

    def has(self, what: str, reached: Callable[[], object]) -> bool:
        """Whether it is `reached` by now. Raises TrialError if it no longer can be."""
        # Poll before reading, so that the last entries of a process that has ended are read.
        codes = [root.returncode for root in self.system.essential if root.poll() is not None]
        self.journal.refresh()
        if reached():
            return True
        # With code 0 one of several roots may just be the first to finish.
        if any(codes) or len(codes) == len(self.system.essential):
            raise TrialError(f"ended with code {max(codes, key=abs)} before {what}")
        if time.monotonic() > self._deadline:
            raise TrialError(f"{DEADLINE_S:.0f} s passed before {what}")
        return False

    def wait(self, what: str, reached: Callable[[], object]) -> None:
        while not self.has(what, reached):
            time.sleep(POLL_S)

    def wait_for_steps(self, count: int, workers: int, since: float = 0.0) -> None:
        """Wait until the last `count` steps had `workers` workers and ended after `since`."""

        def reached() -> bool:
            last = self.journal.steps[-count:]
            return len(last) == count and all(s.workers == workers and s.time > since for s in last)

        self.wait(f"{count} steps on {workers} workers", reached)

    def sleep_into_step(self, share: float, usual_s: float) -> None:
        """Sleep until this share of a step has passed, going by the last step's end."""
        time.sleep((self.journal.steps[-1].time + share * usual_s - time.time()) % usual_s)

    def processes(self) -> list[psutil.Process]:
        return list(self._processes.alive().values())

    def workers(self) -> list[psutil.Process]:
        """The living workers, oldest first."""
        return self._noted("worker")

    def members(self) -> list[psutil.Process]:
        """The living workers that have trained, which a spare has not. Needs `note_passes`."""
        return self._noted("pass")

    def gradient_bytes(self) -> int:
        return self.journal.notes("worker")[0]["gradient_bytes"]

    def _noted(self, kind: str) -> list[psutil.Process]:
        alive = self._processes.alive()
        pids = dict.fromkeys(note["pid"] for note in self.journal.notes(kind))
        return [alive[pid] for pid in pids if pid in alive]

    def kill(self, worker: psutil.Process) -> float:
        """Kill the worker, and return the time of the kill."""
        killed = time.time()
        worker.kill()
        self.system.after_kill(worker.pid)
        return killed


@contextmanager
def run(trial: Trial, log: Path, extra_environment: Mapping[str, str]) -> Iterator[Running]:
    # A short name, as Ray's socket paths must fit in 107 bytes.
    with tempfile.TemporaryDirectory(prefix="b", ignore_cleanup_errors=True) as folder:
        trial = replace(trial, folder=folder)
        trial.save()
        environment = {
            **inherited_environment(),
            "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.getenv("PYTHONPATH")])),
            "TMPDIR": folder,
            "RAY_TMPDIR": folder,
            "OMP_NUM_THREADS": str(THREADS),
            "MKL_NUM_THREADS": str(THREADS),
            "GLOO_SOCKET_IFNAME": "lo",
            "TORCHFT_USE_OTEL": "false",
            **ALLOCATOR,
            **quiet_environment(Path(folder)),
            **extra_environment,
        }
        log.unlink(missing_ok=True)
        processes = Processes(log, {key: value for key, value in environment.items() if value})
        try:
            running = Running(trial, processes)
            running.system.start()
            yield running
        finally:
            processes.end()
