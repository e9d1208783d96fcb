"""Two towers learn to match the halves of an image. Every other image of the step is a negative.

pip install scikit-learn
python examples/two_towers.py
"""

from dataclasses import dataclass

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy, normalize
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, JointTask, Loss


class Towers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.top, self.bottom = (
            nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Dropout(dropout), nn.Linear(64, 16))
            for _ in range(2)
        )
        self.log_temperature = nn.Parameter(torch.tensor(-2.0))

    def forward(self, top, bottom):
        return {"top": normalize(self.top(top)), "bottom": normalize(self.bottom(bottom))}


def halves(part):
    pixels = torch.tensor(load_digits().data[part]).float() / 16
    return TensorDataset(pixels[:, :32], pixels[:, 32:])


@dataclass
class Matching(JointTask):
    dropout: float = 0.1

    def model(self):
        return Towers(self.dropout)

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.01)

    def dataset(self):
        return halves(slice(1536))

    def eval_dataset(self):
        return halves(slice(1536, None))

    def embed(self, model, batch):
        return model(*batch)

    def joint_loss(self, model, embeddings):
        # These are the rows of all micro-batches, whichever workers have embedded them.
        scores = embeddings["top"] @ embeddings["bottom"].T / model.log_temperature.exp()
        partners = torch.arange(len(scores), device=scores.device)
        value = (cross_entropy(scores, partners) + cross_entropy(scores.T, partners)) / 2
        return Loss(value, metrics={"recall": (scores.argmax(1) == partners).float().mean()})


CONFIG = {
    "train": {"epochs": 4, "global_batch_size": 128, "micro_batch_size": 32},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(Matching(), CONFIG).fit().metrics)
