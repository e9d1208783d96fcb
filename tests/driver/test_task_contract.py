"""What a Task gets, and what it is told when it breaks its contract."""

import dataclasses
import sys
import threading

import pytest
import torch
from torch import nn

from elastic import ConfigError, ElasticError, ElasticTrainer, Loss, Task, TaskError
from elastic.driver import preflight
from tests.support.faults import Script, kill, me, resize, settled
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.tasks import GATED, Noisy, Regression, table


def task_with(**methods):
    return type("Changed", (Regression,), methods)()


def changes_weights(self, model, batch):
    with torch.no_grad():
        model[0].weight.clamp_(-1, 1)
    return Regression.loss(self, model, batch)


def frozen_in_part(self):
    model = Regression.model(self)
    model[0].requires_grad_(False)
    return model


def thaws(self, model, batch):
    return Regression.loss(self, model.requires_grad_(), batch)


def scheduler_holding_an_object(self, optimizer):
    scheduler = Regression.scheduler(self, optimizer)
    scheduler.lock = threading.Lock()
    return scheduler


def allocates_too_much(self, model, batch):
    return torch.empty(1 << 60, dtype=torch.uint8)


plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
BREACHES = {
    "no trainable parameters": {"model": lambda self: nn.ReLU()},
    "Return a torch.nn.Module": {"model": lambda self: None},
    "max_norm": {"model": lambda self: nn.Embedding(3, 3, max_norm=1)},
    "lazy": {"model": lambda self: nn.LazyLinear(1)},
    r"shape \(3, 1\), not a scalar.*mean": {"loss": lambda self, model, batch: model(batch[0])},
    "returned float": {"loss": lambda self, model, batch: 0.5},
    "no trainable parameter. Look for .detach": {"loss": lambda self, model, batch: torch.ones(())},
    "Loss.weight is -1": {"loss": lambda self, model, b: Loss(model(b[0]).sum(), -1)},
    "the key 'lr'": {"loss": lambda self, model, b: Loss(model(b[0]).sum(), 1, {"lr": 1})},
    r"\['x'\] must be one number": {"loss": lambda self, m, b: Loss(m(b[0]).sum(), 1, {"x": b[0]})},
    "changed the parameter 0.weight": {"loss": changes_weights},
    "thawed 0.weight.*after_update": {"model": frozen_in_part, "loss": thaws},
    "LBFGS.*closure.*AdamW": {
        "optimizer": lambda self, model: torch.optim.LBFGS(model.parameters())
    },
    "not in the model": {
        "optimizer": lambda self, _: torch.optim.SGD(nn.Linear(1, 1).parameters())
    },
    "needs a metric.*Schedule": {"scheduler": lambda self, optimizer: plateau(optimizer)},
    "schedulers/0/lock is a lock": {"scheduler": scheduler_holding_an_object},
    "__len__": {"dataset": lambda self: object()},
    "no samples": {"dataset": lambda self: table(0)},
    "(?s)ran out of memory.*Lower train.micro_batch_size": {"loss": allocates_too_much},
    "self.progress is known": {"dataset": lambda self: self.progress},
}


@pytest.mark.parametrize("message", BREACHES)
def test_a_breach_is_named_with_its_remedy(fit, message):
    with pytest.raises(TaskError, match=message):
        fit(task_with(**BREACHES[message]))


def test_what_can_be_refused_before_a_cluster_starts_is(configure, monkeypatch):
    monkeypatch.setattr(ElasticTrainer, "_open_host", lambda *_: pytest.fail("it started"))
    monkeypatch.setattr(preflight, "MAX_TASK_BYTES", 1 << 20)
    for task, message in [
        (Regression, r"pass Regression\(\)"),
        (Task(), r"no model\(\)"),
        (Regression(dataset=[1]), "self.dataset hides"),
        (Regression(lock=threading.Lock()), r"self.lock.*setup\(\)"),
        (Regression(data=torch.zeros(1 << 20)), r"pickles to 4 MiB.*dataset\(\)"),
    ]:
        with pytest.raises(TaskError, match=message):
            ElasticTrainer(task, configure()).fit()
    with pytest.raises(ElasticError, match="only while fit"):
        ElasticTrainer(Regression(), configure()).scale(1)


def test_a_ray_that_does_not_import_is_not_blamed_on_the_task(configure, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match="ray"):
        ElasticTrainer(Regression(), configure()).fit()


def test_the_users_exception_ends_the_run_with_their_traceback_not_a_peers_error(configure):
    def loss(self, model, batch):
        if me() == 1 and self.progress.step == 3:
            raise ValueError("a bad label")
        return Regression.loss(self, model, batch)

    script = Script()
    trainer = LocalTrainer(task_with(loss=loss), configure(3), [script])
    with pytest.raises(TaskError, match=r"(?s)worker 1.*in loss.*ValueError: a bad label$"):
        trainer.fit()
    assert script.events[-1].kind == "failure"
    assert "death" not in [event.kind for event in script.events]


def test_evaluation_counts_each_sample_once_in_order_and_in_eval_mode(fit):
    class Scored(Noisy):
        def eval_dataset(self):
            return torch.utils.data.TensorDataset(*table(11).tensors, torch.arange(11))

        def loss(self, model, batch):
            assert model.training == self.progress.training == torch.is_grad_enabled()
            if self.progress.training:
                return super().loss(model, batch)
            index = batch[2].double()
            return Loss(
                index.mean(), metrics={"square": index.square().mean()}, outputs={"index": index}
            )

        def eval_metrics(self, outputs):
            return {"in_order": outputs["index"].tolist() == list(range(11))}

    result = fit(Scored(), 3, train={"eval_every_steps": 5})
    assert result.history["eval_loss"].to_pylist() == [
        5.0 if s in (5, 10, 12) else None for s in range(1, 13)
    ]
    assert (result.metrics["eval_square"], result.metrics["eval_in_order"]) == (35.0, 1.0)
    assert result.history.column_names[:9] == [
        "step",
        "epoch",
        "loss",
        "grad_norm",
        "lr",
        "skipped",
        "workers",
        "time",
        "mae",
    ]


def test_progress_and_setup(fit):
    class Curious(Regression):
        def setup(self, device):
            self.setups = getattr(self, "setups", 0) + 1

        def optimizer(self, model):
            assert (self.progress.step, self.progress.total_steps) == (0, 6)
            return super().optimizer(model)

        def loss(self, model, batch):
            seen = {"at": self.progress.step, "in": self.progress.epoch, "setups": self.setups}
            return Loss(super().loss(model, batch), metrics=seen)

    history = fit(Curious(), 2, train={"epochs": 2}).history.to_pydict()
    assert (history["at"], history["in"]) == (history["step"], history["epoch"])
    assert history["setups"] == [1] * 6


def test_evaluating_without_an_eval_dataset_is_a_config_error(fit):
    with pytest.raises(ConfigError, match="no eval_dataset"):
        fit(task_with(eval_dataset=lambda self: None), train=GATED)


def test_optimizers_built_from_sets_agree(fit, undisturbed):
    class Unordered(Noisy):
        def optimizer(self, model):
            parameters = list(model.parameters())
            return torch.optim.AdamW(parameters[::-1] if me() % 2 else parameters, self.lr)

    result = fit(Unordered(), (1, 2), {2: resize(1), 4: resize(2)}, train=GATED)
    assert_same_bits(result, undisturbed(Noisy(), train=GATED))


def test_a_task_may_keep_what_it_builds_under_its_methods_names(fit):
    class Keeping(Regression):
        def model(self):
            self.model = super().model()
            return self.model

        def optimizer(self, model):
            self.optimizer = super().optimizer(model)
            return self.optimizer

        def scheduler(self, optimizer):
            self.scheduler = super().scheduler(optimizer)
            return self.scheduler

    sections = {"train": GATED, "mesh": {"shard": 2}}
    result = fit(Keeping(), 2, {4: [kill(0), settled(2)]}, **sections)
    assert_same_bits(result, fit(Regression(), 2, **sections))


def test_batches_and_outputs_may_be_of_classes_that_no_worker_can_import(fit):
    @dataclasses.dataclass
    class Pair:
        x: torch.Tensor
        y: torch.Tensor

    class Paired(Regression):
        def collate(self, samples):
            return Pair(*super().collate(samples))

        def loss(self, model, batch):
            return Loss(super().loss(model, (batch.x, batch.y)), outputs={"pairs": [batch]})

        def eval_metrics(self, outputs):
            return {"rows": sum(len(p.x) for p in outputs["pairs"] if isinstance(p, Pair))}

    assert fit(Paired(), 2, train={"loader_workers": 1}).metrics["eval_rows"] == 7


def test_a_callback_that_raises_ends_the_run_after_a_save(configure):
    def fail(trainer):
        raise KeyError("mine")

    config = configure(train=GATED)
    with pytest.raises(KeyError, match="mine"):
        LocalTrainer(Regression(), config, [Script({4: fail})]).fit()
    resumed = LocalTrainer(Regression(), config).fit()
    assert [event.step for event in resumed.events if event.kind == "resume"] == [4]


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_compiled_model_keeps_its_key_names_and_its_bits_across_a_join(fit):
    train = {"compile": True, "drop_last": True, "micro_batch_size": 5, "eval_every_steps": 4}

    class Compiled(Regression):
        def eval_dataset(self):
            return table(5)

        def after_update(self, model):
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] > 0

    alone = fit(Compiled(), train=train)
    assert list(alone.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert_same_bits(fit(Compiled(), (1, 2), {4: resize(1), 8: resize(2)}, train=train), alone)
