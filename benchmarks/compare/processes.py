"""The processes of one trial. Only they and their descendants are ever signalled."""

import os
import re
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[2]


class Processes:
    def __init__(self, log: Path, environment: Mapping[str, str]) -> None:
        self._log = log
        self._environment = environment
        self._roots: list[subprocess.Popen[bytes]] = []
        # psutil checks a process's start time before it signals, so a reused id is safe.
        self._known: set[psutil.Process] = set()

    def start(self, command: Sequence[str], **environment: str) -> subprocess.Popen[bytes]:
        with self._log.open("ab") as log:
            root = subprocess.Popen(
                command,
                cwd=ROOT,
                env={**environment, **self._environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._roots.append(root)
        self._known.add(psutil.Process(root.pid))
        return root

    def alive(self) -> dict[int, psutil.Process]:
        """The living processes by pid. Each is remembered, so that `end` finds it if orphaned."""
        for root in self._roots:
            if root.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    self._known.update(psutil.Process(root.pid).children(recursive=True))
        return {process.pid: process for process in self._known if _running(process)}

    def end(self) -> None:
        # Stopped first, or a supervisor would start new children while the old ones are killed.
        for process in self.alive().values():
            with suppress(psutil.NoSuchProcess):
                process.suspend()
        doomed = list(self.alive().values())
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for root in self._roots:
            root.wait(timeout=30)
        psutil.wait_procs(doomed, timeout=5)


def _running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def peak_rss_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0])


def inherited_environment() -> dict[str, str]:
    """This process's environment without RAY_ADDRESS, so that no trial joins a cluster."""
    return {key: value for key, value in os.environ.items() if key != "RAY_ADDRESS"}
