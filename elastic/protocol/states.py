"""Every state of a worker, named in one place.

A worker's `LifecycleState` says how far it has come towards training, its `Phase` what its
training thread is doing at this moment, and its `Directive` what the coordinator wants of it.
"""

from enum import Enum, IntEnum, auto
from typing import Literal


class LifecycleState(Enum):
    """In the order in which a new worker passes through them.

    Nobody stores it: `elastic.protocol.membership.lifecycle_state` derives it from the worker's
    last status and assignment. The end of a generation takes a worker back to READY, and the end
    of its replica back to UNASSIGNED. A worker that dies or is evicted has no state: it is gone.
    """

    PENDING = auto()
    """Asked of the backend, and not yet heard from."""
    BOOTING = auto()
    """Importing torch, running `Task.setup` and opening the data."""
    UNASSIGNED = auto()
    """Booted, and waiting for enough others to form a replica."""
    BUILDING = auto()
    """Connecting to its siblings, and building its part of the model."""
    READY = auto()
    """Built, but no member of the current plan: a spare, or about to join."""
    SYNCING = auto()
    """A member that has yet to get the training state, from its peers or a checkpoint."""
    TRAINING = auto()
    """A member with the current state."""


class Directive(IntEnum):
    """What a plan's members are to do about their generation. Within one, it only ever rises."""

    RUN = 0
    PAUSE = 1
    """End the generation at the next step boundary."""
    ABORT = 2
    """End the generation now."""


Phase = Literal[
    "boot",  # importing, setup(), opening the data
    "build",  # model(), parallelize(), optimizer(), compiling
    "idle",  # between plans
    "form",  # connecting to the members of a new generation
    "restore",  # reading a checkpoint
    "transfer",  # sending or receiving a snapshot, or an evaluation's large outputs
    "load",  # __getitem__ and collate
    "compute",  # forward and backward
    "reduce",  # summing gradients across the replicas
    "vote",  # any small exchange among all members
    "update",  # optimizers, schedulers, after_update()
    "evaluate",  # scoring the evaluation set
    "audit",  # taking the digest of the state
    "check",  # rehearsing a micro-batch, to find state that a joiner would lack
    "save",  # starting a checkpoint, or waiting for storage
    "callbacks",  # held after an evaluation, until the driver's callbacks have seen it
]

STARTING = frozenset({"boot", "build", "restore"})
"""A worker that outlasts `faults.startup_timeout_s` in one of these phases is evicted."""
OWN_WORK = frozenset({"load", "compute", "update", "evaluate", "audit", "check"})
"""A worker that outlasts `faults.hang_timeout_s` in one of these phases is evicted."""
WAITING_FOR_PEERS = frozenset({"form", "transfer", "reduce", "vote"})
"""A long stay in one of these phases is another worker's fault, or the network's."""
