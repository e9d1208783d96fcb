"""An image classifier that trains with mixup, and is scored with a moving average of its weights.

pip install scikit-learn
python examples/mixup_ema.py
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, Loss, Task


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 16, 3, padding=1, bias=False),
            nn.BatchNorm2d(16),
            nn.GELU(),
            nn.Flatten(),
            nn.Linear(16 * 8 * 8, 10),
        )
        # As a submodule the average is saved, and reaches a worker that joins.
        self.ema = AveragedModel(self.net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
        self.ema.requires_grad_(False)

    def forward(self, images):
        return self.net(images) if self.training else self.ema(images)


def digits(part):
    data = load_digits()
    images = torch.tensor(data.images[part]).float().unsqueeze(1) / 16
    return TensorDataset(images, torch.tensor(data.target[part]))


class Digits(Task):
    def model(self):
        return Classifier()

    def optimizer(self, model):
        return torch.optim.SGD(model.net.parameters(), lr=0.02, momentum=0.9)

    def dataset(self):
        return digits(slice(1500))

    def eval_dataset(self):
        return digits(slice(1500, None))

    def loss(self, model, batch):
        images, labels = batch
        if not self.progress.training:
            logits = model(images)
            accuracy = (logits.argmax(1) == labels).float().mean()
            return Loss(cross_entropy(logits, labels), metrics={"accuracy": accuracy})
        # Each micro-batch has a seed of its own, so these draws are the same on any worker.
        share = torch.distributions.Beta(0.4, 0.4).sample().item()
        partners = torch.randperm(len(images))
        logits = model(share * images + (1 - share) * images[partners])
        own = cross_entropy(logits, labels)
        other = cross_entropy(logits, labels[partners])
        return share * own + (1 - share) * other

    def after_update(self, model):
        model.ema.update_parameters(model.net)


CONFIG = {
    "train": {"epochs": 4, "global_batch_size": 64, "micro_batch_size": 32},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(Digits(), CONFIG).fit().metrics)
