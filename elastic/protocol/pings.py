"""Asking a node's kernel whether it is there, when all its workers' heartbeats are overdue."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from elastic.util.ping import kernel_answers


@dataclass(frozen=True)
class Ping:
    """What the coordinator and its witnesses are to try. It may be lost, and is then asked anew."""

    number: int
    """Never reused within a launch."""
    address: str
    ports: tuple[int, ...]
    timeout_s: float


@dataclass(frozen=True)
class PingResult:
    number: int
    side: str
    """The node from which it was tried."""
    answered: bool


def start_ping(ping: Ping, side: str, report: Callable[[PingResult], None]) -> None:
    """Try it on a thread of its own, which reports nothing if this process cannot tell."""

    def run() -> None:
        answered = kernel_answers(ping.address, ping.ports, ping.timeout_s)
        if answered is not None:
            report(PingResult(ping.number, side, answered))

    threading.Thread(target=run, name="elastic-ping", daemon=True).start()
