"""What workers say of their gradients, once two of them have disagreed about one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

LOOK_BACK_CHECKS = 32
"""A fault that strikes only now and then passes some checks, so this many are not trusted."""


class Sample(NamedTuple):
    """A gradient that has the same bits on every healthy worker."""

    micro_batch: int
    tensor_rank: int = 0
    inputs: str = ""
    """A digest of a JointTask's embeddings, which other workers have computed."""


class Witness(NamedTuple):
    """A worker, as far as the consequences of a verdict depend on it."""

    worker: int
    node: str
    since: int
    """It has computed no step up to this one."""
    was_checked: bool
    """Its last step ended with a clean check against another worker."""
    joined: int = 0
    """The generation in which it first had the state."""
    has_hidden_state: bool = False
    """It has named some, which a later joiner lacks."""


class Claim(NamedTuple):
    """The result of one forward and backward pass."""

    witness: Witness
    sample: Sample
    digest: str
    turn: tuple[int, int]
    """The generation and the number of the pass, which tell a worker's repeats apart."""


def by_sample(claims: Iterable[Claim]) -> dict[Sample, list[Claim]]:
    groups: dict[Sample, list[Claim]] = {}
    for claim in claims:
        groups.setdefault(claim.sample, []).append(claim)
    return groups


@dataclass(frozen=True)
class Testimony:
    """The claims that conflicted in a step's vote, or a worker's own in a hearing."""

    generation: int
    step: int
    claims: frozenset[Claim]


@dataclass(frozen=True)
class Hearing:
    """In place of training, every member computes these micro-batches of `step`, and others."""

    step: int
    micro_batches: tuple[int, ...]


@dataclass(frozen=True)
class Dispute:
    """The evidence so far. No step is taken until it is settled."""

    hearing: Hearing
    workers: tuple[int, ...]
    """Those that disagreed in the step."""
    claims: frozenset[Claim]
    replicas: int = 0
    """After a tie: how many the next hearing needs."""
