"""All that an optimizer keeps, wherever it keeps it."""

import enum
import json
import random
import time
from collections import OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from schedulefree import ScheduleFreeWrapper
from torch import nn
from torch.optim.lr_scheduler import StepLR

from elastic import CheckpointError, ConfigError, TaskError
from elastic.state.codec import Codec, decode, encode
from elastic.state.snapshot import capture, digest
from tests.support.faults import events
from tests.support.handover import (
    assert_carried,
    hand_over,
    new_state,
    plain_weights,
    train,
    weights,
)
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.shaking import TRAIN, assert_survives_shaking
from tests.support.tasks import Regression


@pytest.mark.usefixtures("warm_libraries")
def test_soaps_strides_travel(fit):
    class Soapy(Regression):
        def model(self):
            return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 24), nn.Linear(24, 1))

        def optimizer(self, model):
            from pytorch_optimizer import SOAP

            return SOAP(model.parameters(), precondition_frequency=3)

    assert_survives_shaking(fit, Soapy())


@pytest.mark.usefixtures("warm_libraries")
def test_a_rehearsed_update_leaves_no_trace_in_the_objects_of_an_optimizers_state(fit, configure):
    class Preconditioned(Regression):
        def optimizer(self, model):
            from pytorch_optimizer import ScalableShampoo

            options = {"start_preconditioning_step": 2, "preconditioning_compute_steps": 2}
            return ScalableShampoo(model.parameters(), use_svd=True, **options)

    result = fit(Preconditioned(), train=TRAIN)
    assert events(result, "warning") == []
    assert_matches(result, plain_loop(Preconditioned(), configure(train=TRAIN)))


class Looking(Regression):
    def optimizer(self, model):
        from pytorch_optimizer import Lookahead

        betas = OmegaConf.create({"betas": [0.8, 0.9]}).betas
        return Lookahead(torch.optim.RAdam(model.parameters(), 0.02, betas), k=3)


@pytest.mark.usefixtures("warm_libraries")
def test_lookahead_around_an_optimizer_with_omegaconf_betas(fit, configure):
    result = assert_survives_shaking(fit, Looking())
    assert_matches(result, plain_loop(Looking(), configure(train=TRAIN)))


class Own(Regression):
    def optimizer(self, model):
        return self.kind(model)

    def scheduler(self, optimizer):
        return None


@pytest.mark.slow
def test_a_wrapper_resumes_on_another_mesh(fit, configure):
    task = Own(kind=Sharing)
    fit(task, 2, mesh={"shard": 2}, train=TRAIN | {"steps": 4}, run={"name": "run"})
    fit(task, train=TRAIN | {"steps": 8}, run={"name": "run"})
    result = fit(task, 2, mesh={"shard": 2}, train=TRAIN, run={"name": "run"})
    assert_matches(result, plain_loop(task, configure(train=TRAIN)))


@pytest.mark.slow
def test_an_optimizers_attributes_survive_shaking(fit, configure):
    result = assert_survives_shaking(fit, Own(kind=Forgetful))
    assert_matches(result, plain_loop(Own(kind=Forgetful), configure(train=TRAIN)), 1e-4)
    assert events(result, "warning") == []


class BuildsItsScheduler(Regression):
    def optimizer(self, model):
        optimizer = super().optimizer(model)
        self.made = StepLR(optimizer, 3, 0.8)
        return optimizer

    def scheduler(self, optimizer):
        return None if self.steps_it else self.made

    def after_update(self, model):
        if self.steps_it:
            self.made.step()


@pytest.mark.parametrize("steps_it", [False, True])
def test_a_scheduler_that_is_built_in_optimizer_trains_and_resumes(fit, undisturbed, steps_it):
    task = BuildsItsScheduler(steps_it=steps_it)
    fit(task, run={"name": "run"}, train=TRAIN | {"steps": 4})
    resumed = fit(task, run={"name": "run"}, train=TRAIN)
    assert_same_bits(resumed, undisturbed(Regression(), train=TRAIN))
    assert events(resumed, "warning") == []


class Phase(enum.Enum):
    EARLY, LATE = 1, 2


class Average:
    value = 0.0


class Forgetful(torch.optim.Optimizer):
    """Its state dict has only a part of what it keeps."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.01, "phase": Phase.EARLY})
        self.model = model
        self.views = [p.data for p in model.parameters()]
        self.first_group = self.param_groups[0]
        self.calls = 0
        self.norms = deque(maxlen=3)
        self.by_id = defaultdict(lambda: 0)
        self.noise = torch.Generator().manual_seed(1)
        self.dice = random.Random(2)
        self.numpy_dice = np.random.default_rng(3)
        self.old_numpy_dice = np.random.RandomState(4)

    def step(self):
        self.calls += 1
        self.stepped_at = time.time()
        group = self.first_group
        group["phase"] = Phase.LATE if self.calls == 2 else group["phase"]
        group["lr"] *= 0.99
        for p, view in zip(group["params"], self.views, strict=True):
            self.norms.append(p.grad.norm())
            self.by_id[id(p)] = 0.5 * self.by_id[id(p)] + p.grad
            average = self.state[p].setdefault("average", Average())
            average.value = 0.5 * average.value + p.grad
            last = self.state[p].get("last", 0)
            self.state[p]["last"] = p.grad  # and no copy
            update = self.by_id[id(p)] + last + average.value + sum(self.norms) / self.calls
            update += torch.rand((), generator=self.noise) * self.dice.random()
            update += self.numpy_dice.random() * self.old_numpy_dice.randn()
            view -= group["lr"] * update / group["phase"].value


class Sharing(torch.optim.Optimizer):
    """A wrapper that shares its groups with the wrapped optimizer, and saves only that one."""

    def __init__(self, model):
        self.inner = torch.optim.Adam(model.parameters(), torch.tensor(0.01))
        self.param_groups, self.state = self.inner.param_groups, defaultdict(dict)

    def step(self):
        self.param_groups[0]["lr"] = self.param_groups[0]["lr"] * 0.9
        self.inner.step()
        for p in self.param_groups[0]["params"]:
            p.data.lerp_(self.state[p].setdefault("anchor", p.detach().clone()), 0.1)

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)


@pytest.mark.parametrize("make", [Forgetful, Sharing])
def test_what_a_state_dict_lacks_is_carried(make):
    assert_carried(make)


def test_a_wrapper_may_be_offloaded():
    assert_carried(Looking().optimizer, offload=True)


def test_another_wrapped_optimizer_is_refused():
    def around(kind):
        return new_state(lambda model: ScheduleFreeWrapper(kind(model.parameters())))

    with pytest.raises(ConfigError, match=r"made ScheduleFreeWrapper, SGD, and now .*, Adam"):
        hand_over(around(torch.optim.SGD), around(torch.optim.Adam))


def test_a_workers_own_timings_are_no_drift():
    one, other = (train(new_state(Forgetful), 2) for _ in range(2))
    assert one.optimizers.all[0].stepped_at != other.optimizers.all[0].stepped_at
    assert digest(capture(one)) == digest(capture(other))


def test_an_earlier_state_replaces_all_of_a_later_one():
    state = hand_over(new_state(Forgetful), train(new_state(Forgetful), 3))
    assert not hasattr(state.optimizers.all[0], "stepped_at")
    assert weights(train(state, 4).model) == plain_weights(Forgetful, 4)


def test_unusual_values_survive_json():
    values = [
        deque([1, (2,)], maxlen=3),
        OrderedDict(b=1, a=2),
        defaultdict(list, {1: [2]}),
        torch.Size([2]),
        torch.device("cpu"),
        range(1, 9, 2),
        1 + 2j,
        np.complex128(1 + 2j),
        np.longdouble(1) / 3,
        np.array([["a", "bc"]]),
        torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], [4], check_invariants=True),
    ]
    tensors = {}
    tree = json.loads(json.dumps(encode(values, "x", tensors.__setitem__)))
    assert repr(decode(tree, tensors.__getitem__)) == repr(values)


def test_only_the_optimizers_own_classes_are_encoded_and_made():
    tree = Codec(packages=[__name__.partition(".")[0]]).encode(Average(), "x", None)
    with pytest.raises(CheckpointError, match="Average, which the optimizer's package does not"):
        decode(tree, None)
    with pytest.raises(TaskError, match="x is a Average"):
        encode(Average(), "x", None)
