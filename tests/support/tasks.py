"""Small Tasks that many tests share."""

import random
import time

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from elastic import Loss, Task
from tests.support.faults import arm

GATED = {"micro_batch_size": 2, "eval_every_steps": 2}
"""A `train` section under which a Script can act at every second step."""
GATED_MESH = GATED | {"steps": 8, "global_batch_size": 8}
"""The same with two micro-batches for each of two shards, whose every pass costs collectives."""


def table(rows, seed=0):
    x = torch.randn(rows, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(x, x.sin().sum(1, keepdim=True))


class Regression(Task):
    """Draws no random number after model(), so a plain loop over whole batches is its equal."""

    rows, optimizer_name, lr, faults = 50, "AdamW", 0.02, ()

    def __init__(self, **changes):
        vars(self).update(changes)

    def setup(self, device):
        if self.faults:
            arm(self.faults)

    def model(self):
        return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 1))

    def optimizer(self, model):
        options = {"momentum": 0.9} if self.optimizer_name == "SGD" else {}
        return getattr(torch.optim, self.optimizer_name)(model.parameters(), self.lr, **options)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.8)

    def dataset(self):
        return table(self.rows)

    def eval_dataset(self):
        return table(7, seed=1)

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]).float(), batch[1])


class Augmented(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * (torch.randn(8) + np.random.randn() + random.random()), y


class Noisy(Regression):
    """All that could tie the result to the worker: dropout, BatchNorm, augmentation, weights."""

    rows = 52  # BatchNorm refuses a micro-batch of one
    width = 96  # more than one slice of a bucket

    def model(self):
        width = self.width
        return nn.Sequential(
            nn.Linear(8, width),
            nn.BatchNorm1d(width),
            nn.Dropout(0.2),
            nn.Linear(width, width),
            nn.Tanh(),
            nn.Linear(width, 1),
        )

    def dataset(self):
        return Augmented(*table(self.rows).tensors)

    def loss(self, model, batch):
        error = model(batch[0]).float() - batch[1]
        weight = 1 + 2 * (batch[1] > 0).sum()
        return Loss(error.square().mean(), weight, {"mae": error.abs().mean()})


class Slow(Noisy):
    """Leaves the cores to the processes that a test starts beside it."""

    pace_s = 0.02

    def loss(self, model, batch):
        time.sleep(self.pace_s)
        return super().loss(model, batch)


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Speller(nn.Module):
    def __init__(self, letters=13, width=10):
        super().__init__()
        self.embed = nn.Embedding(letters, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))
        self.head = nn.Linear(width, letters)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Tokens(Regression):
    """A tied embedding, padded sequences weighted by their tokens, and a partial TP plan."""

    lengths = None

    def model(self):
        return Speller()

    def parallelize(self, model, mesh):
        from torch.distributed.tensor import parallel as tp

        if mesh["tensor"].size() > 1:
            plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
            tp.parallelize_module(model.blocks[0], mesh["tensor"], plan)
        return model

    def dataset(self):
        return self._sequences(self.lengths or [1 + 7 * i % 40 for i in range(self.rows)])

    def eval_dataset(self):
        return self._sequences([3, 9, 1, 20, 5, 40, 2])

    @staticmethod
    def _sequences(lengths):
        tokens = torch.randint(13, (len(lengths), 40), generator=torch.Generator().manual_seed(0))
        padding = torch.arange(40) >= torch.tensor(lengths)[:, None]
        return TensorDataset(tokens, ((3 * tokens + 1) % 13).masked_fill(padding, -100))

    def loss(self, model, batch):
        value = F.cross_entropy(model(batch[0]).float().flatten(0, 1), batch[1].flatten())
        return Loss(value, (batch[1] >= 0).sum())
