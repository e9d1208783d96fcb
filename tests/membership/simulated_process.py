"""One simulated worker. A state is a chain of the verdicts applied to it, and two attempts at one
step give different chains, so a fork or a step applied twice always shows."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from elastic.membership.ledger import Outbox
from elastic.protocol import membership as m
from elastic.protocol import worker as w

STEPS, STEP_S, SAVE_EVERY = 12, 0.6, 4
ERROR = ("TaskError", "it raised")


class Violation(AssertionError):
    pass


def require(condition, message):
    if not condition:
        raise Violation(message)


class Link(NamedTuple):
    """One attempt at a step: its reduced gradient, and its verdict."""

    generation: int
    step: int
    spoilers: tuple = ()
    """The workers whose wrong numbers are in it."""
    is_mutual: bool = False
    """It had a clean check between different workers."""


@dataclass(eq=False)
class Process:
    """A worker. It may outlive its eviction, as one beyond a partition does."""

    status: m.WorkerStatus
    flaw: str | None
    """Where a newcomer will fail."""
    assignment: m.Assignment = field(default_factory=m.Assignment)
    requests: w.Requests = field(default_factory=w.Requests)
    alive: bool = True
    killed: bool = False
    doomed: bool = False
    """It dies in the middle of its next exchange."""
    frozen_until: float = 0.0
    replica: m.Replica | None = None
    """The one that it serves, which may have ended."""
    is_parting: bool = False
    running: m.Plan | None = None

    # Its state
    chain: tuple = ()
    applied: Link | None = None
    held: Link | None = None
    sound: bool = True
    first_step: int = STEPS
    outbox: Outbox = field(default_factory=Outbox)

    # Checkpoints
    salvaged: bool = False
    writing: w.CheckpointPart | None = None

    # Copies in memory
    store: dict = field(default_factory=dict)
    loans: tuple = ()
    last_round: tuple | None = None
    """`WorkerStatus.holds` and the state, at its replica's last round of copies."""
    offered: object = None
    """Its own copy of that round."""
    is_copying: bool = False
    is_confirmed: bool = True

    # Heartbeats
    published: int = 0
    said: dict = field(default_factory=dict)
    """By coordinator: the status in its last heartbeat that was not lost."""
    notes: list = field(default_factory=list)
    notes_confirmed: int = 0
    urgent: bool = True

    @property
    def id(self):
        return self.status.worker

    @property
    def position(self):
        return self.replica.position(self.id)

    @property
    def is_stuck(self):
        """Whether it only waits for the end of its replica."""
        is_orphan = self.replica and self.status.orphaned == self.replica.id
        return bool(self.status.error or is_orphan or self.is_parting)

    def set(self, **fields):
        self.status = replace(self.status, **fields)
