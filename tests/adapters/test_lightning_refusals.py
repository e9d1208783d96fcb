"""What `from_lightning` takes from the loaders, warns of, and refuses."""

import subprocess
import sys
import warnings
from argparse import Namespace

import lightning.pytorch as pl
import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.utils.data import DataLoader, SubsetRandomSampler, WeightedRandomSampler

from elastic import Config, ConfigError, ElasticError, TaskError
from elastic.adapters import from_lightning
from elastic.adapters.lightning import logs, packing
from elastic.config import TrainConfig
from elastic.step.loss_stats import RESERVED
from elastic.testing import check
from tests.support.lightning_modules import Busy, Data, Plain, changed, loaders, local, samples


def shuffled():
    train = DataLoader(samples(44, 0), 16, shuffle=True, drop_last=True, num_workers=1)
    return train, loaders()[1]


def settings(config, data=shuffled):
    train = from_lightning(Plain, data, config).config.train
    keys = "global_batch_size micro_batch_size shuffle drop_last eval_every_steps loader_workers"
    return [getattr(train, key) for key in keys.split()]


def test_the_loader_fills_in_what_the_config_leaves_out(tmp_path):
    assert settings({"train": {"epochs": 1}}) == [16, 16, True, True, 2, 1]
    assert settings({"train": {"epochs": 1}}, loaders) == [16, 16, False, False, 3, 0]
    assert settings({"train": {"epochs": 1, "global_batch_size": 32}})[:2] == [32, 16]
    assert settings(Config(train=TrainConfig(steps=1, micro_batch_size=2)))[:2] == [16, 2]
    given = {"steps": 1, "global_batch_size": 4, "shuffle": False, "eval_every_steps": None}
    config = OmegaConf.create({"train": given})
    OmegaConf.save({"train": given}, tmp_path / "run.yaml")
    for source in (config, tmp_path / "run.yaml"):
        assert settings(source) == [4, 4, False, True, None, 1]

    def subset():
        return DataLoader(samples(44, 0), 4, sampler=SubsetRandomSampler(range(9))), loaders()[1]

    assert settings({"train": {"epochs": 1}}, subset) == [4, 4, True, False, 3, 0]


def warned(tmp_path, module, data):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        local(tmp_path, module, data)
    return [str(each.message) for each in caught]


def test_each_hook_that_is_not_called_is_named(tmp_path):
    def hook(self, *args):
        return None

    assert warned(tmp_path, Busy, Data) == []
    own = "configure_callbacks log on_after_backward optimizer_step test_step train_dataloader"
    own += " validation_epoch_end"
    hooks = [*own.split(), "on_after_batch_transfer"]  # the DataModule's takes its place
    module = changed(**dict.fromkeys(hooks, hook))
    (message,) = warned(tmp_path, module, changed(Data, teardown=hook, state_dict=hook))
    for name in [*(f"Plain.{each}" for each in hooks), "Data.teardown", "Data.state_dict"]:
        assert name in message
    assert message.count("Plain.") + message.count("Data.") == 10


def test_what_goes_unused_of_the_loaders_is_named(tmp_path):
    (message,) = warned(tmp_path, Plain, lambda: loaders()[0])
    assert "validation_step is never called" in message
    module = changed(validation_step=pl.LightningModule.validation_step)
    unused, option = warned(
        tmp_path, module, lambda: (DataLoader(samples(9, 0), 8, worker_init_fn=print), loaders()[1])
    )
    assert "validation loader is not used" in unused
    assert "worker_init_fn is not used" in option


def test_compiling_a_module_without_forward_is_named(tmp_path):
    with pytest.warns(UserWarning, match="train.compile.*Plain has none"):
        local(tmp_path, compile=True)


def loading(**arguments):
    return lambda: DataLoader(samples(9, 0), **arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"module": changed(automatic_optimization=False)}, "manual optimisation.*all workers"),
        ({"module": Plain()}, "make_module is a Plain.*lambda"),
        ({"module": lambda: torch.nn.Linear(1, 1)}, "Linear, not a LightningModule"),
        ({"module": lambda: changed(torch.nn.Module, _orig_mod=Plain())()}, "train.compile"),
        ({"module": changed(training_step=lambda self, dataloader_iter: 0)}, "dataloader_iter"),
        ({"data": loaders()[0]}, "make_data is a DataLoader"),
        ({"data": lambda: samples(9, 0)}, "returned TensorDataset"),
        ({"data": None}, "no training data"),
        ({"data": lambda: ({"a": loaders()[0]}, None)}, "training data is a dict"),
        ({"data": loading(sampler=WeightedRandomSampler([1] * 9, 9))}, "WeightedRandomSampler"),
        ({"data": loading(batch_sampler=[[0, 1]])}, "loader's list cannot be honoured"),
        ({"data": loading(batch_size=None), "global_batch_size": 8}, "batch_size=None"),
        ({"callbacks": [pl.callbacks.EarlyStopping("val_loss")]}, "Lightning's EarlyStopping"),
    ],
)
def test_refused_at_once(tmp_path, arguments, words):
    with pytest.raises(ElasticError, match=words):
        local(tmp_path, **arguments)


def stepping(action):
    def training_step(self, batch, batch_idx):
        action(self)
        return self.loss(batch)

    def on_fit_start(self):
        self.kept = []

    return {"training_step": training_step, "on_fit_start": on_fit_start}


def returning(form):
    return {"configure_optimizers": lambda self: form(Plain.configure_optimizers(self))}


def monitoring(**keys):
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau
    return returning(lambda o: ([o], [{"scheduler": plateau(o), **keys}]))


def shift_weights(self):
    self.net[0].bias.data.add_(1)


def cut_rate(self):
    self.optimizers().param_groups[0]["lr"] /= 2


REFUSED_IN_A_RUN = {
    r"self.trainer.log_dir is not available.*global_step": stepping(lambda m: m.trainer.log_dir),
    "Setting self.trainer.should_stop": stepping(lambda m: setattr(m.trainer, "should_stop", True)),
    r"self.log\('x'\) got a Tensor of shape \(2,\)": stepping(lambda m: m.log("x", torch.ones(2))),
    "has reduce_fx='median'": stepping(lambda m: m.log("x", 1, reduce_fx="median")),
    "put a set into a list": stepping(lambda m: m.kept.append({1})),
    "removes items of self.kept": stepping(lambda m: m.kept.pop() if m.kept else m.kept.append(1)),
    "cannot read its batch": {"on_train_batch_end": lambda self, out, batch, index: batch[0]},
    "start changes the weights": {"on_validation_epoch_start": shift_weights},
    "end changes the weights": {"on_validation_epoch_end": shift_weights},
    "changes the learning rate": {"on_validation_epoch_end": cut_rate},
    r"\['x'\] was logged by a hook": stepping(lambda m: m.trainer.callback_metrics.get("x", 0) + 1)
    | {"on_train_batch_end": lambda self, *_: self.log("x", 1)},
    "returned 2 values": returning(lambda o: [o, o]),
    "returned NoneType": returning(lambda o: None),
    "has the key 'scheduler'": returning(lambda o: {"optimizer": o, "scheduler": None}),
    "needs a metric": monitoring(),
    "multiple of train.eval_every_steps": monitoring(monitor="val_loss", interval="step"),
    "monitors 'los', which is not logged.*val_loss": monitoring(monitor="los"),
    "clears self.kept, which training fills": stepping(lambda m: m.kept.append(1))
    | {"on_validation_epoch_end": lambda self: self.kept.clear()},
}


@pytest.mark.parametrize("words", REFUSED_IN_A_RUN)
def test_refused_by_the_first_epochs_end(tmp_path, words):
    trainer = local(tmp_path, changed(**REFUSED_IN_A_RUN[words]))
    with pytest.raises(TaskError, match=words):
        check(trainer.task, trainer.config)


@pytest.mark.parametrize(
    ("start", "count", "read"),
    [
        (lambda: 0.0, lambda kept: kept + 1, lambda kept: kept / 3),
        (lambda: torch.zeros(()), lambda kept: kept.add_(1), torch.sqrt),
        (lambda: np.zeros(2), lambda kept: np.add(kept, 1, out=kept), lambda kept: kept.sum()),
        (lambda: {"n": 0}, lambda kept: {"n": kept["n"] + 1}, lambda kept: kept["n"]),
        (Namespace, lambda kept: Namespace(n=vars(kept).get("n", 0) + 1), lambda kept: kept.n),
    ],
    ids=["number", "tensor", "array", "dict", "object"],
)
def test_a_workers_own_count_cannot_be_read_at_an_epochs_end(tmp_path, start, count, read):
    members = stepping(lambda m: setattr(m, "kept", count(m.kept))) | {
        "on_fit_start": lambda self: setattr(self, "kept", start()),
        "on_train_epoch_end": lambda self: self.log("kept", read(self.kept)),
    }
    with pytest.raises(TaskError, match=r"on_train_epoch_end reads self\.kept"):
        local(tmp_path, changed(**members)).fit()


def test_the_missing_logger_is_explained(tmp_path):
    with pytest.raises(TaskError, match=r"self\.logger is None"):
        local(tmp_path, changed(**stepping(lambda m: m.logger.save_dir))).fit()


def test_a_cache_can_be_read_at_an_epochs_end(tmp_path):
    members = stepping(lambda m: setattr(m, "kept", m.kept or 2.0))
    members["on_fit_start"] = lambda self: setattr(self, "kept", None)
    module = changed(**members, on_train_epoch_end=lambda self: self.log("kept", self.kept))
    assert local(tmp_path, module, epochs=1).fit().metrics["kept"] == 2


def test_a_change_that_lightnings_validation_would_not_see_is_named(tmp_path, caplog):
    module = changed(on_train_epoch_end=shift_weights, on_train_epoch_start=cut_rate)
    local(tmp_path, module, epochs=2).fit()
    (message,) = (each for each in caplog.messages if "on_train_epoch" in each)
    assert message.startswith("on_train_epoch_end changes the module's weights")


def test_accumulation_is_one_only_while_a_step_is_the_loaders_batch(tmp_path):
    module = changed(**stepping(lambda m: m.log("batches", m.trainer.accumulate_grad_batches)))
    assert local(tmp_path, module, steps=1).fit().metrics["batches"] == 1
    with pytest.raises(TaskError, match="accumulate_grad_batches has no meaning"):
        local(tmp_path, module, steps=1, global_batch_size=32).fit()


def test_a_missing_library_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="pip install lightning"):
        from_lightning(Plain, loaders, {})


def test_the_library_is_imported_only_by_the_call():
    code = "import sys; from elastic.adapters import from_lightning; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "elastic.adapters.lightning" in loaded
    assert not {"lightning", "pytorch_lightning", "torchmetrics"}.intersection(loaded)


def test_the_reserved_names_are_the_historys():
    assert set(logs.RESERVED) == RESERVED - {each for each in RESERVED if each.startswith("eval_")}


def test_packed_values_come_back_as_they_were():
    cpu = torch.device("cpu")
    grid = torch.arange(6.0).view(2, 3)
    value = {
        ("a", 1): [
            grid.T,
            grid[:, 1].bfloat16(),
            grid[:1, 1],
            torch.tensor(True),
            torch.empty(0, 2),
        ],
        "numpy": (grid.numpy(), grid.numpy().sum(), 2.5, None),
    }
    back = packing.unpack(*packing.pack(value, cpu), cpu)
    torch.testing.assert_close(back, value, rtol=0, atol=0)
    assert [type(each) for each in back["numpy"]] == [type(each) for each in value["numpy"]]
