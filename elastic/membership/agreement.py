"""What the members of a new plan, and they alone, decide about the state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

AttemptId = tuple[int, int]
"""(generation, step) of a gradient or a verdict."""


@dataclass(frozen=True)
class CommitState:
    step: int | None
    """None without a state."""
    applied: AttemptId | None
    """The last verdict that it saw."""
    held: AttemptId | None
    """A reduced gradient that awaits its verdict."""


def catch_up(standings: Sequence[CommitState], rank: int) -> int | None:
    """The rank whose verdict this one must apply to its gradient, if anybody saw that vote end."""
    own = standings[rank]
    if own.step is None or own.held is None:
        return None
    return next((r for r, other in enumerate(standings) if other.applied == own.held), None)


@dataclass(frozen=True)
class Audit:
    step: int
    digest: str
    hardware: str


class NoMajority(Exception):
    pass


def trusted(audits: Sequence[Audit | None]) -> list[int]:
    """The ranks with the right state. None stands for a replica that has none.

    Other hardware may round the same update differently, so only the first holder's kind has a
    say, and the rest follow it.
    """
    newest = max(audit.step for audit in audits if audit)
    current = {rank: audit for rank, audit in enumerate(audits) if audit and audit.step == newest}
    kind = next(iter(current.values())).hardware
    votes = Counter(audit.digest for audit in current.values() if audit.hardware == kind)
    ((digest, count),) = votes.most_common(1)
    if 2 * count <= votes.total():
        raise NoMajority
    return [rank for rank, audit in current.items() if audit.digest == digest]
