"""A user's program, on the public interface alone, so that every release can run it.

python program.py FOLDER STOP_AT_STEP
"""

import random
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from elastic import Callback, ElasticTrainer, Loss, Task
from elastic.recipes import Tabular, TextGPT


class Samples:
    def __init__(self, rows):
        self.x = torch.randn(rows, 8)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = torch.randn(8) + np.random.randn() + random.random()
        return self.x[index] + 0.1 * noise, self.x[index].sin().sum(0, keepdim=True)


class Seeded(Task):
    """Draws random numbers under every seed label."""

    def setup(self, device):
        self.offset = torch.rand(())

    def model(self):
        hidden = [nn.Linear(8, 96), nn.BatchNorm1d(96), nn.Dropout(0.2), nn.Linear(96, 96)]
        return nn.Sequential(*hidden, nn.Tanh(), nn.Linear(96, 1))

    def optimizer(self, model):
        return torch.optim.AdamW(model.parameters(), lr=0.01 + random.random() / 100)

    def scheduler(self, optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 3, 0.5 + random.random() / 2)

    def dataset(self):
        return Samples(52)

    def eval_dataset(self):
        return Samples(7)

    def loss(self, model, batch):
        error = model(batch[0]).float() - batch[1] - self.offset
        return Loss(error.square().mean(), 1 + (batch[1] > 0).sum(), outputs={"error": error})

    def after_update(self, model):
        model[-1].bias.mul_(1 - random.random() / 10)

    def eval_metrics(self, outputs):
        return {"worst": outputs["error"].max() + random.random()}


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_step(self, record):
        if record["step"] == self.step:
            self.trainer.stop()


def runs(folder):
    """Each run's Task, with what it adds to the config."""
    table, text = folder.parent / "table.csv", folder.parent / "text.txt"
    if not table.exists():
        table.write_text("x,kind,y\n" + "".join(f"{i},{'abc'[i % 3]},{i % 2}\n" for i in range(99)))
        text.write_text("".join(f"{i} and {i} make {2 * i}.\n" for i in range(2000)))
    gpt = TextGPT(str(text), layers=1, width=32, heads=2, context=16)
    return {
        "fp32": (Seeded(), {"clip_norm": 0.5}, {}),
        "fp16": (Seeded(), {"precision": "fp16", "clip_value": 0.1}, {}),
        "sharded": (Seeded(), {"clip_norm": 0.5}, {"shard": 2}),
        "table": (Tabular(str(table), "y"), {}, {}),
        "text": (gpt, {"precision": "bf16"}, {}),
    }


if __name__ == "__main__":
    folder, steps = Path(sys.argv[1]), int(sys.argv[2])
    for name, (task, train, mesh) in runs(folder).items():
        batches = {"global_batch_size": 20, "micro_batch_size": 2, "eval_every_steps": 6}
        config = {
            "run": {"name": name, "storage_path": str(folder)},
            "train": {"steps": 12, **batches, **train},
            "scaling": {"min_workers": 2, "max_workers": 2, "use_gpu": False},
            "mesh": mesh,
        }
        result = ElasticTrainer(task, config, [StopAt(steps)]).fit()
        history = result.history.drop_columns(["time"]).to_pydict()
        torch.save({"weights": result.state_dict(), "history": history}, folder / f"{name}.pt")
