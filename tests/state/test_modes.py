"""Train and eval mode: of modules, and of optimizers that switch the weights."""

import pytest
import schedulefree
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from elastic import load_weights
from elastic.cli import main
from elastic.state.model_state import InitialModes
from elastic.state.snapshot import capture, digest
from tests.support.handover import new_state, plain_weights, train, weights
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.shaking import TRAIN, assert_survives_shaking
from tests.support.tasks import Noisy, Regression


def test_a_mode_that_is_set_in_mid_run_is_carried(fit):
    class Settling(Noisy):
        def after_update(self, model):
            if self.progress.step == 3:
                model[1].eval()

    assert assert_survives_shaking(fit, Settling()).state_dict()["1.num_batches_tracked"] == 3


def test_the_audit_sees_a_mode():
    state = new_state(lambda model: torch.optim.SGD(model.parameters()))
    before = digest(capture(state))
    state.model[1].eval()
    assert digest(capture(state)) != before


def trunk():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))


@pytest.mark.parametrize("frozen_by", ["requires_grad", "the optimizer"])
def test_a_frozen_trunk_stays_in_eval_mode(fit, configure, frozen_by):
    class Probe(Regression):
        def model(self):
            frozen = trunk().eval().requires_grad_(frozen_by != "requires_grad")
            return nn.Sequential(frozen, nn.Linear(8, 1))

        def optimizer(self, model):
            return super().optimizer(model[1])

    result = fit(Probe(), train=TRAIN)
    expected = plain_loop(Probe(), configure(train=TRAIN), keep_modes=True).model.state_dict()
    torch.testing.assert_close(result.state_dict(), dict(expected))
    assert result.state_dict()["0.1.num_batches_tracked"] == 0


def with_new_head(model):
    model[1] = nn.Linear(8, 1)
    return model


def with_adapter(network):
    network.requires_grad_(False)[0].add_module("adapter", nn.Linear(8, 8))
    return network


BUILT = {
    "wholly in eval mode": (
        lambda: nn.Sequential(trunk().requires_grad_(False), trunk()).eval(),
        [],
    ),
    "with a new head": (lambda: with_new_head(nn.Sequential(trunk(), trunk()).eval()), []),
    "a trained backbone": (lambda: nn.Sequential(trunk().eval(), nn.Linear(8, 1)), []),
    "a backbone with adapters": (lambda: nn.Sequential(with_adapter(trunk().eval())), []),
    "single layers": (
        lambda: nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8).eval(), nn.Dropout().eval()),
        ["1", "2"],
    ),
}


@pytest.mark.parametrize("kind", BUILT)
def test_what_a_new_model_keeps_in_eval_mode(kind):
    make, expected = BUILT[kind]
    InitialModes(model := make())
    assert [name for name, module in model.named_modules() if not module.training] == expected


class ScheduleFree(Regression):
    def optimizer(self, model):
        self.made = schedulefree.AdamWScheduleFree(model.parameters(), 0.02)
        return self.made

    def scheduler(self, optimizer):
        return None


def test_everyone_gets_a_schedule_free_optimizers_averaged_weights(fit, configure, tmp_path):
    task = ScheduleFree()
    result = assert_survives_shaking(fit, task)
    reference = plain_loop(task, configure(train=TRAIN))
    assert_matches(result, reference)
    x, y = task.eval_dataset().tensors
    assert result.metrics["eval_loss"] == pytest.approx(F.mse_loss(reference.model(x), y).item())
    assert main(["export", result.path, str(tmp_path / "out")]) == 0
    still = {"steps": 1, "global_batch_size": 16}
    started = fit(Regression(lr=0.0), run={"init_from": result.path}, train=still).state_dict()
    for seen in (load_weights(result.path), load_file(tmp_path / "out/model.safetensors"), started):
        torch.testing.assert_close(seen, result.state_dict(), rtol=0, atol=0)


def test_a_task_may_switch_the_optimizer_itself(fit):
    class Switching(ScheduleFree):
        def loss(self, model, batch):
            if not self.progress.training:
                self.made.eval()
            loss = super().loss(model, batch)
            self.made.train()
            return loss

    assert_same_bits(fit(Switching(), train=TRAIN), fit(ScheduleFree(), train=TRAIN))


def schedule_free(model):
    return schedulefree.AdamWScheduleFree(model.parameters(), 0.02)


def wrapped(model):
    return schedulefree.ScheduleFreeWrapper(torch.optim.SGD(model.parameters(), 0.1))


@pytest.mark.parametrize("offload", [False, True])
@pytest.mark.parametrize("make", [schedule_free, wrapped])
def test_evaluating_changes_no_bit_of_training(make, offload):
    state = train(new_state(make, offload=offload), 5)
    before = digest(capture(state))
    with state.evaluating():
        evaluated = weights(state.model)
    assert digest(capture(state)) == before
    assert weights(train(state, 3).model) == plain_weights(make, 8)
    other = train(new_state(make), 5)
    other.optimizers.all[0].eval()
    assert evaluated == weights(other.model)


def test_an_optimizer_that_the_task_left_in_eval_mode_stays_so():
    state = train(new_state(schedule_free), 5)
    state.optimizers.all[0].eval()
    before = digest(capture(state)), weights(state.model)
    with state.evaluating():
        assert weights(state.model) == before[1]
    assert digest(capture(state)) == before[0]


def test_an_eval_that_fails_on_an_unused_parameter_is_told():
    class Strict(schedulefree.AdamWScheduleFree):
        def eval(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.copy_(self.state[parameter]["z"])

    state = new_state(lambda model: Strict(model.parameters()))
    state.model[3].bias.requires_grad_(False)
    before = weights(train(state, 3).model)
    with pytest.warns(UserWarning, match=r"Strict.eval\(\) found no 'z'"), state.evaluating():
        assert weights(state.model) == before


@pytest.mark.slow
def test_averaged_weights_on_a_mesh_and_after_a_resume_without_one(fit, configure):
    run = {"name": "run"}
    fit(ScheduleFree(), 2, mesh={"shard": 2}, train=TRAIN | {"steps": 4}, run=run)
    fit(ScheduleFree(), train=TRAIN | {"steps": 8, "offload_optimizer": True}, run=run)
    result = fit(ScheduleFree(), 2, mesh={"shard": 2}, train=TRAIN, run=run)
    reference = plain_loop(ScheduleFree(), configure(train=TRAIN))
    assert_matches(result, reference)
    x, y = ScheduleFree().eval_dataset().tensors
    expected = F.mse_loss(reference.model(x), y).item()
    assert result.metrics["eval_loss"] == pytest.approx(expected, rel=1e-4)
