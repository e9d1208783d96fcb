"""A regression whose learning rate follows a cosine over the whole run.

pip install scikit-learn
python examples/cosine_schedule.py
"""

import torch
from sklearn.datasets import load_diabetes
from sklearn.preprocessing import scale
from torch import nn
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, Task


class Diabetes(Task):
    def model(self):
        return nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Dropout(0.1), nn.Linear(32, 1))

    def optimizer(self, model):
        return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)

    def scheduler(self, optimizer):
        # total_steps is known even though the config counts in epochs.
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.progress.total_steps)

    def dataset(self):
        parts = load_diabetes(return_X_y=True)
        return TensorDataset(*(torch.tensor(scale(part)).float() for part in parts))

    def loss(self, model, batch):
        features, targets = batch
        return nn.functional.mse_loss(model(features).squeeze(1), targets)


CONFIG = {
    "train": {"epochs": 10, "global_batch_size": 64, "micro_batch_size": 16, "clip_norm": 1.0},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(Diabetes(), CONFIG).fit().metrics)
