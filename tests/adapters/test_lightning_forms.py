"""The ways in which people write optimizers, hooks and loaders, against the stock Trainer."""

import os

import pytest
import torch
import torchmetrics as tm
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from elastic import EarlyStopping
from tests.support.faults import events
from tests.support.lightning_modules import (
    Data,
    Plain,
    assert_like_stock,
    changed,
    loaders,
    local,
    network,
    samples,
    stock,
)

slow = pytest.mark.slow


def plateau(optimizer):
    return schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.3)


def halving(optimizer):
    return schedulers.StepLR(optimizer, 1, 0.5)


def scheduled(optimizer, scheduler, **keys):
    return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler(optimizer), **keys}}


def configuring(form, **members):
    def configure_optimizers(self):
        return form(Plain.configure_optimizers(self))

    return changed(configure_optimizers=configure_optimizers, **members)


FORMS = {
    "frequency by step": lambda o: scheduled(o, halving, interval="step", frequency=2),
    "plateau of training": lambda o: scheduled(o, plateau, monitor="train_loss", frequency=2),
    "lambda": lambda o: ([o], schedulers.LambdaLR(o, lambda epoch: 1 / (1 + epoch))),
    "list": lambda o: [o],
    "dict": lambda o: {"optimizer": o},
    "list of dicts": lambda o: ({"optimizer": o, "lr_scheduler": halving(o)},),
    "frequency by epoch": lambda o: scheduled(o, halving, frequency=2, name="halving"),
    "outer monitor": lambda o: {"optimizer": o, "lr_scheduler": plateau(o), "monitor": "val_loss"},
    "plateau by step": lambda o: scheduled(o, plateau, monitor="train_loss_step", interval="step"),
    "plateau at validations": lambda o: scheduled(
        o, plateau, monitor="val_loss", interval="step", frequency=3
    ),
    "lenient plateau": lambda o: scheduled(o, plateau, monitor="absent", strict=False),
}


@pytest.mark.parametrize(
    "form", [pytest.param(name, marks=[slow] * (at > 1)) for at, name in enumerate(FORMS)]
)
def test_each_form_of_configure_optimizers(tmp_path, form):
    module = configuring(FORMS[form])
    result = local(tmp_path, module, epochs=5).fit()
    assert_like_stock(result, stock(module(), loaders(), max_epochs=5))
    is_constant = form in ("list", "dict", "lenient plateau")
    assert (result.metrics["lr"] == 0.3) == is_constant


@slow
def test_a_plateau_monitors_what_ends_an_epoch(tmp_path):
    def on_train_epoch_end(self):
        self.log("doubled", 2 * self.trainer.callback_metrics["train_loss_epoch"])

    module = configuring(
        lambda o: scheduled(o, plateau, monitor="doubled"), on_train_epoch_end=on_train_epoch_end
    )
    result = local(tmp_path, module, epochs=4).fit()
    assert_like_stock(result, stock(module(), loaders(), max_epochs=4))
    assert result.metrics["lr"] < 0.3


@slow
def test_a_scheduler_of_another_library_steps_through_lr_scheduler_step(tmp_path):
    class ByEpoch:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def step(self, epoch):
            self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)

        def state_dict(self):
            return {}

        def load_state_dict(self, state):
            pass

    module = configuring(
        lambda o: scheduled(o, ByEpoch),
        lr_scheduler_step=lambda self, each, metric: each.step(
            self.current_epoch + self.global_step
        ),
    )
    assert_like_stock(local(tmp_path, module).fit(), stock(module(), loaders(), max_epochs=3))


def test_a_module_of_pytorch_lightning_with_its_own_loaders(tmp_path):
    import pytorch_lightning

    class Whole(pytorch_lightning.LightningModule):
        def setup(self, stage):
            self.loaders = loaders()

        def configure_model(self):
            self.net = network()

        def train_dataloader(self):
            return self.loaders[0]

        def val_dataloader(self):
            return self.loaders[1]

        def training_step(self, batch):
            self.log("loss", loss := Plain.loss(self, batch))
            return loss

        def validation_step(self, batch):
            return Plain.loss(self, batch)

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    result = local(tmp_path, Whole, None).fit()
    module = Whole()
    assert_like_stock(result, stock(module, (), pytorch_lightning, max_epochs=3))
    assert result.metrics["logged_loss"] == pytest.approx(result.metrics["loss"])
    whole = Plain.loss(module, loaders()[1].dataset.tensors).item()
    assert result.metrics["eval_loss"] == pytest.approx(whole, rel=1e-5)


class Stream(IterableDataset):
    def __init__(self, count, seed):
        self.rows = samples(count, seed)

    def __iter__(self):
        return (self.rows[index] for index in range(len(self.rows)))


def batched():
    return DataLoader(list(loaders()[0]), batch_size=None), DataLoader(list(loaders()[1]), None)


def sampled():
    batches = BatchSampler(range(3, 40), 16, drop_last=True)
    uneven = [[4, 2], [0, 9, 1, 7, 3, 11, 12, 13, 14, 15, 16], [5]]
    return (DataLoader(samples(44, 0), batch_sampler=each) for each in (batches, uneven))


def streamed():
    return DataLoader(Stream(44, 0), 16), DataLoader(Stream(23, 1), 7, drop_last=True)


@pytest.mark.parametrize(
    ("data", "train"),
    [
        (lambda: tuple(sampled()), {}),
        pytest.param(streamed, {"eval_every_steps": 3}, marks=slow),
        pytest.param(batched, {"micro_batch_size": ...}, marks=slow),
    ],
    ids=["samplers", "iterables", "batched"],
)
def test_each_kind_of_loader(tmp_path, monkeypatch, data, train):
    def training_step(self, batch, batch_idx):
        return Plain.training_step(self, batch, batch_idx) / (1 + batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("largest", batch[0].max() + batch_idx)

    monkeypatch.setenv("ELASTIC_CACHE_DIR", str(tmp_path / "cache"))
    module = changed(training_step=training_step, validation_step=validation_step)
    result = local(tmp_path, module, data, **train).fit()
    assert_like_stock(result, stock(module(), data(), max_epochs=3))


@slow
def test_a_larger_global_batch_is_lightnings_accumulation(tmp_path):
    def data():
        return DataLoader(samples(48, 0), 8)

    module = changed(validation_step=Plain.__base__.validation_step)
    result = local(tmp_path, module, data, global_batch_size=24, micro_batch_size=...).fit()
    weights, _ = stock(module(), data(), max_epochs=3, accumulate_grad_batches=3)
    assert_like_stock(result, (weights, {}))


@slow
def test_a_step_that_returns_none_trains_nothing(tmp_path):
    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.loss(batch)

    module = changed(training_step=training_step)
    weights, _ = stock(module(), loaders(), max_epochs=3)
    torch.testing.assert_close(local(tmp_path, module).fit().state_dict(), dict(weights))


@slow
def test_an_epoch_whose_last_step_is_skipped_still_ends(tmp_path):
    module = changed(on_train_epoch_end=lambda self: self.log("ended", self.current_epoch))
    history = local(tmp_path, module, skip_steps=[3], epochs=2).fit().history.to_pydict()
    assert history["ended"] == [None, None, None, 0, None, 1]
    assert history["train_loss_epoch"][3] == pytest.approx(sum(history["loss"][:2]) / 2)


@slow
def test_early_stopping_reads_a_logged_name(tmp_path):
    module = changed(on_validation_epoch_end=lambda self: self.log("val/age", self.current_epoch))
    stopping = EarlyStopping("eval_val/age", patience=1)
    assert local(tmp_path, module, callbacks=[stopping]).fit().metrics["epoch"] == 1


@slow
def test_what_validation_keeps_between_its_batches_or_epochs_is_named(tmp_path):
    class Keeping(Plain):
        def __init__(self):
            super().__init__()
            self.count = 0
            self.best = tm.MinMetric()

        def validation_step(self, batch, batch_idx):
            self.count += len(batch[0])
            super().validation_step(batch, batch_idx)

        def on_validation_epoch_end(self):
            self.best.update(-self.trainer.callback_metrics["val_loss"])
            self.log_dict({"best": self.best.compute(), "count": self.count})
            self.count = 0

    warnings = " ".join(
        event.message for event in events(local(tmp_path, Keeping).fit(), "warning")
    )
    assert "model.count" in warnings
    assert "model.best" in warnings


@pytest.mark.parametrize(("sets_state", "calls"), [(False, 1), pytest.param(True, 2, marks=slow)])
def test_prepare_data_runs_once_unless_it_sets_attributes(tmp_path, sets_state, calls):
    class Downloading(Data):
        def prepare_data(self):
            os.mkdir(tmp_path / f"call-{len(list(tmp_path.glob('call-*')))}")
            if sets_state:
                self.folder = str(tmp_path)

    module = changed(validation_step=lambda self, batch, batch_idx, dataloader_idx: None)
    local(tmp_path, module, Downloading, steps=1).fit()
    assert len(list(tmp_path.glob("call-*"))) == calls
