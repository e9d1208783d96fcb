"""The result is that of a plain PyTorch loop."""

import time

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from elastic import Loss
from tests.support.faults import Fault, resize, settled
from tests.support.reference import assert_matches, assert_same_bits, plain_loop
from tests.support.tasks import Regression, Tokens, table


@pytest.fixture
def check(fit, configure):
    def check(task, workers, accumulate=False, script=None, tolerance=2e-5, **train):
        result = fit(task, workers, script, train=train)
        reference = plain_loop(task, configure(train=train), accumulate)
        assert_matches(result, reference, tolerance)
        return result, reference

    return check


@pytest.mark.parametrize("optimizer", ["SGD", "AdamW"])
@pytest.mark.parametrize("deterministic", [True, False])
def test_clipping_accumulation_token_weights_and_a_short_last_batch(
    check, optimizer, deterministic
):
    task = Tokens(optimizer_name=optimizer)
    result, reference = check(task, 3, clip_norm=2.0, deterministic=deterministic)
    assert max(reference.norms) > 2.0
    assert result.history["epoch"].to_pylist() == [step // 3 for step in range(12)]
    assert result.history["lr"].to_pylist() == pytest.approx(
        [0.02 * 0.8 ** (s // 3) for s in range(12)]
    )


def test_micro_batches_of_unequal_tokens_give_the_update_of_one_joined_batch(check):
    task = Tokens(lengths=[1, 3, 20, 40, 0], optimizer_name="SGD")
    check(task, 2, steps=3, global_batch_size=5, micro_batch_size=1)


def test_a_short_step_is_the_mean_of_its_samples(check):
    result, _ = check(Regression(rows=10, optimizer_name="SGD"), 3, epochs=2, global_batch_size=8)
    assert len(result.history) == 4


@pytest.mark.parametrize("deterministic", [True, False])
def test_idle_workers_add_nothing(check, deterministic):
    check(Regression(rows=1, optimizer_name="SGD"), 3, steps=3, deterministic=deterministic)


def test_drop_last_and_index_order(check):
    result, _ = check(Regression(), 2, epochs=2, drop_last=True, shuffle=False)
    assert len(result.history) == 4


class Opposed(Regression):
    """Two samples whose gradients are large and nearly cancel."""

    def model(self):
        model = nn.Linear(3, 1, bias=False)
        nn.init.zeros_(model.weight)
        return model

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), 1.0)

    def dataset(self):
        return TensorDataset(torch.tensor([[1006.0, -992, 500], [-1000, 1000, -500]]))

    def eval_dataset(self):
        return None

    def loss(self, model, batch):
        return model(batch[0]).mean()


def test_the_mean_is_clipped_after_a_slow_reduction_by_norm_and_then_by_value(fit):
    task = Opposed(faults=[Fault(1, 0, "reduce", lambda: time.sleep(0.3))])
    train = {"steps": 1, "global_batch_size": 2, "micro_batch_size": 1}
    result = fit(task, 2, train=train | {"clip_norm": 2.5, "clip_value": 1.75})
    assert result.metrics["grad_norm"] == pytest.approx(5.0)  # of (3, 4, 0)
    torch.testing.assert_close(result.state_dict()["weight"], torch.tensor([[-1.5, -1.75, 0.0]]))


@pytest.mark.parametrize("order", [1.0, 3.0, float("inf")])
def test_other_norms(check, order):
    check(Regression(optimizer_name="SGD"), 2, steps=3, clip_norm=0.3, clip_norm_type=order)


class ThreeHeads(Regression):
    def model(self):
        return nn.ModuleDict({name: nn.Linear(8, 1) for name in ("all", "one", "none")})

    def dataset(self):
        return TensorDataset(*table(20).tensors, torch.arange(20))

    def eval_dataset(self):
        return None

    def loss(self, model, batch):
        x, y, index = batch
        guess = model["all"](x) + (model["one"](x) if 19 in index else 0)
        return (guess - y).square().mean()


def test_a_head_that_one_worker_uses_is_updated_and_an_unused_one_is_left_alone(check):
    result, reference = check(ThreeHeads(), 3, accumulate=True, shuffle=False)
    assert reference.model["none"].weight not in reference.optimizers[0].state
    with open(f"{result.checkpoint.path}/state.json") as file:
        state = file.read()
    assert "state/one.weight/exp_avg" in state
    assert "state/none.weight" not in state


class Sparse(Regression):
    def model(self):
        return nn.ModuleDict(
            {"table": nn.Embedding(30, 4, padding_idx=0, sparse=True), "out": nn.Linear(4, 1)}
        )

    def optimizer(self, model):
        sparse = getattr(torch.optim, self.optimizer_name)(model["table"].parameters(), 0.05)
        return [sparse, torch.optim.AdamW(model["out"].parameters(), 0.05)]

    def dataset(self):
        ids = torch.randint(30, (40, 3), generator=torch.Generator().manual_seed(0))
        ids[:10] = 0  # all that the first worker sees in the first step
        return TensorDataset(ids, ids.float().mean(1, keepdim=True) / 30)

    def eval_dataset(self):
        return self.dataset()

    def loss(self, model, batch):
        return (model["out"](model["table"](batch[0]).sum(1)) - batch[1]).square().mean()


@pytest.mark.parametrize("optimizer", ["SGD", "SparseAdam"])
def test_sparse_embeddings_with_two_optimizers(check, fit, optimizer):
    task, train = Sparse(optimizer_name=optimizer), {"shuffle": False, "eval_every_steps": 4}
    result, _ = check(task, 3, **train)
    assert_same_bits(result, fit(task, (1, 2), {4: resize(1), 8: resize(2)}, train=train))


class Recomputed(Regression):
    """Two layers of one shape, one of them used twice, under activation checkpointing."""

    def model(self):
        return nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)])

    def loss(self, model, batch):
        x = model[0](batch[0])
        for layer in (model[1], model[2], model[1]):
            x = checkpoint(layer, x, use_reentrant=self.reentrant).tanh()
        return (model[3](x) - batch[1]).square().mean()

    def eval_dataset(self):
        return None


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_with_a_shared_layer(check, fit, reentrant):
    task = Recomputed(reentrant=reentrant, optimizer_name="SGD")
    assert_same_bits(check(task, 3)[0], fit(task, 1))


class Unfreezing(Regression):
    """A frozen random trunk that thaws at step 6, and an average of the head in a submodule."""

    def model(self):
        model = super().model()
        model[0].requires_grad_(False)
        return nn.ModuleDict({"net": model, "average": nn.Linear(24, 1).requires_grad_(False)})

    def loss(self, model, batch):
        return Loss(super().loss(model["net"], batch))

    def after_update(self, model):
        model["average"].weight.lerp_(model["net"][2].weight, 0.5)
        if self.progress.step == 6:
            model["net"][0].requires_grad_(True)


@pytest.mark.parametrize("offload", [False, True])
def test_joiners_get_frozen_weights_requires_grad_and_what_after_update_did(check, offload):
    script = {2: [settled(3), resize(1)], 4: resize(2), 6: resize(1), 8: resize(3)}
    result, _ = check(
        Unfreezing(), (1, 3), script=script, eval_every_steps=2, offload_optimizer=offload
    )
    assert result.history["workers"].to_pylist()[2:] == [1, 1, 2, 2, 1, 1, 3, 3, 3, 3]


@pytest.mark.parametrize("offload", [False, True])
def test_three_to_one_to_three_workers_losing_the_last_peer_mid_reduction(check, offload):
    faults = [Fault(2, 2, "reduce"), Fault(1, 3, "reduce")]

    def hold_replacements(trainer):
        settled(3)(trainer)
        trainer.cluster.resize(0)

    def allow_replacements(trainer):
        trainer.cluster.resize(3)
        settled(3)(trainer)

    script = {2: hold_replacements, 6: allow_replacements}
    task = Regression(faults=faults, optimizer_name="SGD")
    result, _ = check(task, (1, 3), script=script, eval_every_steps=2, offload_optimizer=offload)
    assert result.history["workers"].to_pylist()[2:8] == [2, 1, 1, 1, 3, 3]


@pytest.mark.parametrize("offload", [False, True])
def test_one_worker(check, offload):
    check(Regression(), 1, offload_optimizer=offload, clip_value=0.1)
