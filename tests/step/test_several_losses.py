import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic import Loss, TaskError
from elastic.config import load_config
from elastic.worker.solo import open_solo
from tests.support.kinds import (
    EVEN,
    TRAIN,
    ActorCritic,
    Contrastive,
    Encoder,
    Players,
    changed,
    rows_of,
)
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


def test_layers_that_after_update_thaws_get_no_such_warning():
    def model(self):
        model = Players()
        for module in (model.first, model.blocks, model.actor):
            module.requires_grad_(False)
        model.actor.bias.requires_grad_()
        return model

    def loss(self, model, batch):
        return Loss([each.square().mean() for each in model(batch[0])])

    thawing = {"after_update": lambda self, model: model.requires_grad_()}
    assert rows_of(changed(ActorCritic, model=model, loss=loss, **thawing), 2)[1] == []


def test_a_step_without_any_loss_gets_a_warning():
    (warning,) = rows_of(changed(ActorCritic, loss=lambda *_: Loss([None, None])), 2)[1]
    assert "trained nothing" in warning


class Heads(ActorCritic):
    """Uses the root's weights after the model's forward pass, where no hook gathers them."""

    def loss(self, model, batch):
        action, value = model(batch[0])
        own = model.critic(action * model.centers[0]).square().mean()
        return Loss([own + action.square().mean(), own + value.square().mean()])


class JointHeads(Contrastive):
    model, optimizer = ActorCritic.model, ActorCritic.optimizer

    def embed(self, model, batch):
        return Encoder.forward(model, batch[0] + 0 * model(batch[0])[0])

    def joint_loss(self, model, z):
        value = model.critic(model.blocks[1](z) * model.centers[0]).var()
        return Loss([value + z.var(), value])

    def eval_metrics(self, outputs):
        return {}


@pytest.mark.parametrize("kind", [Heads, JointHeads])
def test_on_a_mesh_each_loss_may_use_the_roots_weights(kind, fit, configure):
    result = fit(kind(), 2, train=EVEN, mesh={"shard": 2})
    assert_matches(result, plain_loop(kind(), configure(train=EVEN), accumulate=kind is Heads))


def freezing(self, model, batch):
    loss = ActorCritic.loss(self, model, batch)
    model.critic.requires_grad_(False)
    return loss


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
    "left critic.weight frozen": {"loss": freezing},
    "critic.bias is in two optimizers": {"optimizer": overlapping},
}


@pytest.mark.parametrize("message", BREACHES)
def test_a_breach_is_named(message):
    with pytest.raises(TaskError, match=message):
        rows_of(changed(ActorCritic, **BREACHES[message]))
