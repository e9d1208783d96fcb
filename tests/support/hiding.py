"""Tasks that hide state in each of its usual places, and Tasks whose caches are harmless."""

import copy
import itertools
import os
import random
import types
from collections import UserDict, deque
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from omegaconf import DictConfig
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from elastic import Loss
from tests.support.tasks import Regression, table


class Around(Regression):
    """`layer()` makes the module that goes between two linear ones."""

    layer = nn.Tanh

    def model(self):
        return nn.Sequential(nn.Linear(8, 8), self.layer(), nn.Linear(8, 1))


class Over(Regression):
    """`data` is the class of the training set."""

    def dataset(self):
        return self.data(*table(self.rows).tensors)


# State in a module


class Annealed(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + 1 / self.calls)


class Reversal(nn.Module):
    """Its state shows in the gradient alone."""

    def __init__(self):
        super().__init__()
        self.strength = 1.0

    def forward(self, x):
        self.strength *= 0.9
        return (x * self.strength).add_(-(x * self.strength).detach()).add_(x.detach())


class RunningMean(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(8), persistent=False)

    def forward(self, x):
        self.mean.lerp_(x.detach().mean(0).to(self.mean.dtype), 0.1)
        return x - self.mean


class Bank(nn.Module):
    """Larger than what a worker keeps copies of."""

    def __init__(self, fill=torch.zeros):
        super().__init__()
        self.register_buffer("bank", fill(1 << 20, 9), persistent=False)

    def forward(self, x):
        self.bank[0, :8] += x.detach().mean(0)
        return x - self.bank[0, :8]


class OwnNoise(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x + torch.randn(x.shape, generator=self.generator)


class FirstBatch(nn.Module):
    scale = None

    def forward(self, x):
        if self.scale is None:
            self.scale = x.detach().std()
        return x / self.scale


class EverySeventh(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls % 7 else -x


class Shared(nn.Module):
    calls = 0

    def forward(self, x):
        Shared.calls += 1
        return x / Shared.calls


_LEVEL = 1.0


class Global(nn.Module):
    def forward(self, x):
        global _LEVEL
        _LEVEL *= 0.9
        return x * _LEVEL


def hooked():
    level = 1.0

    def hook(module, inputs, output):
        nonlocal level
        level *= 0.9
        return output * level

    layer = nn.Tanh()
    layer.register_forward_hook(hook)
    return layer


class Unseeded(nn.Module):
    def forward(self, x):
        return x + np.random.default_rng().normal()


class PerProcess(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.tensor(os.getpid() % 997 / 1e3), persistent=False)

    def forward(self, x):
        return x + self.shift


class PerProcessInBackward(PerProcess):
    def forward(self, x):
        return x + (x - x.detach()) * self.shift


class ActNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(8))
        self.register_buffer("ready", torch.tensor(False))

    def forward(self, x):
        if not self.ready:
            self.shift.data.copy_(-x.detach().mean(0))
            self.ready.fill_(True)
        return x + self.shift


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        self.weight.data *= torch.eye(8)
        return super().forward(x)


class Shrunk(nn.Linear):
    """Each pass changes its weight again, but whatever the samples."""

    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x):
        self.weight.data *= 0.99
        return super().forward(x)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("bias", torch.zeros(8))
        self.register_buffer("loads", torch.zeros(8), persistent=False)

    def forward(self, x):
        if self.training:
            self.loads += F.one_hot((x + self.bias).argmax(1), 8).sum(0)
        return x + self.bias


class Balanced(Around):
    layer = Router

    def after_update(self, model):
        router = model[1]
        router.bias -= 0.01 * (router.loads - router.loads.mean()).sign()
        router.loads.zero_()


# State on the Task


class Cooling(Regression):
    temperature, since = 1.0, 0

    def loss(self, model, batch):
        return super().loss(model, batch) / self.temperature

    def after_update(self, model):
        if self.progress.step > self.since:
            self.temperature *= 0.9


@dataclass(slots=True)
class Slotted:
    temperature: float = 1.0


KNOBS = types.ModuleType("knobs")
KNOBS.__file__, KNOBS.temperature = __file__, 1.0


class CoolingElsewhere(Regression):
    def setup(self, device):
        self.slotted = Slotted()

    def loss(self, model, batch):
        return super().loss(model, batch) / self.slotted.temperature / KNOBS.temperature

    def after_update(self, model):
        (self.slotted if self.in_slot else KNOBS).temperature *= 0.9


class CoolingInItsConfig(Regression):
    def setup(self, device):
        self.settings = self.kind({"temperature": 1.0})

    def loss(self, model, batch):
        return super().loss(model, batch) / self.settings["temperature"]

    def after_update(self, model):
        self.settings["temperature"] *= 0.9


class CountingSchedule(Regression):
    def scheduler(self, optimizer):
        calls = itertools.count(1)
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1 / next(calls))


class CoolingBesideALog(Cooling):
    def loss(self, model, batch):
        if not hasattr(self, "log"):
            self.log = open(os.devnull, "w")  # noqa: SIM115
        return super().loss(model, batch)


class FullMemory(Regression):
    """Its memory matters only once it is full."""

    def setup(self, device):
        self.memory = deque(maxlen=self.size)

    def loss(self, model, batch):
        self.memory.append(batch[1].mean())
        scale = sum(self.memory).abs() if len(self.memory) == self.size else 1
        return super().loss(model, batch) * scale


class WarmingDecay(Regression):
    updates = 0

    def after_update(self, model):
        self.updates += 1
        model[0].weight.mul_(1 - 0.1 / self.updates)


class AverageOnSelf(Regression):
    def optimizer(self, model):
        self.average = copy.deepcopy(model)
        return super().optimizer(model)

    def loss(self, model, batch):
        return super().loss(model if self.progress.training else self.average, batch)

    def after_update(self, model):
        for mean, now in zip(self.average.parameters(), model.parameters(), strict=True):
            mean.data.lerp_(now, 0.1)


class RunningTotal(Regression):
    seen = 0.0

    def loss(self, model, batch):
        self.seen += len(batch[0])
        return Loss(super().loss(model, batch), metrics={"seen": self.seen})


class StaysInEvalMode(Around):
    layer = nn.Dropout

    def loss(self, model, batch):
        value = super().loss(model, batch)
        model[1].eval()
        return value


class NoisyEvaluation(Regression):
    def eval_dataset(self):
        return OwnGenerator(*table(7).tensors)


class Accuracy(Regression):
    def model(self):
        import torchmetrics

        self.net = nn.ModuleDict({"head": nn.Linear(8, 2)})
        self.net["accuracy"] = torchmetrics.Accuracy("multiclass", num_classes=2)
        return self.net

    def loss(self, model, batch):
        logits, labels = model["head"](batch[0]), (batch[1][:, 0] > 0).long()
        model["accuracy"].update(logits, labels)
        return F.cross_entropy(logits, labels)

    def eval_metrics(self, outputs):
        value = self.net["accuracy"].compute()
        self.net["accuracy"].reset()
        return {"accuracy": value}


class NoisySGD(torch.optim.SGD):
    """Its generator is the class's: the optimizer's own attributes would be carried."""

    dice = random.Random(0)

    def step(self):
        super().step()
        self.param_groups[0]["params"][0].data.add_(self.dice.random() / 100)


class NoisyOptimizer(Regression):
    def optimizer(self, model):
        return NoisySGD(model.parameters(), 0.02)


# State in a dataset


class OwnGenerator(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.rng = np.random.default_rng(0)

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + self.rng.normal(), y


class KeptAugmentation(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.cache = {}

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return self.cache.setdefault(index, x + torch.randn(8)), y


class Jitter(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + np.random.default_rng().normal() / 1000, y


class Cycling(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.turns = itertools.cycle(range(len(self)))

    def __getitem__(self, index):
        return super().__getitem__(next(self.turns))


class InPlace(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x.mul_(0.9), y


class ByProcess(TensorDataset):
    def __getitem__(self, index):
        return super().__getitem__((index + os.getpid()) % len(self))


class Records:
    """Rows of nine floats, from one open file. Unless it `seeks`, it reads whatever comes next."""

    def __init__(self, path, seeks):
        self.file, self.seeks = open(path, "rb", buffering=0), seeks  # noqa: SIM115

    def __len__(self):
        return 50

    def __getitem__(self, index):
        if self.seeks or self.file.tell() == 36 * len(self):
            self.file.seek(36 * index * self.seeks)
        os.sched_yield()  # so that another reader of the same offset gets in between
        row = torch.frombuffer(bytearray(self.file.read(36)), dtype=torch.float32)
        return row[:8], row[8:]


class LazyRecords(Records):
    file = None

    def __init__(self, path, seeks):
        self.path = path

    def __getitem__(self, index):
        if self.file is None:
            super().__init__(self.path, seeks=False)
        return super().__getitem__(index)


class FromFile(Regression):
    kind, seeks = Records, True

    def dataset(self):
        return self.kind(self.path, self.seeks)


def records_file(folder):
    path = folder / "records"
    path.write_bytes(torch.cat(table(50).tensors, dim=1).numpy().tobytes())
    return str(path)


# Harmless


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.calls, self.masks = 0, 0, {}
        self.register_buffer("table", None, persistent=False)

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x))[:, None] / 8
        self.calls += 1
        if self.calls % 5 == 0:
            self.last = x  # as for a log
        return (x + self.table[: len(x)]) * self.masks.setdefault(len(x), torch.ones(len(x), 1))


class CarriedCount(nn.Tanh):
    count = 1

    def forward(self, x):
        return x * (1 + 1 / self.count)

    def get_extra_state(self):
        return self.count

    def set_extra_state(self, state):
        self.count = state


class CountsInExtraState(Around):
    layer = CarriedCount

    def after_update(self, model):
        model[1].count += 1


class Memoized(TensorDataset):
    def __init__(self, *tensors):
        super().__init__(*tensors)
        self.cache, self.hits = {}, 0

    def __getitem__(self, index):
        self.hits += index in self.cache
        x, y = self.cache.setdefault(index, super().__getitem__(index))
        return x + torch.randn(8), y, random.SystemRandom().random()


class Logging(Regression):
    def setup(self, device):
        self.losses, self.best = [], None

    def loss(self, model, batch):
        value = super().loss(model, batch)
        self.losses.append(value.item())
        return Loss(value, metrics={"milliseconds": random.SystemRandom().random()})

    def after_update(self, model):
        self.best = min(self.losses, default=None)

    def eval_metrics(self, outputs):
        self.losses.clear()
        return {"one": 1}


def weight_normed():
    return nn.utils.spectral_norm(nn.Linear(8, 8))


HIDING = {
    "model.1.calls (in Annealed)": Around(layer=Annealed),
    "the gradient depends on model.1.strength": Around(layer=Reversal),
    "model.1.mean (in RunningMean)": Around(layer=RunningMean),
    "depends on model.1.bank (in Bank)": Around(layer=Bank),
    "model.1.bank (in Bank) changes": Around(layer=partial(Bank, torch.randn)),
    "model.1.generator (in OwnNoise)": Around(layer=OwnNoise),
    "model.1.scale (in FirstBatch)": Around(layer=FirstBatch),
    "model.1.calls (in EverySeventh)": Around(layer=EverySeventh),
    "Shared.calls": Around(layer=Shared),
    "_LEVEL (in Global.forward())": Around(layer=Global),
    "level (in hook())": Around(layer=hooked),
    "the loss comes out differently": Around(layer=Unseeded),
    "changes the parameter 1.weight": Around(layer=Masked),
    "changes the parameter 1.weight in place. A": Around(layer=Shrunk),
    "self.slotted.temperature (in Slotted)": CoolingElsewhere(in_slot=True),
    "self.settings._content['temperature']": CoolingInItsConfig(kind=DictConfig),
    "self.settings.data (in UserDict)": CoolingInItsConfig(kind=UserDict),
    "knobs.temperature": CoolingElsewhere(in_slot=False),
    "self.temperature (in CoolingBesideALog)": CoolingBesideALog(),
    "the update depends on model.1.loads (in Router)": Balanced(),
    "the loss depends on self.temperature": Cooling(),
    "the update depends on self.updates": WarmingDecay(),
    "the evaluation depends on self.average.": AverageOnSelf(),
    "metric 'seen' depends on self.seen": RunningTotal(),
    "the update depends on NoisySGD.dice": NoisyOptimizer(),
    "dataset().rng (in OwnGenerator)": Over(data=OwnGenerator),
    "dataset().cache (in KeptAugmentation)": Over(data=KeptAugmentation),
    "depends on dataset().rng": Over(data=OwnGenerator, rows=500),
    "depends on dataset().cache": Over(data=KeptAugmentation, rows=500),
    "perhaps the position of calls": CountingSchedule(),
    "position of dataset().turns": Over(data=Cycling),
    "dataset().tensors[0] (in InPlace)": Over(data=InPlace),
    "leaves model.1 in another mode": StaysInEvalMode(),
    "the evaluation depends on eval_dataset().rng": NoisyEvaluation(),
}
"""By the words that must be in the finding."""
HARMLESS = {
    "caches and a log": Around(layer=Cached),
    "a recomputed weight": Around(layer=weight_normed),
    "extra state": CountsInExtraState(),
    "a dataset's cache": Over(data=Memoized),
}
