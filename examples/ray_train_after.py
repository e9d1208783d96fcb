"""ray_train_before.py as a Task.

python examples/ray_train_after.py
"""

from dataclasses import dataclass

import torch
from digits import accuracy, make_dataset, make_model
from torch.nn.functional import cross_entropy

from elastic import ElasticTrainer, Loss, Task


@dataclass
class Digits(Task):
    lr: float

    def model(self):
        return make_model()

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=self.lr)

    def dataset(self):
        return make_dataset(train=True)

    def eval_dataset(self):
        return make_dataset(train=False)

    def loss(self, model, batch):
        features, labels = batch
        logits = model(features)
        return Loss(cross_entropy(logits, labels), metrics={"accuracy": accuracy(logits, labels)})


if __name__ == "__main__":
    config = {
        "run": {"storage_path": "runs"},
        "train": {"epochs": 5, "global_batch_size": 64, "micro_batch_size": 32},
        "scaling": {"max_workers": 2},
        "checkpoint": {"every_steps": 24, "keep": 2},
        "faults": {"max_failures": 3},
    }
    result = ElasticTrainer(Digits(lr=0.01), config).fit()
    print(f"accuracy {result.metrics['eval_accuracy']:.3f}")
    print(result.checkpoint)
