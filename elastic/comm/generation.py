"""The members of one generation, as one of them sees the others."""

from collections.abc import Sequence
from typing import Any, TypeVar

from elastic.comm.gather import gather
from elastic.comm.group import Group, GroupBroken
from elastic.protocol.phases import PhaseTracker

T = TypeVar("T")


class ReplicaBroken(Exception):
    """A sibling went away. What this worker holds of the model is of no more use."""


class GenerationGroups:
    """`control` and `data` join the workers that hold the same shard, one for each replica.

    `siblings` joins the workers of this replica and outlives the generation. Through it they
    pass or fail each vote together, so that none waits in a forward pass for one that gave up.
    """

    def __init__(
        self, generation: int, control: Group, data: Group, siblings: Group, nodes: Sequence[str]
    ) -> None:
        self.generation = generation
        self.control = control
        self.data = data
        self.siblings = siblings
        self.nodes = tuple(nodes)
        """Each replica's node."""
        self.rank, self.size = control.rank, control.size
        self._groups = [control] if data is control else [control, data]
        self._siblings_know = False

    @property
    def workers(self) -> int:
        return self.size * self.siblings.size

    def connect(self) -> None:
        for group in self._groups:
            group.connect()

    def vote(self, ballot: T) -> list[list[T]]:
        """Every worker's ballot, by replica and then by position in it."""
        own = among_siblings(self.siblings, (ballot,))
        ballots, failure = None, "a sibling lost its peers"
        if all(own):
            try:
                ballots = gather(self.control, [wrapped[0] for wrapped in own])
            except GroupBroken as error:
                failure = str(error)
        seen = among_siblings(self.siblings, ballots is not None)
        if any(seen) and not all(seen):
            ballots = among_siblings(self.siblings, ballots)[seen.index(True)]
        if ballots is None:
            self._siblings_know = True
            raise GroupBroken(failure)
        return ballots

    def withdraw(self) -> None:
        """After a `GroupBroken`: fail the vote that the siblings are about to hold."""
        self.abort()
        if not self._siblings_know:
            among_siblings(self.siblings, ())
            among_siblings(self.siblings, False)

    def abort(self) -> None:
        for group in self._groups:
            group.abort()

    def close(self) -> None:
        for group in self._groups:
            group.close()


def among_siblings(siblings: Group, value: Any) -> list[Any]:
    try:
        return gather(siblings, value)
    except GroupBroken as error:
        raise ReplicaBroken(str(error)) from None


def meet(siblings: Group, phases: PhaseTracker, value: Any = None) -> list[Any]:
    """`among_siblings` in the middle of other work, without the wait counting as a hang."""
    phase, _ = phases.read()
    phases.enter("vote")
    values = among_siblings(siblings, value)
    phases.enter(phase)
    return values
