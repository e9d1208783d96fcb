"""What a worker is doing, and since when: the evidence for telling hung from waiting."""

import time
from collections.abc import Callable
from typing import Literal

Phase = Literal[
    "boot",  # importing, setup(), opening the data
    "build",  # model(), parallelize(), optimizer(), compiling
    "idle",  # between plans
    "form",  # connecting to the members of a new generation
    "restore",  # reading a checkpoint
    "transfer",  # sending or receiving a snapshot
    "load",  # __getitem__ and collate
    "compute",  # forward and backward
    "reduce",
    "vote",
    "update",  # optimizers, schedulers, after_update()
    "evaluate",
    "audit",  # taking the digest of its state
    "save",  # starting a checkpoint, or waiting for storage
    "callbacks",  # held after an evaluation
]
STARTING = frozenset({"boot", "build", "restore"})
OWN_WORK = frozenset({"load", "compute", "update", "evaluate", "audit"})
WAITING_FOR_PEERS = frozenset({"form", "transfer", "reduce", "vote"})


class PhaseTracker:
    def __init__(self) -> None:
        self._now: tuple[Phase, float] = ("boot", time.monotonic())
        self._listeners: list[Callable[[Phase], None]] = []

    def listen(self, listener: Callable[[Phase], None]) -> None:
        self._listeners.append(listener)

    def enter(self, phase: Phase) -> None:
        self._now = (phase, time.monotonic())
        for listener in self._listeners:
            listener(phase)

    def read(self) -> tuple[Phase, float]:
        """The phase, and the seconds spent in it. Safe from any thread."""
        phase, since = self._now
        return phase, time.monotonic() - since
