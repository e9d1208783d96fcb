"""A GAN for points on a ring. Its generator is updated on every second step.

python examples/gan.py
"""

import torch
from torch import nn
from torch.nn.functional import softplus

from elastic import ElasticTrainer, Loss, Task


def network(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 32), nn.SiLU(), nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, outputs)
    )


def ring(points):
    angles = 2 * torch.pi * torch.rand(points)
    return torch.stack([angles.cos(), angles.sin()], dim=1)


class Gan(Task):
    def model(self):
        return nn.ModuleDict({"critic": network(2, 1), "generator": network(4, 2)})

    def optimizer(self, model):
        return [torch.optim.Adam(part.parameters(), 3e-3, (0.5, 0.99)) for part in model.values()]

    def scheduler(self, optimizer):
        # The generator's schedule moves only when the generator does.
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.998)

    def dataset(self):
        return ring(4096)

    def eval_dataset(self):
        return ring(256)

    def loss(self, model, real):
        fake = model.generator(torch.randn(len(real), 4, device=real.device))
        critic = softplus(-model.critic(real)).mean() + softplus(model.critic(fake.detach())).mean()
        rests = self.progress.training and self.progress.step % 2
        generator = None if rests else softplus(-model.critic(fake)).mean()
        # Each loss reaches only its own optimizer, so the critic need not be frozen for the second.
        return Loss([critic, generator], metrics={"radius": fake.norm(dim=1).mean()})


CONFIG = {
    "train": {"steps": 200, "global_batch_size": 64, "micro_batch_size": 32},
    "scaling": {"max_workers": 2},
}

if __name__ == "__main__":
    print(ElasticTrainer(Gan(), CONFIG).fit().metrics)
