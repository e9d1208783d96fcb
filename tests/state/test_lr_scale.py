"""`train.lr_scale`, against plain loops whose optimizers are given the scaled rates."""

import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR

from elastic import ConfigError
from elastic.state.snapshot import capture
from tests.support.faults import events
from tests.support.handover import new_state, plain_weights, train, weights
from tests.support.reference import assert_matches, plain_loop
from tests.support.tasks import Regression


class TwoRates(Regression):
    """A recursive schedule over a number and a tensor. After step 4 the rates are `later` fold."""

    first, later = 1, 1

    def optimizer(self, model):
        groups = [
            {"params": model[0].parameters(), "lr": 0.02 * self.first},
            {"params": model[2].parameters(), "lr": torch.tensor(0.01 * self.first)},
        ]
        self.made = torch.optim.AdamW(groups)
        return self.made

    def scheduler(self, optimizer):
        return ExponentialLR(optimizer, 0.9)

    def after_update(self, model):
        for group in self.made.param_groups if self.progress.step == 4 else ():
            group["lr"] *= self.later / self.first


def test_it_scales_every_group_and_may_change_on_a_resume(fit, configure):
    fit(TwoRates(), run={"name": "run"}, train={"steps": 4, "lr_scale": 0.3})
    result = fit(TwoRates(), run={"name": "run"}, train={"lr_scale": 1.5})
    assert_matches(result, plain_loop(TwoRates(first=0.3, later=1.5), configure()))
    rates = [0.02 * 0.9**step * (0.3 if step < 4 else 1.5) for step in range(12)]
    assert result.history["lr"].to_pylist() == pytest.approx(rates)
    (warning,) = events(result, "warning")
    assert warning.message == "train.lr_scale was 0.3, and is now 1.5"


def test_no_snapshot_has_the_scaled_rate():
    def make(model):
        return TwoRates().optimizer(model)

    scaled, plain = (capture(train(new_state(make, lr_scale=k), 3)) for k in (0.3, 1))
    assert scaled.tree == plain.tree
    assert scaled.pieces["optimizers/0/param_groups/1/lr"].tensor == torch.tensor(0.01)


class Decaying(torch.optim.SGD):
    def step(self):
        super().step()
        self.param_groups[0]["lr"] *= 0.9


def test_an_optimizer_may_change_its_own_rate():
    state = train(new_state(lambda model: Decaying(model.parameters(), 0.2), lr_scale=0.5), 4)
    assert weights(state.model) == plain_weights(lambda m: Decaying(m.parameters(), 0.1), 4)


def test_an_optimizer_without_a_rate_is_refused():
    with pytest.raises(ConfigError, match=r"lr_scale is 0.5, but Optimizer has no 'lr'"):
        new_state(lambda model: torch.optim.Optimizer(model.parameters(), {}), lr_scale=0.5)


def test_rprop_is_refused_since_it_reads_its_rate_only_once():
    with pytest.raises(ConfigError, match="Rprop"):
        new_state(lambda model: torch.optim.Rprop(model.parameters()), lr_scale=0.5)
