"""Naming a process so that another can tell later, and for certain, that it has ended."""

import contextlib
import os
import socket
from dataclasses import dataclass
from pathlib import Path

import psutil

_CLOCK_S = 2.0
"""psutil derives a process's start from the boot time, which moves when the clock is set."""


@dataclass(frozen=True)
class ProcessId:
    host: str
    space: str
    """Process ids mean the same only within one boot of a machine, and one container."""
    pid: int
    started: float

    @staticmethod
    def own() -> "ProcessId":
        return ProcessId(
            socket.gethostname(), _space(), os.getpid(), psutil.Process().create_time()
        )

    def is_running(self) -> bool | None:
        """None if that cannot be seen from here."""
        if (self.host, self.space) != (socket.gethostname(), _space()):
            return None
        try:
            process = psutil.Process(self.pid)
            if process.status() == psutil.STATUS_ZOMBIE:
                return False
            return abs(process.create_time() - self.started) < _CLOCK_S or None
        except psutil.NoSuchProcess:
            return False
        except psutil.Error:
            return None


def _space() -> str:
    with contextlib.suppress(OSError):  # only Linux has these
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.readlink('/proc/self/ns/pid')} {os.getuid()}"
    return ""
