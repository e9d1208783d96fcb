"""The process groups of one generation, and the vote that its workers hold over them."""

from collections.abc import Sequence
from typing import Any, TypeVar

from elastic.comm.gather import gather
from elastic.comm.group import Group, GroupBroken
from elastic.protocol.phases import PhaseTracker
from elastic.util import descriptors

T = TypeVar("T")


class ReplicaBroken(Exception):
    """A sibling (a worker of the same replica) is gone, so this worker's shard is useless."""


class GenerationGroups:
    """One worker's groups in one generation.

    `control` and `data` join the workers that hold the same shard, one from each replica, so `rank`
    and `size` count replicas. `control` carries votes and CPU tensors, and `data` the device's
    tensors. On the CPU they are the same group.

    `siblings` joins the workers of this replica and outlives the generation. Through it they pass
    or fail each vote together, so that none waits in a forward pass for one that gave up.

    The training thread calls every method but `abort`. With no siblings, it may leave the groups
    to the reducer's overlap thread for a while.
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
        self.rank = control.rank
        self.size = control.size
        self._groups = [control] if data is control else [control, data]
        self._siblings_saw_failure = False

    @property
    def workers(self) -> int:
        return self.size * self.siblings.size

    def connect(self) -> None:
        """Form `control` and `data`. Every worker of the generation must call it."""
        with descriptors.blamed():
            for group in self._groups:
                group.connect()

    def vote(self, ballot: T) -> list[list[T]]:
        """Every worker's ballot, by replica and then by position in it.

        A collective: every worker of the generation must call it. If it returns on one worker, all
        have entered it, but it may still raise `GroupBroken` in other replicas. Siblings all get
        the ballots or all raise. `ReplicaBroken` means that a sibling is gone.
        """
        own = among_siblings(self.siblings, (ballot,))
        ballots = None
        failure = "a sibling lost its peers"
        if all(own):
            try:
                ballots = gather(self.control, [wrapped[0] for wrapped in own])
            except GroupBroken as error:
                failure = str(error)
        seen = among_siblings(self.siblings, ballots is not None)
        if any(seen) and not all(seen):
            ballots = among_siblings(self.siblings, ballots)[seen.index(True)]
        if ballots is None:
            self._siblings_saw_failure = True
            raise GroupBroken(failure)
        return ballots

    def withdraw(self) -> None:
        """Abort, and fail the vote that this worker's siblings are about to hold.

        A worker must call it after any `GroupBroken`. If a vote raised that error, the siblings
        know already and nothing is sent.
        """
        self.abort()
        if not self._siblings_saw_failure:
            among_siblings(self.siblings, ())
            among_siblings(self.siblings, False)

    def abort(self) -> None:
        """Abort `control` and `data`, from any thread. `siblings` stays usable."""
        for group in self._groups:
            group.abort()

    def close(self) -> None:
        for group in self._groups:
            group.close()


def among_siblings(siblings: Group, value: Any) -> list[Any]:
    """`gather` within a replica, raising `ReplicaBroken`. All siblings must call it."""
    try:
        return gather(siblings, value)
    except GroupBroken as error:
        raise ReplicaBroken(str(error)) from None


def meet(siblings: Group, phases: PhaseTracker, value: Any = None) -> list[Any]:
    """`among_siblings` in the "vote" phase, so that the wait does not count as a hang."""
    phase, _ = phases.read()
    phases.enter("vote")
    values = among_siblings(siblings, value)
    phases.enter(phase)
    return values
