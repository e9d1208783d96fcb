"""Tasks put together at random, from parts that are sound and parts that hide state."""

import copy
import itertools
import random
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler as lr
from torch.utils.checkpoint import checkpoint
from torch.utils.data import Subset, TensorDataset

from elastic import Loss, Task
from tests.support import hiding as h
from tests.support.tasks import Augmented, table


class Shaped(nn.Module):
    """Runs `inner` on each row of 8, seen in another shape."""

    def __init__(self, shape, inner, call=lambda inner, x: inner(x)):
        super().__init__()
        self.shape, self.inner, self.call = shape, inner, call

    def forward(self, x):
        return self.call(self.inner, x.reshape(-1, *self.shape)).reshape(-1, 8)


def calling(inner, call):
    return Shaped((8,), inner, call)


class Complex(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.turn = nn.Parameter(torch.randn(8, dtype=dtype))

    def _apply(self, *args, **kwargs):
        return self  # a cast to a real dtype would drop half of it

    def forward(self, x):
        return (x.float() * self.turn).real.to(x.dtype)


class Keeping(nn.Module):
    """A persistent buffer that each forward pass changes and reads."""

    def __init__(self, start, change):
        super().__init__()
        self.register_buffer("kept", start)
        self.change = change

    def forward(self, x):
        if self.training:
            self.kept = self.change(self.kept, x.detach())
        return x + self.kept.float().mean().tanh().to(x.dtype)


def tied():
    first, second = nn.Linear(8, 8), nn.Linear(8, 8)
    second.weight = first.weight
    return nn.Sequential(first, nn.Tanh(), second)


def transposed():
    layer = nn.Linear(8, 8)
    layer.weight = nn.Parameter(layer.weight.detach().t())
    return layer


def linear():
    return nn.Linear(8, 8)


def frozen():
    return nn.Sequential(linear(), nn.BatchNorm1d(8)).requires_grad_(False).eval()


LAYERS = {
    "linear": linear,
    "tied": tied,
    "transposed": transposed,
    "frozen": frozen,
    "batch norm": lambda: nn.BatchNorm1d(8),
    "cumulative batch norm": lambda: nn.BatchNorm1d(8, momentum=None),
    "instance norm": lambda: Shaped((2, 4), nn.InstanceNorm1d(2, track_running_stats=True)),
    "layer norm": lambda: nn.LayerNorm(8),
    "group norm": lambda: nn.GroupNorm(2, 8),
    "dropout": lambda: nn.Dropout(0.2),
    "prelu": nn.PReLU,
    "conv": lambda: Shaped((2, 4), nn.Conv1d(2, 2, 3, padding=1)),
    "channels last": lambda: Shaped(
        (2, 2, 2), nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
    ),
    "gru": lambda: Shaped((2, 4), nn.GRU(4, 4, batch_first=True), lambda rnn, x: rnn(x)[0]),
    "attention": lambda: Shaped((2, 4), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
    "embedding": lambda: calling(nn.Embedding(8, 8), lambda rows, x: x + rows(x.argmax(1))),
    "spectral norm": lambda: parametrizations.spectral_norm(linear()),
    "old spectral norm": h.weight_normed,
    "weight norm": lambda: parametrizations.weight_norm(linear()),
    "pruned": lambda: prune.l1_unstructured(linear(), "weight", 0.5),
    "checkpointed": lambda: calling(tied(), partial(checkpoint, use_reentrant=False)),
    "layer drop": lambda: calling(linear(), lambda f, x: f(x) if random.random() < 0.5 else x),
    "complex64": partial(Complex, torch.complex64),
    "complex128": partial(Complex, torch.complex128),
    "growing buffer": lambda: Keeping(torch.zeros(1), lambda kept, x: torch.cat([kept, x[0, :1]])),
    "integer buffer": lambda: Keeping(torch.zeros(2, dtype=torch.int16), lambda kept, x: kept + 1),
    "bool buffer": lambda: Keeping(torch.ones(8, dtype=torch.bool), lambda kept, x: x[0] > 0),
    "strided buffer": lambda: Keeping(torch.ones(4, 8).t(), lambda kept, x: x[:4].t() + 1),
    "cache": h.Cached,
    "extra state": h.CarriedCount,
}
HIDING_LAYERS = {
    each.__name__: each
    for each in (
        *(h.Annealed, h.Reversal, h.RunningMean, h.OwnNoise, h.FirstBatch, h.EverySeventh),
        *(h.Shared, h.Global, h.hooked, h.Unseeded, h.PerProcess, h.ActNorm, h.Masked, h.Router),
    )
}


def package_optimizer(name, parameters):
    import pytorch_optimizer
    import schedulefree

    if name == "Lookahead":
        return pytorch_optimizer.Lookahead(torch.optim.Adam(parameters, 0.01), k=3)
    return getattr(schedulefree if "Free" in name else pytorch_optimizer, name)(parameters, 0.01)


PLAIN = ["Adam", "AdamW", "Adamax", "NAdam", "RAdam", "RMSprop", "Adagrad", "Adadelta", "ASGD"]
OPTIMIZERS = {
    **{
        name: partial(getattr(torch.optim, name), lr=0.01)
        for name in [
            "Adam",
            "AdamW",
            "Adamax",
            "NAdam",
            "RAdam",
            "RMSprop",
            "Adagrad",
            "Adadelta",
            "ASGD",
            "Rprop",
        ]
    },
    "SGD": partial(torch.optim.SGD, lr=0.01, momentum=0.9, nesterov=True),
    "AMSGrad": partial(torch.optim.Adam, lr=0.01, amsgrad=True, foreach=True),
    "tensor rate": lambda each: torch.optim.Adam(each, torch.tensor(0.01)),
    "groups": lambda each: torch.optim.AdamW([{"params": each[::2]}, {"params": each[1::2]}], 0.01),
    "two": lambda each: [torch.optim.SGD(each[::2], 0.01, 0.9), torch.optim.Adam(each[1::2], 0.01)],
    **{n: partial(package_optimizer, n) for n in ("Lookahead", "AdamWScheduleFree", "Ranger")},
}
HIDING_OPTIMIZERS = {"own generator": lambda each: h.NoisySGD(each, 0.01)}


def counting_lambda(optimizer):
    calls = itertools.count(1)
    return lr.LambdaLR(optimizer, lambda _: 1 / next(calls))


SCHEDULERS = {
    "none": lambda o: None,
    "step": lambda o: lr.StepLR(o, 3, 0.8),
    "multi-step": lambda o: lr.MultiStepLR(o, [2, 9]),
    "cosine": lambda o: lr.CosineAnnealingLR(o, 12),
    "restarts": lambda o: lr.CosineAnnealingWarmRestarts(o, 3, 2),
    "one cycle": lambda o: lr.OneCycleLR(o, 0.02, 13, cycle_momentum=False),
    "cyclic": lambda o: lr.CyclicLR(o, 0.001, 0.02, 3, cycle_momentum=False),
    "warm-up": lambda o: lr.LambdaLR(o, lambda step: min(1, step / 4)),
    "sequential": lambda o: lr.SequentialLR(o, [lr.LinearLR(o), lr.ExponentialLR(o, 0.9)], [6]),
    "chained": lambda o: lr.ChainedScheduler([lr.ConstantLR(o), lr.PolynomialLR(o, 20)]),
}
HIDING_SCHEDULERS = {"iterator in a lambda": counting_lambda}

DATA = {
    "tensors": TensorDataset,
    "list": lambda x, y: list(zip(x, y, strict=True)),
    "arrays": lambda x, y: list(zip(x.numpy(), y.numpy(), strict=True)),
    "subset": lambda x, y: Subset(Augmented(x, y), range(len(x) - 1, -1, -1)),
    "augmented": Augmented,
    "memoized": h.Memoized,
}
HIDING_DATA = {
    each.__name__: each
    for each in (h.OwnGenerator, h.KeptAugmentation, h.Cycling, h.InPlace, h.ByProcess)
}


def average(task, model):
    model["mean"].weight.lerp_(model["out"].weight, 0.1)


def switch_modes(task, model):
    model["layers"].train(task.progress.step % 5 < 3)


def freeze(task, model):
    model["in"].requires_grad_(task.progress.step % 4 > 1)


def jitter(task, model):
    model["out"].weight.add_(torch.randn(8) / 100)


def cool(task, model, since):
    if task.progress.step >= since:
        task.temperature *= 0.9


def count(task, model, every):
    task.updates += 1
    if task.updates % every == 0:
        average(task, model)


def balance(task, model):
    model["in"].bias.sub_(task.seen / 100)
    task.seen = 0


UPDATES = {each.__name__: each for each in (average, switch_modes, freeze, jitter)}
UPDATES["none"] = lambda task, model: None
HIDING_UPDATES = {
    **{f"cool since {step}": partial(cool, since=step) for step in (1, 3, 7)},
    **{f"count to {every}": partial(count, every=every) for every in (3, 5, 11)},
    "balance": balance,
}

PARTS = {
    "layer": (LAYERS, HIDING_LAYERS),
    "optimizer": (OPTIMIZERS, HIDING_OPTIMIZERS),
    "scheduler": (SCHEDULERS, HIDING_SCHEDULERS),
    "data": (DATA, HIDING_DATA),
    "update": (UPDATES, HIDING_UPDATES),
}


def part(kind, name):
    sound, hiding = PARTS[kind]
    return sound.get(name) or hiding[name]


@dataclass
class RandomTask(Task):
    names: dict
    """The parts, by kind."""
    dtype: torch.dtype
    hides: bool
    temperature: float = 1.0
    updates: int = 0
    seen: int = 0

    def _part(self, kind):
        return part(kind, self.names[kind][0])

    def model(self):
        layers = nn.ModuleList(part("layer", name)() for name in self.names["layer"])
        out = nn.Linear(8, 1)
        mean = copy.deepcopy(out).requires_grad_(False)
        model = nn.ModuleDict({"in": linear(), "layers": layers, "out": out, "mean": mean})
        return model.to(self.dtype)

    def optimizer(self, model):
        return self._part("optimizer")([p for p in model.parameters() if p.requires_grad])

    def scheduler(self, optimizer):
        return self._part("scheduler")(optimizer)

    def dataset(self):
        return self._part("data")(*table(48).tensors)

    def eval_dataset(self):
        return table(8, seed=1)

    def loss(self, model, batch):
        x = model["in"](batch[0].to(self.dtype))
        for layer in model["layers"]:
            x = layer(x).to(self.dtype).tanh()
        prediction = model["out"](x).float() + model["mean"](x).float() / 10
        if "balance" in self.names["update"]:
            self.seen += len(x)
        value = F.mse_loss(prediction, batch[1]) / self.temperature
        return Loss(value, weight=1 + (batch[1] > 0).sum())

    def after_update(self, model):
        self._part("update")(self, model)


def random_case(seed):
    """A Task, its config's sections, and when to shake it. Two in five hide state."""
    dice = random.Random(seed)
    names = {kind: [dice.choice(list(sound))] for kind, (sound, _) in PARTS.items()}
    names["layer"] += dice.sample(list(LAYERS), dice.randint(1, 3))
    if hides := dice.random() < 0.4:
        (kind,) = dice.choices(list(PARTS), [len(hiding) for _, hiding in PARTS.values()])
        names[kind][0] = dice.choice(list(PARTS[kind][1]))
    dice.shuffle(names["layer"])
    dtype, precision = dice.choice(
        [(torch.float32, each) for each in ("fp32", "fp32", "bf16", "fp16")]
        + [(torch.float64, "fp32"), (torch.bfloat16, "fp32")]
    )
    train = {
        "precision": precision,
        "micro_batch_size": dice.choice([4, 8, 16]),
        "clip_norm": dice.choice([None, 0.5]),
        "offload_optimizer": dice.random() < 0.1,
        "loader_workers": int(dice.random() < 0.1),
        "lr_scale": dice.choice([1, 1, 0.3]),
        "skip_steps": dice.choice([[], [], [1], [5, 6]]),
    }
    if names["optimizer"] == ["Rprop"]:  # it has no rate to scale, so that is refused
        train["lr_scale"] = 1
    shaking = {"kill_after": dice.choice([4, 6]), "stop_after": dice.choice([8, 10])}
    return RandomTask(names, dtype, hides), {"train": train, "run": {"seed": seed}}, shaking
