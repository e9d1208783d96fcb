"""Who is found to compute wrong numbers, from the claims alone."""

import pytest

from elastic.membership.judgment import culprits, is_unrepeatable
from elastic.protocol.disputes import Claim, Sample, Witness


def claims(*digests, nodes=None, sample=0):
    """Each worker's passes over one micro-batch, with a letter for each pass's digest."""
    return [
        Claim(Witness(worker, (nodes or "nnnnn")[worker], 0, False), Sample(sample), each, (1, at))
        for worker, own in enumerate(digests)
        for at, each in enumerate(own)
    ]


def blamed(evidence):
    return [culprit.witness.worker for culprit in culprits(evidence)]


@pytest.mark.parametrize(
    ("digests", "found"),
    [
        (("aaa", "aaa", "bbb"), [2]),
        (("aaa", "aba"), [1]),
        (("aaa", "bcd"), [1]),
        (("aaa", "bbb", "aaa", "bbb", "aaa"), [1, 3]),
        (("aaa", "aaa"), []),
    ],
    ids=["outvoted", "now and then", "never the same", "two culprits", "nobody"],
)
def test_the_culprits(digests, found):
    assert blamed(claims(*digests)) == found


@pytest.mark.parametrize("digests", [("aaa", "bbb"), ("aa", "aa", "bb", "bb"), ("a", "bc"), ["ab"]])
def test_a_tie_blames_nobody_and_another_worker_may_break_it(digests):
    assert blamed(claims(*digests)) == []
    assert not is_unrepeatable(claims(*digests))


@pytest.mark.parametrize("digests", [("abc", "def"), ("aab", "aca"), ("aaa", "bbb", "ccc")])
def test_results_that_follow_no_rule_blame_nobody(digests):
    assert blamed(claims(*digests)) == []
    assert is_unrepeatable(claims(*digests))


def test_two_nodes_outvote_more_workers_on_one():
    assert blamed(claims("a", "a", "b", "b", "b", nodes="xyzzz")) == [2, 3, 4]


def test_a_culprit_is_steady_only_if_it_was_wrong_in_each_of_many_passes():
    def is_steady(own):
        (culprit,) = culprits(claims("a" * 9, "a" * 9, own))
        return culprit.is_steady

    assert is_steady("b" * 9)
    assert not is_steady("b" * 8 + "a")
    assert not is_steady("bb")


def test_other_micro_batches_are_not_compared():
    assert blamed(claims("aa", "aa") + claims("bb", "bb", sample=1)) == []
