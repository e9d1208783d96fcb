import os
import time
from dataclasses import dataclass

import torch

import actors
import elastic


@dataclass
class Line(elastic.Task):
    hurry: str | None = None
    """Micro-batches are slow until this file exists, so that a test decides when the run ends."""
    shipped: bool = False
    """Insist on the copy of the package that came with the job."""

    def setup(self, device):
        if self.shipped:
            assert all("py_modules_files" in package.__file__ for package in (elastic, actors))

    def model(self):
        layers = [torch.nn.Linear(8, 16), torch.nn.Dropout(0.1), torch.nn.Linear(16, 1)]
        return torch.nn.Sequential(*layers)

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=1e-3)

    def dataset(self):
        inputs = torch.randn(100, 8, generator=torch.Generator().manual_seed(0))
        return torch.utils.data.TensorDataset(inputs, inputs.sum(1, keepdim=True))

    def loss(self, model, batch):
        if self.hurry and not os.path.exists(self.hurry):
            time.sleep(0.25)
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])
