"""ddp_before.py as a Task.

python examples/ddp_after.py
"""

import torch
from digits import accuracy, make_dataset, make_model
from torch.nn.functional import cross_entropy

from elastic import ElasticTrainer, Loss, Task


class Digits(Task):
    def model(self):
        return make_model()

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.02)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.progress.total_steps)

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
        "train": {"epochs": 5, "global_batch_size": 64, "micro_batch_size": 32, "clip_norm": 1.0},
        "scaling": {"max_workers": 2},
    }
    result = ElasticTrainer(Digits(), config).fit()
    print(f"accuracy {result.metrics['eval_accuracy']:.3f}")
    torch.save(result.state_dict(), "model.pt")
