"""Of part 2: a joint loss, a loss for each optimizer, and sums."""

import pytest

from tests.support.faults import events
from tests.support.kinds import EVEN, ActorCritic, Contrastive, Counting
from tests.support.reference import assert_matches, assert_same_bits, plain_loop

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(90)]


@pytest.mark.parametrize("kind", [Contrastive, ActorCritic, Counting])
def test_it_matches_a_plain_loop(fit, configure, kind):
    reference = plain_loop(kind(), configure(train=EVEN), accumulate=kind is not Contrastive)
    assert_matches(fit(kind(), train=EVEN), reference, 1e-4)


def test_a_joint_loss_repeats_its_dropout_and_has_the_same_bits_on_two_workers(fit):
    train = EVEN | {"precision": "bf16"}
    alone = fit(Contrastive(dropout=0.2), train=train)
    assert events(alone, "warning") == []
    assert_same_bits(fit(Contrastive(dropout=0.2), 2, train=train), alone)
