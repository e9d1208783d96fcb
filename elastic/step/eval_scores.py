"""Who holds which of an evaluation's scores, and how they get to those who need them.

Small scores ride on a vote, so every member has them. Large ones stay with the worker that made
them, and are sent only where they are asked for. A score that no member holds is made again.
"""

from collections.abc import Iterable, Sequence

from elastic.comm.generation import GenerationGroups, ReplicaBroken
from elastic.comm.group import Group, GroupBroken
from elastic.step import eval_parcels
from elastic.step.context import StepContext

SMALL_BYTES = 4 << 20
"""A score is small if a whole set of its like has at most this size."""
Key = tuple[str | None, int]
"""A set's name and a batch of it, as in `StepContext.scores`."""


class ScoreExchange:
    """Lasts one call of `evaluate`. All members make it and call its methods together.

    Workers are numbered by replica, and then by position in it.
    """

    def __init__(self, context: StepContext, groups: GenerationGroups) -> None:
        self._context = context
        self._groups = groups
        self._size = context.mesh.size
        self._everyone = (1 << groups.workers) - 1
        self._holders: dict[Key, int] = {}
        """A bit for each worker that has the score. All members have the same table."""
        self.worker = groups.rank * self._size + context.mesh.position

    def pool(self) -> None:
        """Find out what the members have kept from an interrupted call."""
        context = self._context
        context.phases.enter("vote")
        replicas = self._groups.vote((set(context.scores), context.metrics_change_state))
        ballots = [ballot for replica in replicas for ballot in replica]
        for worker, (keys, changes_state) in enumerate(ballots):
            context.metrics_change_state |= changes_state
            for key in keys:
                self._note(key, 1 << worker)
        if rare := [key for key in self._holders if not self.all_have([key])]:
            self.publish([key for key in rare if _first(self._holders[key]) == self.worker])

    def has(self, key: Key) -> bool:
        """Whether any member has it."""
        return key in self._holders

    def all_have(self, keys: Iterable[Key]) -> bool:
        return all(self._holders[key] == self._everyone for key in keys)

    def publish(self, keys: Sequence[Key], pause: bool = False) -> bool:
        """Tell all members of these scores of this worker's. Returns whether any asks to pause."""
        context = self._context
        own = {key: context.scores[key] if self._is_small(key) else None for key in keys}
        context.phases.enter("vote")
        ballots = [ballot for replica in self._groups.vote((own, pause)) for ballot in replica]
        for worker, (scores, _) in enumerate(ballots):
            for key, score in scores.items():
                self._note(key, self._everyone if score else 1 << worker)
                if score:
                    context.scores[key] = score
        return any(asks for _, asks in ballots)

    def deliver(self, keys: Sequence[Key], workers: int) -> None:
        """See that the first so many workers have these scores."""
        keys = [key for key in keys if ~self._holders[key] & ((1 << workers) - 1)]
        self._between_replicas(keys, -(-workers // self._size))
        self._between_siblings(keys, workers)

    def _between_replicas(self, keys: Sequence[Key], replicas: int) -> None:
        """Afterwards some worker of each of those replicas has each score."""
        moves = []
        for key in keys:
            sender = _first(self._holders[key])
            for replica in range(replicas):
                if not self._holders_in(replica, key):
                    moves.append((key, sender, replica * self._size + sender % self._size))
        ranks = [worker // self._size for worker in range(self._groups.workers)]
        self._move(moves, self._groups.control, ranks)

    def _between_siblings(self, keys: Sequence[Key], workers: int) -> None:
        moves = []
        for key in keys:
            for worker in range(workers):
                if not self._holders[key] >> worker & 1:
                    moves.append((key, _first(self._holders_in(worker // self._size, key)), worker))
        positions = [worker % self._size for worker in range(self._groups.workers)]
        self._move(moves, self._groups.siblings, positions)

    def _move(self, moves: list[tuple[Key, int, int]], group: Group, ranks: list[int]) -> None:
        """All go through the moves in one order, so none waits for a peer that waits for it."""
        if not moves:
            return
        context = self._context
        try:
            for key, sender, receiver in moves:
                self._note(key, 1 << receiver)
                if self.worker == sender:
                    context.phases.enter("transfer")
                    eval_parcels.send(group, ranks[receiver], context.scores[key])
                elif self.worker == receiver:
                    context.phases.enter("transfer")
                    context.scores[key] = eval_parcels.receive(group, ranks[sender])
        except GroupBroken as error:
            if group is self._groups.siblings:
                raise ReplicaBroken(str(error)) from None
            raise
        context.phases.enter("vote")
        self._groups.vote(None)  # siblings go on together, or not at all

    def _is_small(self, key: Key) -> bool:
        _, outputs = self._context.scores[key]
        if not outputs or self._groups.workers == 1:
            return True
        batches = self._context.source.eval_sets[key[0]].batches
        return eval_parcels.pack(outputs).size * batches <= SMALL_BYTES

    def _holders_in(self, replica: int, key: Key) -> int:
        return self._holders[key] & (((1 << self._size) - 1) << replica * self._size)

    def _note(self, key: Key, holders: int) -> None:
        self._holders[key] = self._holders.get(key, 0) | holders


def _first(holders: int) -> int:
    return (holders & -holders).bit_length() - 1
