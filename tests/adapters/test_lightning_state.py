"""What a module keeps in itself: modes, metrics, lists, data and hyperparameters."""

from argparse import Namespace
from dataclasses import make_dataclass

import pytest
import torch
import torchmetrics as tm
import yaml
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, random_split

from elastic.adapters.lightning.collected import Collected, lending
from tests.support.faults import events
from tests.support.lightning_modules import (
    Busy,
    Data,
    Plain,
    assert_like_stock,
    changed,
    loaders,
    local,
    samples,
    stock,
)

slow = pytest.mark.slow


class Total(tm.Metric):
    """A metric's hash follows its tensors, so only an update in place keeps it."""

    def __init__(self):
        super().__init__()
        self.add_state("total", torch.zeros(2), "sum")

    def update(self, value):
        self.total = self.total.add_(value) if value == 1 else self.total + value

    def compute(self):
        return self.total


def test_a_classwise_wrapper_loses_no_batch():
    module = torch.nn.ModuleList(tm.ClasswiseWrapper(Total()) for _ in range(20))
    whole = Collected()
    for value in (1, 2):
        with lending(module, batch := Collected()):
            for each in module:
                each.update(value)
        whole.add(batch)
    with lending(module, whole):
        assert [each.compute()["total_0"] for each in module] == [3] * 20


def test_a_metric_that_a_hook_resets_and_updates_has_changed():
    module = torch.nn.ModuleList([Total()])
    collected = Collected({"0": [{"total": torch.tensor([5.0, 5.0])}]})
    with lending(module, collected):
        module[0].reset()
        module[0].update(1)
    assert collected.metrics["0"][0]["total"].tolist() == [1, 1]


@slow
def test_a_network_that_was_built_in_eval_mode_stays_in_it(tmp_path):
    def pretrained():
        module = Plain(dropout=0.5)
        module.net.eval()
        return module

    with pytest.warns(UserWarning, match=r"self\.net is in eval mode"):
        result = local(tmp_path, pretrained).fit()
    assert_like_stock(result, stock(pretrained(), loaders(), max_epochs=3))


@slow
def test_the_module_that_trains_is_the_one_that_gave_the_loaders(tmp_path):
    class Splitting(Plain):
        def setup(self, stage):
            self.parts = random_split(samples(60, 0), [44, 16])

        def train_dataloader(self):
            return DataLoader(self.parts[0], 16)

        def val_dataloader(self):
            return DataLoader(self.parts[1], 16)

        def validation_step(self, batch, batch_idx):
            self.log("is_own", torch.equal(batch[0], self.parts[1][:][0]))

    assert local(tmp_path, Splitting, None, epochs=1).fit().metrics["eval_is_own"] == 1


@slow
def test_a_hook_that_changes_the_modules_own_dataset_is_named(tmp_path):
    class Scaled:
        rows, scale = samples(44, 0), 1

        def __len__(self):
            return 44

        def __getitem__(self, index):
            return self.rows[index][0] * self.scale, self.rows[index][1]

    module = changed(
        setup=lambda self, stage: setattr(self, "rows", Scaled()),
        train_dataloader=lambda self: DataLoader(self.rows, 16),
        val_dataloader=lambda self: loaders()[1],
        on_train_epoch_start=lambda self: setattr(self.rows, "scale", 1 + self.current_epoch),
    )
    (warning, *_) = events(local(tmp_path, module, None).fit(), "warning")
    assert ".scale" in warning.message


@slow
def test_a_curve_that_each_epochs_end_adds_to(tmp_path):
    def on_train_epoch_end(self):
        self.curve.append(self.trainer.callback_metrics["train_loss"].item())
        self.log("area", sum(self.curve))

    module = changed(
        on_fit_start=lambda self: setattr(self, "curve", []), on_train_epoch_end=on_train_epoch_end
    )
    assert_like_stock(local(tmp_path, module).fit(), stock(module(), loaders(), max_epochs=3))


@slow
@pytest.mark.parametrize("read", [lambda m, name: m.get(name, 0), lambda m, name: name in m])
def test_asking_in_training_for_a_value_of_validation_is_named(tmp_path, caplog, read):
    def on_train_epoch_end(self):
        for name in ("val_loss", "train_loss", "absent"):
            read(self.trainer.callback_metrics, name)

    local(tmp_path, changed(on_train_epoch_end=on_train_epoch_end)).fit()
    (message,) = (each for each in caplog.messages if "callback_metrics" in each)
    assert "'val_loss'" in message


def test_the_driver_leaves_the_objects_as_they_were(tmp_path):
    module, data = Plain(), Data()
    local(tmp_path, lambda: module, lambda: data)
    assert module.log.__func__ is Plain.log
    assert module._trainer is data.trainer is None


@slow
def test_hyperparameters_are_recorded_without_secrets(tmp_path):
    def module():
        made = Busy()
        made.hparams.update(hf_token="hunter2", head={"sizes": (3, 4)}, act=torch.nn.ReLU())
        return made

    def data():
        made = Data()
        made.hparams.update(crop=28, url="https://bob:hunter2@host/rows")
        return made

    local(tmp_path, module, data, steps=1).fit()
    (file,) = tmp_path.glob("*/config.yaml")
    task = yaml.safe_load(file.read_text())["task"]
    assert (task["hparams_lr"], task["hparams_head_sizes"], task["data_crop"]) == (0.3, [3, 4], 28)
    files = (each for each in tmp_path.rglob("*") if each.is_file())
    assert [each for each in files if b"hunter2" in each.read_bytes()] == []


def test_hyperparameters_are_found_inside_a_namespace_or_a_dataclass(tmp_path):
    module = Plain()
    head = make_dataclass("Head", ["width"])(4)
    module.hparams.update(args=Namespace(decay=0.1, head=head), kind=type(head))
    task = vars(local(tmp_path, lambda: module).task)
    recorded = {key: value for key, value in task.items() if key.startswith("hparams_args")}
    assert recorded == {"hparams_args_decay": 0.1, "hparams_args_head_width": 4}


@slow
@pytest.mark.parametrize("called", ["net", "forward", "__call__"])
def test_a_step_that_passes_the_compiled_forward_by_is_named(tmp_path, monkeypatch, caplog, called):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    module = changed(
        forward=lambda self, x: self.net(x),
        loss=lambda self, batch: cross_entropy(getattr(self, called)(batch[0]), batch[1]),
    )
    result = local(tmp_path, module, compile=True).fit()
    assert_like_stock(result, stock(module(), loaders(), max_epochs=3))
    assert sum("train.compile" in each for each in caplog.messages) == (called == "net")
