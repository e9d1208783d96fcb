"""Small LightningModules as people write them, and the stock Trainer to compare with."""

import warnings
from collections import defaultdict

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics as tm
from lightning.pytorch.loggers import Logger
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

from elastic.adapters import from_lightning


def samples(count, seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 6, generator=generator)
    return TensorDataset(x, (x[:, :3] + torch.randn(count, 3, generator=generator)).argmax(1))


def loaders():
    """Three steps an epoch, the last of them short."""
    return DataLoader(samples(44, 0), batch_size=16), DataLoader(samples(23, 1), batch_size=7)


def network(dropout=0.0):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))


class Plain(pl.LightningModule):
    def __init__(self, lr=0.3, dropout=0.0):
        super().__init__()
        self.save_hyperparameters()
        self.net = network(dropout)

    def loss(self, batch):
        return cross_entropy(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("train_loss", loss, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr, momentum=0.5)


def changed(base=Plain, **members):
    return type(base.__name__, (base,), members)


class Busy(Plain):
    """It logs and collects in each of the usual ways, and reads the Trainer's counters."""

    def __init__(self, lr=0.3, dropout=0.0):
        super().__init__(lr, dropout)
        self.train_f1 = tm.F1Score("multiclass", num_classes=3, average="macro")
        self.train_auroc = tm.AUROC("multiclass", num_classes=3)
        self.scores = tm.MetricCollection(
            [
                kind("multiclass", num_classes=3, average="macro")
                for kind in (tm.Recall, tm.F1Score)
            ],
            prefix="val_",
        )
        self.pearson = tm.PearsonCorrCoef()
        self.register_buffer("average", torch.zeros(3))
        self.losses = []
        self.guesses = defaultdict(list)

    def training_step(self, batch, batch_idx):
        logits = self.net(batch[0])
        each = cross_entropy(logits, batch[1], reduction="none")
        self.train_f1(logits, batch[1])
        self.train_auroc.update(logits, batch[1])
        self.losses.append({"each": each.detach()})
        self.log("train_loss", each.mean(), on_epoch=True)
        self.log("train_f1", self.train_f1, on_epoch=True)
        self.log("worst", each.max(), reduce_fx="max", on_epoch=True)
        self.log("seen", float(len(each)), reduce_fx=torch.sum, on_step=False, on_epoch=True)
        self.log("lr", self.optimizers().param_groups[0]["lr"])
        left = 1 - self.global_step / self.trainer.estimated_stepping_batches
        ramp = torch.tensor(1 + left + batch_idx / 5 + self.current_epoch / 7, device=self.device)
        return {"loss": each.mean() * ramp}

    def on_train_batch_end(self, outputs, batch, batch_idx):
        bias = self.net[3].bias.detach()
        bias = bias.full_tensor() if hasattr(bias, "full_tensor") else bias  # on a mesh
        self.average.lerp_(bias, 1 / (self.global_step + batch_idx))
        self.log("returned", outputs["loss"])

    def on_train_epoch_start(self):
        self.net[0].requires_grad_(self.current_epoch != 1)

    def on_train_epoch_end(self):
        self.log("train_median", torch.cat([item["each"] for item in self.losses]).median())
        self.log("train_auroc", self.train_auroc.compute())
        self.losses.clear()
        self.train_auroc.reset()

    def on_validation_epoch_start(self):
        self.outputs = []

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        logits = self.net(batch[0])
        loss = cross_entropy(logits, batch[1])
        self.outputs.append((loss, batch_idx))
        self.guesses[dataloader_idx].extend(logits.argmax(1).tolist())
        self.pearson.update(logits[:, 0], batch[0][:, 0])
        self.log_dict({"val_loss": loss, "spread": logits.std()})
        if dataloader_idx == 0:
            self.scores.update(logits, batch[1])
            self.log_dict(self.scores, add_dataloader_idx=False)

    def on_validation_epoch_end(self):
        ordered = sum(place * loss * (idx + 1) for place, (loss, idx) in enumerate(self.outputs))
        self.log("ordered", ordered + self.global_step + self.current_epoch)
        self.log("guesses", float(sum(self.guesses[0]) - sum(self.guesses[1])))
        self.log("pearson", self.pearson.compute())
        self.log("train_so_far", self.train_auroc.compute() if self.losses else 0.0)
        self.pearson.reset()
        self.guesses.clear()

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.7, patience=0, threshold=0.2)
        return [optimizer], [
            lr_scheduler.StepLR(optimizer, 1, 0.9),
            {"scheduler": plateau, "monitor": "val_loss/dataloader_idx_1"},
        ]


class Data(pl.LightningDataModule):
    def __init__(self, shuffle=False):
        super().__init__()
        self.shuffle = shuffle

    def setup(self, stage):
        self.sets = {"fit": [samples(44, 0), samples(23, 1), samples(17, 2)]}[stage]

    def collate(self, rows):
        x, y = torch.utils.data.default_collate(rows)
        return {"x": x, "y": y}

    def train_dataloader(self):
        return DataLoader(self.sets[0], 16, self.shuffle, collate_fn=self.collate)

    def val_dataloader(self):
        return [
            DataLoader(self.sets[1], 7, collate_fn=self.collate),
            DataLoader(self.sets[2], 3, collate_fn=self.collate, drop_last=True),
        ]

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch["x"] + dataloader_idx, batch["y"]

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return [(batch[0] * 2).to(device), batch[1].to(device)]

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - (0.5 if self.trainer.training else 0), batch[1]


class _Rows(Logger):
    name = version = "rows"

    def __init__(self):
        self.columns = defaultdict(list)

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step):
        for name, value in metrics.items():
            self.columns[name].append(value)


def stock(module, data, package=pl, **arguments):
    """The stock Trainer's final weights, and the values that it has logged under each name."""
    logger = _Rows() if package is pl else False
    quiet = dict(enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer = package.Trainer(
            accelerator="cpu",
            logger=logger,
            log_every_n_steps=1,
            num_sanity_val_steps=0,
            **quiet | arguments,
        )
        trainer.fit(module, *data if isinstance(data, tuple) else [data])
    return module.state_dict(), logger.columns if logger else {}


def assert_like_stock(result, expected):
    """The weights and every logged value, to rounding. The run has warned of nothing."""
    weights, logged = expected
    assert [event.message for event in result.events if event.kind == "warning"] == []
    torch.testing.assert_close(result.state_dict(), dict(weights), rtol=1e-4, atol=1e-5)
    history = result.history.to_pydict()
    for name, values in logged.items():
        if name != "epoch":
            column = next(c for c in (name, f"eval_{name}") if c in history)
            ours = [value for value in history[column] if value is not None]
            assert ours == pytest.approx(values, rel=1e-4, abs=1e-5), name


def local(storage, module=Plain, data=loaders, callbacks=(), **train):
    """A trainer for this process. Its micro-batches are of 8, unless `train` says otherwise."""
    length = {} if "steps" in train else {"epochs": 3}
    train = {k: v for k, v in (length | {"micro_batch_size": 8} | train).items() if v is not ...}
    run = {"local": True, "storage_path": str(storage)}
    config = {"run": run, "train": train, "control": {"enabled": False}}
    return from_lightning(module, data, config, callbacks)
