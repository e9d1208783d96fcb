"""`from_lightning` on real workers: against the stock Trainer, and shaken."""

import ast
import os
import subprocess
import sys
import time
from functools import partial

import pytest
from torch.nn.functional import cross_entropy

from elastic import KeepBest, load_weights, replay
from elastic.adapters import from_lightning
from elastic.testing import check
from examples import lightning_module
from tests.support.dying import dying
from tests.support.faults import events
from tests.support.lightning_modules import (
    Busy,
    Data,
    assert_like_stock,
    changed,
    loaders,
    network,
    stock,
)
from tests.support.local import LocalTrainer
from tests.support.reference import assert_same_bits
from tests.support.shaking import TRAIN, assert_survives_shaking

pytestmark = pytest.mark.usefixtures("warm_libraries")


def on_workers(trainer):
    return LocalTrainer(trainer.task, trainer.config, trainer.callbacks)


@pytest.mark.parametrize("shard", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_two_workers_give_the_stock_trainers_weights_and_logs(configure, shard):
    config = configure(2, mesh={"shard": shard})
    config["train"] = {"epochs": 4, "micro_batch_size": 4}
    result = on_workers(from_lightning(Busy, Data, config)).fit()
    expected = stock(Busy(), Data(), max_epochs=4)
    assert_like_stock(result, expected)
    assert len(expected[1]) == 22
    assert set(result.history["workers"].to_pylist()) == {2}
    assert result.metrics["lr"] < 0.3 * 0.9**3 * 0.71, "the plateau never cut the rate"


@pytest.mark.slow
def test_on_a_mesh_a_step_may_call_both_forward_and_layers(configure):
    class Headed(Busy):
        def __init__(self):
            super().__init__()
            self.before, self.after = network()[::3]

        def forward(self, x):
            return self.net(x)

        def loss(self, batch):
            early = self.before(batch[0])
            return cross_entropy(self(batch[0]) + self.after(early) + self(-batch[0]), batch[1])

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx)["loss"] + self.loss(batch)

        def on_validation_batch_end(self, outputs, batch, batch_idx, dataloader_idx):
            self.log("later", self.after(self.before(batch[0])).mean())

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("headed", self.loss(batch))
            super().validation_step(batch, batch_idx, dataloader_idx)

    config = configure(2, mesh={"shard": 2}) | {"train": {"epochs": 2, "micro_batch_size": 4}}
    result = on_workers(from_lightning(Headed, Data, config)).fit()
    assert_like_stock(result, stock(Headed(), Data(), max_epochs=2))


def test_shaken_it_has_the_undisturbed_bits(fit, configure):
    # The kill and the stop come in the middle of an epoch, whose metrics and lists must survive.
    make_module, make_data = partial(Busy, dropout=0.2), partial(Data, shuffle=True)
    task = from_lightning(make_module, make_data, configure(train=TRAIN)).task
    result = assert_survives_shaking(fit, task)
    assert events(result, "warning") == []
    assert result.history["train_median"].null_count == 8


@pytest.mark.slow
def test_a_time_that_a_hook_logs_is_no_drift(configure):
    def log_time(self, *args):
        self.log("clock", time.monotonic())

    config = configure(2) | {"train": {"epochs": 2, "micro_batch_size": 8}}
    module = changed(on_train_batch_end=log_time, on_train_epoch_end=log_time)
    result = on_workers(from_lightning(module, loaders, config)).fit()
    assert events(result, "warning") == []
    assert result.history["clock"].null_count == 0


@pytest.mark.slow
def test_the_example_as_a_script_on_its_own_ray(tmp_path):
    done = subprocess.run(
        [sys.executable, lightning_module.__file__],
        cwd=tmp_path,
        env={name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"},
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert done.returncode == 0, done.stderr
    assert "warning" not in done.stderr.lower()
    assert ast.literal_eval(done.stdout.splitlines()[-1])["eval_val_f1"] > 0.85


@pytest.mark.slow
def test_check_replay_and_evaluate(configure):
    config = configure(1, checkpoint={"every_steps": 4})
    config["train"] = {"epochs": 2, "micro_batch_size": 4, "loader_workers": 1}
    trainer = on_workers(from_lightning(Busy, Data, config))
    check(trainer.task, trainer.config)
    result = trainer.fit()
    assert replay(trainer.task, result.path, 6).matches
    evaluated = {k: v for k, v in result.metrics.items() if k.startswith("eval_")}
    assert trainer.evaluate().metrics == evaluated


@pytest.mark.slow
def test_on_ray(configure, ray_cluster):
    config = configure(2)
    config["train"] = {"epochs": 2, "micro_batch_size": 4}
    result = from_lightning(Busy, Data, config).fit()
    assert_like_stock(result, stock(Busy(), Data(), max_epochs=2))


@pytest.mark.slow
def test_the_example_across_a_kill(configure):
    def adapted(workers, *callbacks):
        config = configure(workers) | {"train": lightning_module.CONFIG["train"]}
        make_module, make_data = lightning_module.Classifier, lightning_module.loaders
        return from_lightning(make_module, make_data, config, callbacks)

    best = KeepBest("eval_val_f1", "max")
    trainer = adapted(2, best)
    result = LocalTrainer(dying(trainer.task, 0, 5), trainer.config, trainer.callbacks).fit()
    assert len(events(result, "death")) == 1
    assert events(result, "warning") == []
    assert_same_bits(result, on_workers(adapted(1)).fit())
    assert best.value > 0.85
    loaded = lightning_module.Classifier().load_state_dict(load_weights(f"{result.path}/best"))
    assert not loaded.missing_keys
