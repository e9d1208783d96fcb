"""Copies of shards in workers' memory, from which a sharded run goes on without a whole replica."""

from dataclasses import dataclass

from elastic.protocol.records import StateId


@dataclass(frozen=True, kw_only=True)
class ShardCopy:
    """Describes one worker's part of the training state, as some worker keeps it."""

    position: int
    state: StateId
    lineage: int

    # Only a parting copy has the rest. Any other is periodic, and of a step that is final.
    replica: int | None = None
    """The replica at whose end its worker kept it."""
    holds: int | None = None
    """That worker's `WorkerStatus.holds` by then."""
    held: StateId | None = None
    """The copy has a held gradient, with which the verdict leads to this state."""
    has_verdict: bool = False
    """It has the verdict that led to `state`, and a worker can apply that without its siblings."""


@dataclass(frozen=True)
class Recovery:
    """The copies from which a plan's first replica takes the state."""

    state: StateId
    sources: tuple[tuple[int, ShardCopy], ...]
    """By position: the id of a worker, and its copy."""
    is_lossless: bool
    """No later step can have been published, so the lineage goes on."""

    @property
    def lenders(self) -> frozenset[int]:
        return frozenset(worker for worker, _ in self.sources)


@dataclass(frozen=True)
class Loan:
    """A copy to send to the worker whose store is at this address and port."""

    generation: int
    copy: ShardCopy
    address: str
    port: int
