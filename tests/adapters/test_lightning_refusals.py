"""What `from_lightning` takes from the loaders, warns of, and refuses."""

import subprocess
import sys
import warnings

import lightning.pytorch as pl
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
    hooks = [*own.split(), "on_after_batch_transfer"]  # the DataModule's takes its place
    module = changed(**dict.fromkeys(hooks, hook))
    (message,) = warned(tmp_path, module, changed(Data, teardown=hook, state_dict=hook))
    for name in [*(f"Plain.{each}" for each in hooks), "Data.teardown", "Data.state_dict"]:
        assert name in message
    assert message.count("Plain.") + message.count("Data.") == 9


def test_what_goes_unused_of_the_loaders_is_named(tmp_path):
    (message,) = warned(tmp_path, Plain, lambda: loaders()[0])
    assert "validation_step is never called" in message
    module = changed(validation_step=pl.LightningModule.validation_step)
    unused, option = warned(
        tmp_path, module, lambda: (DataLoader(samples(9, 0), 8, worker_init_fn=print), loaders()[1])
    )
    assert "validation loader is not used" in unused
    assert "worker_init_fn is not used" in option


def loading(**arguments):
    return lambda: DataLoader(samples(9, 0), **arguments)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"module": changed(automatic_optimization=False)}, "manual optimisation.*all workers"),
        ({"module": Plain()}, "make_module is a Plain.*lambda"),
        ({"module": lambda: torch.nn.Linear(1, 1)}, "Linear, not a LightningModule"),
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
    self.net[0].bias.add_(1)


REFUSED_IN_A_RUN = {
    r"self.trainer.log_dir is not available.*global_step": stepping(lambda m: m.trainer.log_dir),
    "Setting self.trainer.should_stop": stepping(lambda m: setattr(m.trainer, "should_stop", True)),
    r"self.log\('x'\) got a Tensor of shape \(2,\)": stepping(lambda m: m.log("x", torch.ones(2))),
    "has reduce_fx='median'": stepping(lambda m: m.log("x", 1, reduce_fx="median")),
    "put a set into a list": stepping(lambda m: m.kept.append({1})),
    "removes items of self.kept": stepping(lambda m: m.kept.pop() if m.kept else m.kept.append(1)),
    "cannot read its batch": {"on_train_batch_end": lambda self, out, batch, index: batch[0]},
    "changes the weights": {"on_validation_epoch_start": shift_weights},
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
