"""Loss scaling, overflow and skipped steps."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from elastic import Loss, TaskError
from elastic.state.loss_scale import GROWTH_INTERVAL, LossScale
from elastic.step import loss_weight, precision
from tests.support.faults import Fault, settled
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import Regression, table

CLIPS = [{}, {"clip_norm": 0.5}, {"clip_value": 0.05}, {"clip_norm": 0.5, "clip_value": 0.05}]


class TwoOptimizers(Regression):
    scale, fused = 1024.0, False

    def setup(self, device):
        super().setup(device)
        precision.INITIAL_SCALE = self.scale

    def optimizer(self, model):
        return [
            torch.optim.SGD(model[0].parameters(), 0.05),
            torch.optim.AdamW(model[2].parameters(), 0.01, fused=self.fused),
        ]


@pytest.fixture(autouse=True)
def own_scale(monkeypatch):
    monkeypatch.setattr(precision, "INITIAL_SCALE", precision.INITIAL_SCALE)


@pytest.mark.parametrize("clip", CLIPS, ids=str)
@pytest.mark.parametrize(("kind", "tolerance"), [("fp32", 2e-5), ("bf16", 6e-3), ("fp16", 1e-3)])
def test_each_clip_sees_unscaled_gradients(fit, configure, clip, kind, tolerance):
    train = {"steps": 4, "precision": kind, **clip}
    result = fit(TwoOptimizers(), 2, train=train)
    assert_matches(result, plain_loop(TwoOptimizers(), configure(train=train)), tolerance)


def test_neither_the_scale_nor_a_peer_lost_before_the_update_changes_the_result(fit):
    train = {"precision": "fp16", "clip_norm": 0.5, "eval_every_steps": 2}
    task = TwoOptimizers(scale=4096.0, faults=[Fault(1, 3, "vote"), Fault(0, 7, "update")])
    result = fit(task, (1, 2), {2: settled(2), 6: settled(2)}, train=train)
    assert_same_bits(result, fit(TwoOptimizers(scale=4096.0), train=train))
    other = fit(TwoOptimizers(scale=1024.0), train=train)
    torch.testing.assert_close(result.state_dict(), other.state_dict(), rtol=0, atol=1e-5)
    norms = [each.history["grad_norm"].to_pylist() for each in (result, other)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-4)


class Spoiled(TwoOptimizers):
    """Sample 19, which only the last worker sees, is `poison` in the steps `bad`."""

    poison, bad = math.nan, (2,)

    def dataset(self):
        return TensorDataset(*table(20).tensors, torch.arange(20))

    def eval_dataset(self):
        return None

    def loss(self, model, batch):
        spoiled = self.progress.step in self.bad and 19 in batch[2]
        return super().loss(model, batch) * (self.poison if spoiled else 1)


@pytest.mark.parametrize(
    ("kind", "poison", "fused"),
    [("fp32", math.nan, False), ("fp16", 1e6, False), ("fp16", 1e6, True)],
)
def test_an_overflow_on_one_worker_skips_the_step_everywhere(fit, kind, poison, fused):
    train = {"precision": kind, "clip_value": 0.05, "shuffle": False}
    result = fit(Spoiled(poison=poison, fused=fused), 3, train=train | {"steps": 6})
    assert result.history["skipped"].to_pylist() == [False, True, False, False, False, False]
    # Every step has the same batch, so five updates are five clean steps: the schedule waited.
    clean = fit(Spoiled(bad=(), fused=fused), 3, train=train | {"steps": 5})
    torch.testing.assert_close(result.state_dict(), clean.state_dict(), rtol=0, atol=1e-5)
    assert result.history["lr"].to_pylist() == pytest.approx([0.05] * 4 + [0.04] * 2)
    with open(f"{result.checkpoint.path}/state.json") as file:
        assert f'"scale": {512.0 if kind == "fp16" else 1.0}' in file.read()


@pytest.mark.parametrize(("kind", "last"), [("fp32", 25), ("fp16", 35)])
def test_a_long_run_of_skips_is_an_error(fit, kind, last):
    with pytest.raises(TaskError, match=f"25 steps in a row were skipped, up to step {last}.*NaN"):
        fit(Spoiled(bad=range(99)), 2, train={"steps": 90, "precision": kind})


def test_a_step_of_weight_zero_is_skipped(fit):
    class Weightless(Regression):
        def loss(self, model, batch):
            empty = self.progress.step == 2
            return Loss(super().loss(model, batch) * (math.nan if empty else 1), int(not empty))

    result = fit(Weightless(), 2, train={"steps": 3})
    assert result.history["skipped"].to_pylist() == [False, True, False]
    assert all(weight.isfinite().all() for weight in result.state_dict().values())


def test_token_counts_do_not_overflow_fp16(fit):
    class Heavy(TwoOptimizers):
        def loss(self, model, batch):
            return Loss(super().loss(model, batch), 3_000_000 * len(batch[0]))

    result = fit(Heavy(), 2, train={"precision": "fp16", "steps": 3})
    assert not any(result.history["skipped"].to_pylist())


def test_running_statistics_hold_committed_steps_only(fit):
    class Normed(Spoiled):
        def model(self):
            return nn.Sequential(nn.BatchNorm1d(8), nn.Identity(), nn.Linear(8, 1))

        def loss(self, model, batch):
            x = batch[0].clone()
            x[0, 0] = math.inf if self.progress.step == 2 else x[0, 0]
            return F.mse_loss(model(x), batch[1])

    result = fit(Normed(), 2, train={"steps": 4, "shuffle": False, "micro_batch_size": 5})
    expected = nn.BatchNorm1d(8)
    for _ in range(3):
        expected(table(20).tensors[0][:5])
    state = result.state_dict()
    assert state["0.num_batches_tracked"] == 3
    torch.testing.assert_close(state["0.running_mean"], expected.running_mean)


def test_half_precision_parameters_keep_their_dtype(fit):
    class Half(Regression):
        def model(self):
            return super().model().bfloat16()

        def loss(self, model, batch):
            return super().loss(model, (batch[0].bfloat16(), batch[1]))

    result = fit(Half(), 3)
    assert {weight.dtype for weight in result.state_dict().values()} == {torch.bfloat16}
    assert_same_bits(result, fit(Half()))


@pytest.mark.parametrize("weight", [0.0, 0.3, 1.0, 2.0, 37.0, 3e6])
def test_a_weight_that_stays_on_the_device_splits_as_a_number_does(weight):
    factor, power = loss_weight.split(weight)
    assert factor < 2
    assert factor * power == weight
    assert power == 0 or math.frexp(power)[0] == 0.5
    on_device = loss_weight.split(torch.tensor(weight))
    assert [each.item() for each in on_device] == pytest.approx([factor, power])
    gradient = torch.tensor([1.5, math.nan])
    torch.testing.assert_close(
        loss_weight.weighted(gradient, on_device[1]),
        loss_weight.weighted(gradient, power),
        equal_nan=True,
    )


def test_the_scale_grows_after_good_steps_and_halves_after_an_overflow():
    scale = LossScale(True, 8.0)
    for _ in range(GROWTH_INTERVAL):
        assert scale.scale == 8
        scale.advance()
    assert scale.scale == 16
    scale.back_off()
    assert scale.scale == 8
