"""Small Tasks with a joint loss, a loss for each optimizer, and sums."""

import torch
from torch import nn
from torch.nn import functional as F

from elastic import JointTask, Loss
from elastic.config import load_config
from elastic.worker.solo import open_solo
from tests.support.tasks import Block, Regression

TRAIN = {"steps": 6, "global_batch_size": 20, "micro_batch_size": 3}
EVEN = TRAIN | {"global_batch_size": 18}
"""For meshes. The last batch of an epoch is short, and has an odd number of micro-batches."""


def rows_of(task, count=1, **train):
    """The first rows of a lone worker in this process, and its warnings."""
    train = TRAIN | ({"steps": None} if "epochs" in train else {}) | train
    with open_solo(task, load_config({"train": train})) as solo:
        return [solo.step().row for _ in range(count)], solo.warnings()


def changed(base, **methods):
    return type(base.__name__, (base,), methods)()


class Encoder(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.first = nn.Linear(8, 10)
        self.blocks = nn.ModuleList(Block(10) for _ in range(2))
        self.dropout = nn.Dropout(dropout)
        self.scale = nn.Parameter(torch.tensor(0.5))
        self.centers = nn.Parameter(torch.randn(2, 10))

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.dropout(block(x))
        return x


def split_first_block(self, model, mesh):
    from torch.distributed.tensor import parallel as tp

    if mesh["tensor"].size() > 1:
        plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
        tp.parallelize_module(model.blocks[0], mesh["tensor"], plan)
    return model


class Contrastive(JointTask, Regression):
    """Its joint loss has labels, a scalar and a matrix of its own, and one that `embed` uses."""

    optimizer_name, dropout = "SGD", 0.0
    parallelize = split_first_block

    def model(self):
        return Encoder(self.dropout)

    def embed(self, model, batch):
        x = batch.pop(0)  # a batch may be used up
        return {"z": model(x) * model.scale, "label": (batch[0][:, 0] > 0).long()}

    def joint_loss(self, model, embeddings):
        z, label = F.normalize(embeddings["z"].float()), embeddings["label"]
        pairs = (z @ z.T * model.scale.exp()).log_softmax(1)[label[:, None] == label]
        value = -pairs.mean() + F.cross_entropy(z @ model.centers.T, label)
        return Loss(value, metrics={"rows": len(z)}, outputs={"label": label})

    def eval_metrics(self, outputs):
        return {"labels": "".join(map(str, outputs["label"].tolist()))}


class Players(Encoder):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = nn.Linear(10, 1), nn.Linear(10, 1)

    def forward(self, x):
        hidden = super().forward(x)
        return self.actor(hidden).float(), self.critic(hidden).float()


class ActorCritic(Regression):
    """Both losses run through all parameters. The second rests in odd steps and some batches."""

    parallelize = split_first_block

    def model(self):
        return Players()

    def optimizer(self, model):
        second = [*model.critic.parameters(), *model.blocks[1].parameters()]
        first = [p for p in model.parameters() if all(p is not other for other in second)]
        return [torch.optim.SGD(part, 0.01, momentum=0.9) for part in (first, second)]

    def loss(self, model, batch):
        action, value = model(batch[0])
        rests = self.progress.step % 2 or batch[1][0] > 1
        critic = None if rests else F.mse_loss(value + 0.1 * action, batch[1])
        return Loss([F.mse_loss(action, 0.3 * value + batch[1]), critic], weight=1 + len(value) % 2)


class Counting(Regression):
    """Keeps each step's sums in buffers, so that the weights show their bits."""

    def model(self):
        model = super().model()
        model.register_buffer("mean", torch.zeros(8))
        model.register_buffer("counts", torch.zeros(3, dtype=torch.int64))
        return model

    def loss(self, model, batch):
        x, y = batch
        sums = {"x": (1e3**y * x).sum(0), "rows": len(x), "passes": 1}
        if y[0] > 1:
            sums["rare"] = True
        return Loss(F.mse_loss(model(x - model.mean.tanh()).float(), y), sums=sums)

    def after_update(self, model):
        sums = self.progress.sums
        model.mean += sums["x"].div_(sums["rows"])
        model.counts += model.counts.new_tensor([sums["rows"], sums["passes"], sums.get("rare", 0)])
