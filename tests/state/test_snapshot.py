import json
from collections import Counter

import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as schedules

from elastic.comm.shards import as_bytes, fold
from elastic.state.codec import decode, encode
from tests.support.faults import resize
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Regression


def test_state_survives_json():
    state = {
        1: (2.5, float("inf")),
        "s": {3},
        "c": Counter([4]),
        "n": np.float32(0.1),
        "b": b"\0",
        "d": torch.half,
    }
    tensors = {}
    tree = json.loads(
        json.dumps(encode(state | {"t": torch.ones(2), "f": len}, "x", tensors.__setitem__))
    )
    decoded = decode(tree, tensors.__getitem__)
    assert decoded.pop("t").tolist() == [1, 1]
    assert repr(decoded) == repr(state)


def test_a_folded_digest_shows_any_flipped_bit():
    data = as_bytes(torch.randn(20_001))
    assert len(fold(data)) < len(data) / 4
    for index in (0, 40_000, len(data) - 1):
        changed = data.clone()
        changed[index] ^= 1
        assert not torch.equal(fold(changed), fold(data))


class Float64Momentum(torch.optim.Optimizer):
    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr})

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                state = self.state[p]
                state["velocity"] = 0.9 * state.get("velocity", 0) + p.grad.double()
                state["count"] = state.get("count", 0) + 1
                p.data -= group["lr"] * state["velocity"] / state["count"]


OPTIMIZERS = {
    "own dtypes": (Float64Momentum, lambda o: schedules.LambdaLR(o, lambda step: 1 / (1 + step))),
    "state from the start": (torch.optim.Adagrad, lambda o: schedules.MultiStepLR(o, [3, 7])),
    "factored state": (torch.optim.Adafactor, lambda o: None),
    "live betas": (torch.optim.NAdam, lambda o: schedules.OneCycleLR(o, 0.02, total_steps=13)),
    "nested schedule": (
        torch.optim.RMSprop,
        lambda o: schedules.SequentialLR(
            o, [schedules.LinearLR(o), schedules.CosineAnnealingLR(o, 9)], [5]
        ),
    ),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_joins_and_resumes_carry_the_whole_optimizer(fit, kind):
    class Chosen(Regression):
        def optimizer(self, model):
            return OPTIMIZERS[kind][0](model.parameters(), 0.01)

        def scheduler(self, optimizer):
            return OPTIMIZERS[kind][1](optimizer)

    script = {2: resize(1), 4: resize(2), 8: lambda trainer: trainer.stop()}
    train = GATED | {"offload_optimizer": True}
    fit(Chosen(), (1, 2), script, train=train, run={"name": "run"})
    assert_same_bits(fit(Chosen(), train=GATED, run={"name": "run"}), fit(Chosen(), train=GATED))
