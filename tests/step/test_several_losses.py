import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic import Loss, TaskError
from elastic.config import load_config
from elastic.worker.solo import open_solo
from tests.support.kinds import TRAIN, ActorCritic, changed, rows_of
from tests.support.reference import assert_matches, plain_loop
from tests.support.tasks import Regression


@pytest.mark.parametrize("offload", [False, True])
def test_an_optimizer_that_sits_out_is_not_called_and_its_schedule_waits(offload):
    calls = []

    def optimizer(self, model):
        made = ActorCritic.optimizer(self, model)
        made[1].register_step_pre_hook(lambda *_: calls.append(self.progress.step))
        return made

    config = load_config({"train": TRAIN | {"offload_optimizer": offload}})
    with open_solo(changed(ActorCritic, optimizer=optimizer), config) as solo:
        state = solo.context.state
        solo.step(), solo.step()
        resting = [state.optimizers.all[1].state_dict()["state"], state.model.critic.state_dict()]
        before = copy.deepcopy(resting)
        solo.step()
        torch.testing.assert_close(resting, before, rtol=0, atol=0)
        assert calls == [2]
        assert [each.last_epoch for each in state.optimizers.schedulers] == [3, 1]


class Table(Regression):
    """A sparse table under one optimizer, and a checkpointed shared layer under the other."""

    reentrant = True

    def model(self):
        return nn.ModuleList([nn.Embedding(5, 8, sparse=True), nn.Linear(8, 8)])

    def optimizer(self, model):
        return [torch.optim.SGD(part.parameters(), 0.01) for part in model]

    def loss(self, model, batch):
        x = batch[0] + model[0]((batch[0][:, 0].abs() * 9).long() % 5)
        for _ in range(2 if self.progress.training else 0):
            x = checkpoint(model[1], x, use_reentrant=True) if self.reentrant else model[1](x)
        return Loss([x.square().mean() if self.progress.step != 3 else None, x.sin().mean()])


def test_sparse_gradients_and_reentrant_checkpointing(fit, configure):
    reference = plain_loop(Table(reentrant=False), configure(train=TRAIN))
    assert_matches(fit(Table(), 2, train=TRAIN), reference)


def test_losses_in_the_wrong_order_get_a_warning():
    def loss(self, model, batch):
        return Loss([model[1](batch[0]).sum(), model[0].weight.sum()])

    _, warnings = rows_of(changed(Table, loss=loss), 2)
    assert [each.partition(" (")[0] for each in warnings] == [
        f"Loss.value[{n}] reaches no parameter of optimizer {n}" for n in (0, 1)
    ]


def overlapping(self, model):
    return [torch.optim.SGD(part.parameters(), 0.01) for part in (model, model.critic)]


def returning(make):
    return {"loss": lambda self, model, batch: make(model(batch[0])[0].mean())}


BREACHES = {
    "a list of 3 losses.*has made 2": returning(lambda value: Loss([value] * 3)),
    r"returned tuple.*elastic.Loss": returning(lambda value: (value, value)),
    "returned float": returning(lambda value: Loss([value, 0.0])),
    "returned NoneType": returning(lambda value: Loss(None)),
    "no trainable parameter.*None lets": returning(lambda value: Loss([value, value.detach()])),
    "critic.bias is in two optimizers": {"optimizer": overlapping},
}


@pytest.mark.parametrize("message", BREACHES)
def test_a_breach_is_named(message):
    with pytest.raises(TaskError, match=message):
        rows_of(changed(ActorCritic, **BREACHES[message]))
