"""A worker's training state with `mesh.shard: 4`, against the unsharded one.

    python -m benchmarks.shard_memory

The state is every tensor alive in the worker after an update: weights, gradient buffers and
optimizer state. Each worker computes one micro-batch a step, so it has one gradient buffer.
"""

import gc
import tempfile
from typing import Any

import psutil
import torch
from torch import nn

from elastic import ElasticTrainer, Loss, Task
from elastic.ray_backend.connect import embedded_ray

WIDTH = 1024
LAYERS = 48
SHARDS = 4


def live_tensor_bytes() -> int:
    gc.unfreeze()  # else the model and its buffers are not listed
    gc.collect()
    plain = (
        o for o in gc.get_objects() if type(o) in (torch.Tensor, nn.Parameter) and not o.is_meta
    )
    storages = (tensor.untyped_storage() for tensor in plain)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


class Deep(Task):
    def setup(self, device: torch.device) -> None:
        self.figures = {"state": 0.0, "resident": 0.0}

    def model(self) -> nn.Module:
        with torch.device("meta"):
            return nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters())

    def dataset(self) -> torch.Tensor:
        return torch.randn(16, WIDTH)

    def loss(self, model: nn.Module, batch: torch.Tensor) -> Loss:
        return Loss(model(batch).square().mean(), metrics=self.figures)

    def after_update(self, model: nn.Module) -> None:
        resident = psutil.Process().memory_info().rss
        self.figures = {"state": live_tensor_bytes() / 2**20, "resident": resident / 2**20}


def measure(shard: int, folder: str) -> dict[str, Any]:
    train = {"steps": 3, "global_batch_size": 4 * shard, "micro_batch_size": 4}
    config = {"run": {"storage_path": folder}, "train": train, "mesh": {"shard": shard}}
    return ElasticTrainer(Deep(), config).fit().metrics


if __name__ == "__main__":
    with embedded_ray(SHARDS), tempfile.TemporaryDirectory() as runs:
        whole = measure(1, runs)
        sharded = measure(SHARDS, runs)
    for key, name in (("state", "Training state"), ("resident", "Whole process")):
        ratio = sharded[key] / whole[key]
        print(
            f"{name}: {sharded[key]:.0f} MiB sharded, {whole[key]:.0f} MiB unsharded: {ratio:.2f}"
        )
