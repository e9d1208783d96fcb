"""Gradients that `loss()` takes itself, on a sharded model."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from elastic import Task, TaskError
from tests.support.reference import assert_matches, plain_loop
from tests.support.tasks import Block, Regression

TRAIN = {"steps": 2, "global_batch_size": 8, "micro_batch_size": 2}
SHARDED = {"shard": 2}
slow = pytest.mark.slow


def slope(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def penalty(model, x):
    y = model(x)
    return y.square().mean() + slope(y, x).square().mean()


def penalty_alone(model, x):
    return slope(model(x), x).square().mean()


def curvature(model, x):
    return slope(slope(model(x), x), x).square().mean()


def checkpointed_penalty(model, x):
    return penalty(lambda x: checkpoint(model, x, use_reentrant=False), x)


def penalty_on_parameters(model, x):
    value = model(x).square().mean()
    slopes = torch.autograd.grad(value, list(model.parameters()), create_graph=True)
    return value + sum(each.square().sum() for each in slopes)


def adversarial(model, x):
    (direction,) = torch.autograd.grad(model(x).square().mean(), x)
    return model(x + 0.1 * direction).square().mean()


def detached_penalty(model, x):
    y = model(x)
    return (y * slope(y, x).detach().mean()).square().mean()


def blocks():
    return nn.Sequential(Block(8), Block(8), nn.Linear(8, 1))


def root_only():
    return nn.Sequential(nn.Linear(8, 1), nn.Tanh())


def norms():
    """Their kernels would read the freed memory, and not notice."""
    return nn.Sequential(nn.LayerNorm(8), nn.Tanh(), nn.LayerNorm(8), nn.Tanh())


class Inner(Regression):
    optimizer_name, lr = "SGD", 0.002
    eval_dataset = Task.eval_dataset

    def model(self):
        return self.make()

    def loss(self, model, batch):
        return self.how(model, batch[0].requires_grad_())


@pytest.mark.parametrize(
    ("make", "how", "precision"),
    [
        (blocks, penalty, "fp32"),
        (blocks, penalty_on_parameters, "fp32"),
        (norms, penalty_alone, "fp32"),
        pytest.param(blocks, curvature, "fp32", marks=slow),
        pytest.param(blocks, checkpointed_penalty, "fp32", marks=slow),
        pytest.param(root_only, penalty, "fp32", marks=slow),
        pytest.param(blocks, penalty, "bf16", marks=slow),
    ],
)
def test_a_gradient_of_a_gradient_is_refused_by_name(fit, make, how, precision):
    with pytest.raises(TaskError, match=r"(?s)gradient penalty.*mesh\.shard: 1") as raised:
        fit(Inner(make=make, how=how), 2, train=TRAIN | {"precision": precision}, mesh=SHARDED)
    assert "setStorage" not in str(raised.value)


@pytest.mark.parametrize("how", [adversarial, detached_penalty])
def test_an_inner_gradient_that_is_not_differentiated_trains(fit, configure, how):
    task = Inner(make=blocks, how=how)
    result = fit(task, 2, train=TRAIN, mesh=SHARDED)
    assert_matches(result, plain_loop(task, configure(train=TRAIN), accumulate=True))
