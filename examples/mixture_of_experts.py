"""A mixture of experts, balanced by a routing bias that follows each whole step's loads.

pip install scikit-learn
python examples/mixture_of_experts.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, Loss, Task

EXPERTS = 4


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(64, 10) for _ in range(EXPERTS))
        self.register_buffer("bias", torch.zeros(EXPERTS))

    def forward(self, pixels):
        gates = self.router(pixels).float().sigmoid()
        chosen = (gates + self.bias).argmax(1)
        logits = pixels.new_zeros(len(pixels), 10)
        for number in chosen.unique().tolist():
            rows = chosen == number
            logits[rows] = gates[rows, number, None] * self.experts[number](pixels[rows])
        return logits, torch.bincount(chosen, minlength=EXPERTS)


def digits(part):
    data = load_digits()
    return TensorDataset(
        torch.tensor(data.data[part]).float() / 16, torch.tensor(data.target[part])
    )


class Balanced(Task):
    def model(self):
        return Experts()

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.02)

    def dataset(self):
        return digits(slice(1536))

    def eval_dataset(self):
        return digits(slice(1536, None))

    def loss(self, model, batch):
        logits, loads = model(batch[0])
        busiest = loads.max() / loads.sum()
        return Loss(
            cross_entropy(logits, batch[1]), metrics={"busiest": busiest}, sums={"loads": loads}
        )

    def after_update(self, model):
        loads = self.progress.sums["loads"].float()  # of all micro-batches, on every worker
        model.bias += 0.02 * (loads.mean() - loads).sign()


CONFIG = {
    "train": {"epochs": 4, "global_batch_size": 128, "micro_batch_size": 32},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(Balanced(), CONFIG).fit().metrics)
