"""A `TrainState` in this process, handed to a newly built one in mid-run, beside a plain loop."""

import json
from types import SimpleNamespace

import torch
from torch import nn

from elastic.comm.shards import digest_of
from elastic.state.loss_scale import LossScale
from elastic.state.optimizers import Optimizers
from elastic.state.snapshot import capture, digest, install
from elastic.state.stored import for_checkpoint, for_training
from elastic.state.train_state import TrainState
from elastic.util.seeds import seed_all

ALONE = SimpleNamespace(owns=lambda dims: True, device=torch.device("cpu"))


def network(bias=True):
    torch.manual_seed(0)
    layers = [nn.Linear(8, 24, bias), nn.Tanh(), nn.Linear(24, 24, bias), nn.Linear(24, 3, bias)]
    return nn.Sequential(*layers)


def new_state(make, model=network, **options):
    """`make(model)` gives the optimizer."""
    built = model()
    optimizers = Optimizers(built, [make(built)], **{"offload": False} | options)
    return TrainState(built, optimizers, LossScale(False, 1.0), ALONE)


def _backward(model, step):
    seed_all(0, "update", step)
    x = torch.randn(16, 8)
    model.zero_grad()
    (model(x) - x[:, :3].sin()).square().mean().backward()


def train(state, steps):
    """As in a worker, each step's gradients lie in the same memory."""
    buckets = {p: torch.empty_like(p) for p in state.model.parameters()}
    for _ in range(steps):
        state.step += 1
        for bucket in buckets.values():
            bucket.fill_(torch.nan)
        _backward(state.model, state.step)
        for parameter, bucket in buckets.items():
            parameter.grad = (
                parameter.grad if parameter.grad is None else bucket.copy_(parameter.grad)
            )
        state.optimizers.step()
    return state


def plain_weights(make, steps, model=network):
    built = model()
    optimizer = make(built)
    getattr(optimizer, "train", lambda: None)()
    for step in range(1, steps + 1):
        _backward(built, step)
        optimizer.step()
    return weights(built)


def weights(model):
    return {key: digest_of(value) for key, value in model.state_dict().items()}


def hand_over(donor, taker):
    """By way of what a checkpoint holds: JSON, and contiguous tensors that share nothing."""
    stored = for_checkpoint(donor)
    tree = json.loads(json.dumps(stored.tree))
    tensors = {
        key: piece.tensor.clone(memory_format=torch.contiguous_format)
        for key, piece in stored.pieces.items()
    }
    install(taker, tree, for_training(tree, tensors))
    taker.refresh_copies()
    assert digest(capture(taker)) == digest(capture(donor))
    return taker


def reinstall(state):
    live = capture(state)
    install(state, live.tree, {key: piece.tensor for key, piece in live.pieces.items()})
    return state


def assert_carried(make, model=network, **options):
    """Twelve steps, with a hand-over before the first and two later, have a plain loop's bits."""
    state = new_state(make, model, **options)
    for steps in (3, 4, 5):
        state = hand_over(state, new_state(make, model, **options))
        state = train(reinstall(train(state, 1)), steps - 1)
    assert weights(state.model) == plain_weights(make, 12, model)
