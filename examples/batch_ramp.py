"""A classifier whose batch grows from 16 samples to 128: small steps early, less noise later.

pip install scikit-learn
python examples/batch_ramp.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, Task
from elastic.data import Planned

MICRO_BATCH = 16
MOST_MICRO_BATCHES = 8
STEPS_AT_EACH_SIZE = 5


def batch_size(step):
    return MICRO_BATCH * min(1 + (step - 1) // STEPS_AT_EACH_SIZE, MOST_MICRO_BATCHES)


class BatchRamp(Task):
    def model(self):
        return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def optimizer(self, model):
        return torch.optim.Adam(model.parameters(), lr=1e-2)

    def dataset(self):
        features, labels = load_digits(return_X_y=True)
        digits = TensorDataset(torch.tensor(features).float() / 16, torch.tensor(labels))
        order = torch.randperm(len(digits))  # dataset() is seeded alike on every worker

        def plan(step):
            # A worker may ask for any step first, so the plan keeps no count of its own.
            first = sum(map(batch_size, range(1, step)))
            places = torch.arange(first, first + batch_size(step)) % len(digits)
            return order[places].view(-1, MICRO_BATCH).tolist()

        return Planned(digits, plan)

    def loss(self, model, batch):
        features, labels = batch
        return nn.functional.cross_entropy(model(features), labels)


CONFIG = {
    # Every config needs the two sizes, but here the plan makes the batches.
    "train": {"steps": 50, "global_batch_size": 128, "micro_batch_size": 16},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(BatchRamp(), CONFIG).fit().metrics)
