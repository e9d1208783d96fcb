"""A click model with sparse embeddings, one optimizer for them and one for the rest, and AUC.

pip install scikit-learn
python examples/recommender.py
"""

import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, Loss, Task

USERS = 200
ITEMS = 100


def clicks(part):
    """Made-up data: a user clicks on the items that suit a hidden taste."""
    draw = {"generator": torch.Generator().manual_seed(0)}
    tastes = torch.randn(USERS, 2, **draw)
    traits = torch.randn(ITEMS, 2, **draw)
    users = torch.randint(USERS, (10_000,), **draw)
    items = torch.randint(ITEMS, (10_000,), **draw)
    clicked = torch.bernoulli(torch.sigmoid(4 * (tastes[users] * traits[items]).sum(1)), **draw)
    return TensorDataset(users[part], items[part], clicked[part])


class ClickModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Embedding(USERS, 4, sparse=True)
        self.items = nn.Embedding(ITEMS, 4, sparse=True)
        self.score = nn.Linear(4, 1)

    def forward(self, users, items):
        return self.score(self.users(users) * self.items(items)).squeeze(1)


class Recommender(Task):
    def model(self):
        return ClickModel()

    def optimizer(self, model):
        return [
            torch.optim.SparseAdam([model.users.weight, model.items.weight], lr=0.1),
            torch.optim.AdamW(model.score.parameters(), lr=0.01),
        ]

    def dataset(self):
        return clicks(slice(9000))

    def eval_dataset(self):
        return clicks(slice(9000, None))

    def loss(self, model, batch):
        users, items, clicked = batch
        scores = model(users, items)
        value = nn.functional.binary_cross_entropy_with_logits(scores, clicked)
        return Loss(value, outputs={"scores": scores, "clicked": clicked})

    def eval_metrics(self, outputs):
        # AUC is no mean over micro-batches: it needs all the scores at once.
        return {"auc": roc_auc_score(outputs["clicked"], outputs["scores"])}


CONFIG = {
    "train": {"epochs": 6, "global_batch_size": 512, "micro_batch_size": 128},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(Recommender(), CONFIG).fit().metrics)
