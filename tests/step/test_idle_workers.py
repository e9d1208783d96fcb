import pytest

from tests.support.faults import events, kill, settled
from tests.support.tasks import Regression


@pytest.mark.parametrize(("micro_batch", "told"), [(10, 1), (7, 0)])
def test_idle_workers_are_mentioned_once_and_not_for_an_epochs_short_end(fit, micro_batch, told):
    train = {"steps": 6, "micro_batch_size": micro_batch, "eval_every_steps": 3}
    result = fit(Regression(), 3, {3: [kill(0), settled(3)]} if told else None, train=train)
    assert ["will idle" in event.message for event in events(result, "warning")] == [True] * told
