"""State that lies where a simple model has none must survive joins and resumes, or be refused."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from elastic import CheckpointError, ConfigError, TaskError, load_weights
from tests.support.faults import events, me, resize, wrap_groups
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Regression, Tokens

NAME = {"name": "run"}
TRUNK = {"exclude": ["0.*", "1.*"]}


def assert_survives_a_join_and_a_resume(fit, task, **sections):
    script = {2: resize(1), 4: resize(2), 8: lambda trainer: trainer.stop()}
    fit(task, (1, 2), script, train=GATED, run=NAME, **sections)
    resumed = fit(task, train=GATED, run=NAME, **sections)
    assert_same_bits(resumed, fit(task, train=GATED))
    return resumed


class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner = inner

    def step(self):
        self.inner.step()

    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, saved):
        self.inner.load_state_dict(saved)
        self.param_groups = self.inner.param_groups


class Counting(torch.optim.SGD):
    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        for p in self.param_groups[0]["params"]:
            kept = self.state[p].setdefault("kept", ["last", torch.zeros(1, dtype=torch.double)])
            assert kept[0] == "last"
            self.state[p]["seen"] = self.state[p].get("seen", np.zeros(2)) + 1
            p.data -= 0.01 * p.grad / self.state["calls"] + 1e-3 * kept[1]
            kept[1] += p.grad.mean()


@pytest.mark.parametrize("make", [lambda ps: Wrapper(torch.optim.Adam(ps)), Counting])
def test_an_optimizers_state_is_what_its_state_dict_says(fit, make):
    class Chosen(Regression):
        def optimizer(self, model):
            return make(model.parameters())

    assert_survives_a_join_and_a_resume(fit, Chosen())


def test_a_module_is_told_the_version_of_its_state(fit):
    class Versioned(nn.Linear):
        _version = 2

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            assert metadata["version"] == 2
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    class Chosen(Regression):
        def model(self):
            return nn.Sequential(Versioned(8, 1))

    assert_survives_a_join_and_a_resume(fit, Chosen())


def test_a_joiner_takes_the_weights_into_its_own_memory(fit, undisturbed):
    class Watched(Regression):
        def setup(self, device):
            self.received_at = set()
            wrap_groups(self.watch)

        def watch(self, groups):
            exchange = groups.data.exchange

            def watched(sends, receives):
                self.received_at |= {tensor.data_ptr() for _, tensor in receives}
                exchange(sends, receives)

            groups.data.exchange = watched
            return groups

        def after_update(self, model):
            if me() == 1:
                assert {weight.data_ptr() for weight in model.parameters()} <= self.received_at

    assert_same_bits(fit(Watched(), 2), undisturbed(Regression()))


def test_a_resume_keeps_the_way_in_which_the_optimizer_is_computed_here(fit):
    class Chosen(Regression):
        def optimizer(self, model):
            self.made = torch.optim.AdamW(model.parameters(), foreach=self.foreach)
            return self.made

        def after_update(self, model):
            assert self.made.param_groups[0]["foreach"] is self.foreach

    fit(Chosen(foreach=None), run=NAME, train={"steps": 2})
    assert len(fit(Chosen(foreach=False), run=NAME, train={"steps": 3}).history) == 3


def test_more_steps_warn_that_the_schedule_keeps_its_length(fit):
    class Cosine(Regression):
        def scheduler(self, optimizer):
            schedules = torch.optim.lr_scheduler
            cosine = schedules.CosineAnnealingLR(optimizer, self.progress.total_steps)
            return schedules.ChainedScheduler([schedules.LinearLR(optimizer), cosine])

    fit(Cosine(), run=NAME, train={"steps": 2})
    (warning,) = events(fit(Cosine(), run=NAME, train={"steps": 4}), "warning")
    assert "T_max (scheduler 0.1) stays 2, not 4" in warning.message


def test_more_steps_than_one_cycle_has_are_refused_before_training(fit):
    class Cycle(Regression):
        def scheduler(self, optimizer):
            return torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, self.progress.total_steps)

    fit(Cycle(), run=NAME, train={"steps": 4})
    with pytest.raises(ConfigError, match=r"scheduler ends after 4 steps.*run\.init_from"):
        fit(Cycle(), run=NAME, train={"steps": 8})


def test_a_module_that_is_set_to_eval_mode_stays_so_after_an_evaluation(fit):
    class Still(Noisy):
        def optimizer(self, model):
            model[1:3].eval()
            return super().optimizer(model)

    assert (
        assert_survives_a_join_and_a_resume(fit, Still()).state_dict()["1.running_var"].eq(1).all()
    )


class Growing(Regression):
    def model(self):
        model = super().model()
        model.register_buffer("centre", None)
        return model

    def optimizer(self, model):
        self.made = torch.optim.SGD(model[2].parameters())
        return self.made

    def after_update(self, model):
        if self.progress.step == 2:
            self.change(self.made, model)


CHANGES = {
    "gained 0.weight_mask": lambda _, model: prune.l1_unstructured(model[0], "weight", 0.5),
    "gained centre": lambda _, model: setattr(model, "centre", torch.ones(1)),
    "gained 1.extra.bias": lambda _, model: model[1].add_module("extra", nn.Linear(1, 1)),
    "Give it the frozen": lambda made, model: made.add_param_group({"params": [model[0].bias]}),
}


@pytest.mark.parametrize("message", CHANGES)
def test_state_that_a_new_worker_would_not_build_is_refused_at_once(fit, message):
    with pytest.raises(TaskError, match=f"step 2.*{message}"):
        fit(Growing(change=CHANGES[message]))


def test_a_module_without_state_may_be_added(fit):
    result = fit(Growing(change=lambda _, model: model[1].add_module("extra", nn.ReLU())))
    assert len(result.history) == 12


def test_a_sparse_buffer_is_told_not_to_persist(fit, undisturbed):
    class Graph(Regression):
        def model(self):
            model = super().model()
            model.register_buffer("edges", torch.eye(8).to_sparse(), persistent=self.persistent)
            return model

    with pytest.raises(TaskError, match=r"edges is sparse.*persistent=False"):
        fit(Graph(persistent=True))
    assert_same_bits(fit(Graph(persistent=False), 2), undisturbed(Regression()))


class SparseTokens(Tokens):
    def model(self):
        return nn.Sequential(nn.Embedding(13, 13, sparse=self.sparse))


def test_a_sharded_sparse_embedding_gets_dense_gradients(fit):
    def sharded(**changes):
        return fit(SparseTokens(**changes), 2, mesh={"shard": 2}, train={"micro_batch_size": 5})

    assert_same_bits(sharded(sparse=True), sharded(sparse=False))
    with pytest.raises(TaskError, match=r"SparseAdam.*sharded"):
        sharded(sparse=True, optimizer_name="SparseAdam")


def test_a_mask_on_the_meta_device_needs_values_too(fit):
    class Masked(nn.Linear):
        def __init__(self):
            super().__init__(8, 1)
            self.register_buffer("mask", torch.ones(3, 3, dtype=torch.bool).triu(1))

    class Remade(Masked):
        def reset_parameters(self):
            super().reset_parameters()
            if hasattr(self, "mask"):
                self.mask = torch.ones(3, 3, dtype=torch.bool).triu(1)

    class OnMeta(Regression):
        def model(self):
            with torch.device("meta"):
                return nn.Sequential(nn.BatchNorm1d(8), self.layer())

    with pytest.raises(TaskError, match=r"1\.mask was built on the meta device"):
        fit(OnMeta(layer=Masked), train={"micro_batch_size": 5})
    weights = fit(OnMeta(layer=Remade), train={"micro_batch_size": 5}).state_dict()
    assert (weights["1.mask"].sum(), weights["0.num_batches_tracked"]) == (3, 12)


def test_a_meta_model_that_init_from_fills_resumes(fit):
    class Bare(Regression):
        def model(self):
            with torch.device(self.device):
                model = super().model()
                model.gain = nn.Parameter(torch.ones(1))
                return model

    run = NAME | {"init_from": fit(Bare(device="cpu"), train={"steps": 1}).path}
    fit(Bare(device="meta"), run=run, train={"steps": 2})
    assert fit(Bare(device="meta"), run=run, train={"steps": 4}).state_dict()["gain"] == 1


class Frozen(Noisy):
    """Its first two layers. But BatchNorm's statistics move, and so does one element of a bias."""

    def model(self):
        model = super().model()
        model[:2].requires_grad_(False)
        return model

    def after_update(self, model):
        bias = model[0].bias.data
        first_shard = not hasattr(bias, "to_local") or bias.device_mesh.get_rank() == 0
        if first_shard:
            (bias.to_local() if hasattr(bias, "to_local") else bias)[0] += 0.01


def test_an_excluded_tensor_that_changes_is_saved_after_all(fit):
    result = assert_survives_a_join_and_a_resume(fit, Frozen(), checkpoint=TRUNK)
    left_out = result.state_dict().keys() - load_weights(result.path).keys()
    assert left_out == {"0.weight", "1.weight", "1.bias"}


def test_it_is_saved_whole_if_one_shard_changes_and_resumes_on_another_mesh(fit):
    sections = {"run": NAME, "checkpoint": TRUNK}
    first = fit(Frozen(), 2, mesh={"shard": 2}, train=GATED | {"steps": 2}, **sections)
    plain = fit(Frozen(), train=GATED | {"steps": 2}).state_dict()
    assert torch.equal(load_weights(first.path)["0.bias"], plain["0.bias"])
    assert len(fit(Frozen(), train=GATED, **sections).history) == 12


def test_a_resume_needs_the_same_source_for_what_was_left_out(fit):
    base = fit(Noisy(), train=GATED).path
    run, stop = NAME | {"init_from": base}, {4: lambda trainer: trainer.stop()}
    stopped = fit(Frozen(), 1, stop, train=GATED, run=run, checkpoint=TRUNK)
    stopped._config = replace(stopped._config, run=replace(stopped._config.run, init_from=None))
    with pytest.raises(CheckpointError, match=r"leaves out 0\.weight"):
        stopped.state_dict()
    with pytest.raises(ConfigError, match=r"leaves out 0\.weight.*run\.init_from"):
        fit(Frozen(), train=GATED, run=NAME, checkpoint=TRUNK)
    whole = fit(Frozen(), train=GATED, run=run)
    assert_same_bits(whole, fit(Frozen(), train=GATED, run={"init_from": base}))
