"""From workers' claims about the same gradients to those workers that are wrong."""

from collections.abc import Collection
from dataclasses import dataclass

from elastic.protocol.disputes import Claim, Witness, by_sample

_STEADY_PASSES = 8
"""A worker that was wrong in this many passes, and right in none, is taken to be always wrong."""


@dataclass(frozen=True)
class Culprit:
    witness: Witness
    """As of its first claim."""
    wrong: int
    passes: int

    @property
    def is_steady(self) -> bool:
        return self.wrong == self.passes >= _STEADY_PASSES


def culprits(claims: Collection[Claim]) -> list[Culprit]:
    """The workers with a wrong claim. None is found unless another worker has made no mistake."""
    right: dict[int, list[bool]] = {}
    for group in by_sample(claims).values():
        if (truth := _truth(group)) is not None:
            for claim in group:
                right.setdefault(claim.witness.worker, []).append(claim.digest == truth)
    if not any(map(all, right.values())):
        return []
    firsts = {c.witness.worker: c.witness for c in sorted(claims, key=lambda c: c.turn)[::-1]}
    return [
        Culprit(firsts[worker], results.count(False), len(results))
        for worker, results in sorted(right.items())
        if not all(results)
    ]


def is_hidden_state(claims: Collection[Claim]) -> bool:
    """Whether a worker has named some, and only later joiners, which lack it, contradict it."""
    groups = by_sample(claims).values()
    if any(len(own) > 1 for group in groups for own in _digests_by_worker(group).values()):
        return False
    newest = max((c.witness.joined for c in claims if c.witness.has_hidden_state), default=-1)
    return newest >= 0 and all(
        len({claim.digest for claim in group if claim.witness.joined <= newest}) <= 1
        for group in groups
    )


def is_unrepeatable(claims: Collection[Claim]) -> bool:
    """With no culprit: whether a further worker would not help, as the results follow no rule."""
    for group in by_sample(claims).values():
        digests = _digests_by_worker(group)
        all_vary = len(digests) > 1 and all(len(own) > 1 for own in digests.values())
        all_differ = len(digests) > 2 and sum(map(len, digests.values())) == len(
            {claim.digest for claim in group}
        )
        if all_vary or all_differ:
            return True
    return False


def _digests_by_worker(group: list[Claim]) -> dict[int, set[str]]:
    digests: dict[int, set[str]] = {}
    for claim in group:
        digests.setdefault(claim.witness.worker, set()).add(claim.digest)
    return digests


def _truth(group: list[Claim]) -> str | None:
    """The digest that most nodes, and then most workers, have got. None for a tie.

    Between two workers that share no result, one that repeats itself beats one that does not.
    """
    backers: dict[str, set[tuple[str, int]]] = {}
    for claim in group:
        backers.setdefault(claim.digest, set()).add((claim.witness.node, claim.witness.worker))
    support = {digest: (len(dict(own)), len(own)) for digest, own in backers.items()}
    best = max(support, key=support.__getitem__)
    if support[best][1] > 1:
        return best if list(support.values()).count(support[best]) == 1 else None
    digests = _digests_by_worker(group)
    steady = [worker for worker, own in digests.items() if len(own) == 1]
    repeats = sum(claim.witness.worker in steady for claim in group)
    return min(digests[steady[0]]) if len(digests) > len(steady) == 1 and repeats > 1 else None
