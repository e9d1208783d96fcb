"""What a verified step adds to its vote, and what all members make of that."""

from collections.abc import Sequence
from typing import NamedTuple

from elastic.protocol.disputes import Claim, Witness, by_sample

_MOST_DISPUTED = 2
"""More micro-batches than this would not help a hearing."""


class Standing(NamedTuple):
    """Whether a worker can be expected to get the same bits as the others."""

    witness: Witness
    hardware: str
    data: str
    """A digest of a few samples of its dataset."""
    lacks_kernel: bool
    has_findings: bool
    """It has found hidden state, or that its repeats give other bits."""


class Check(NamedTuple):
    """A worker's part."""

    standing: Standing
    claims: list[Claim]
    is_coupled: bool
    """The Task's own collectives tie its micro-batch to those of other shard ranks."""


class CheckOutcome(NamedTuple):
    agreed: int = 0
    """How many micro-batches were computed at least twice, to the same bits."""
    is_mutual: bool = False
    """They were compared between workers, and not just repeated."""
    conflicts: frozenset[Claim] = frozenset()
    excuse: str = ""
    """Why the same bits are not to be expected. There are then no conflicts."""


class Disagreement(Exception):
    """All members raise it in place of committing the step."""

    def __init__(self, claims: frozenset[Claim]) -> None:
        self.claims = claims


def compare(checks: Sequence[Check]) -> CheckOutcome:
    if excuse := _excuse(checks):
        return CheckOutcome(excuse=excuse)
    groups = by_sample(claim for check in checks for claim in check.claims)
    differing = {sample for sample, own in groups.items() if len({c.digest for c in own}) > 1}
    disputed = sorted({sample.micro_batch for sample in differing})[:_MOST_DISPUTED]
    return CheckOutcome(
        agreed=len({sample.micro_batch for sample in groups}),
        is_mutual=any(len({claim.witness for claim in own}) > 1 for own in groups.values()),
        conflicts=frozenset(
            claim for each in differing if each.micro_batch in disputed for claim in groups[each]
        ),
    )


def _excuse(checks: Sequence[Check]) -> str:
    standings = [check.standing for check in checks]
    if len({each.hardware for each in standings}) > 1:
        return "the workers' hardware or libraries differ"
    if len({each.data for each in standings if each.data}) > 1:
        return "dataset() gives other samples on one worker than on another"
    if any(each.lacks_kernel for each in standings):
        return "an operation has no deterministic kernel"
    # A faulty machine finds that its own repeats differ. The Task's faults show on most workers.
    if 2 * sum(each.has_findings for each in standings) > len(standings):
        return "the Task has hidden state, or does not give the same bits twice"
    if any(check.is_coupled for check in checks):
        return "the Task's own collectives make a micro-batch depend on other shard ranks"
    return ""
