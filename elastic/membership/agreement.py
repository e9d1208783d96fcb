"""What the members of a new plan, and they alone, decide about the state."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

AttemptId = tuple[int, int]
"""(generation, step) of a gradient or a verdict."""


@dataclass(frozen=True)
class CommitState:
    """How far a replica got in the last step."""

    step: int | None
    """Its last finished step, or None if it has no state."""
    applied: AttemptId | None
    """The last verdict that it applied."""
    held: AttemptId | None
    """A reduced gradient that awaits its verdict."""


def catch_up(commits: Sequence[CommitState], rank: int) -> int | None:
    """A rank that has the verdict for the gradient that `rank` holds, if any saw that vote end."""
    own = commits[rank]
    if own.step is None or own.held is None:
        return None
    return next((r for r, other in enumerate(commits) if other.applied == own.held), None)


@dataclass(frozen=True)
class Audit:
    """A replica's state, in a form that the others can compare with theirs."""

    step: int
    digest: str
    hardware: str


class NoMajority(Exception):
    """The replicas differ, and no state is held by more than half of them."""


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
