"""What it costs that shard ranks agree on a block before each of FSDP2's collectives.

    python -m benchmarks.lockstep

Both sides take turns in one run of `mesh.shard: 2`: in every other step, the agreement is left out.
"""

import statistics
import tempfile

import torch
from torch import nn

from elastic import ElasticTrainer, Task
from elastic.ray_backend.connect import embedded_ray

BLOCKS = 8
STEPS = 60
WARM_UP = 10


class Blocks(Task):
    def __init__(self, width: int) -> None:
        self.width = width

    def setup(self, device: torch.device) -> None:
        from elastic.step.lockstep import Lockstep

        agree = Lockstep._await
        Lockstep._await = lambda *args: agree(*args) if self.progress.step % 2 else None

    def model(self) -> nn.Module:
        sizes = (self.width, 2, 4 * self.width)
        return nn.Sequential(
            *(nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in range(BLOCKS))
        )

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters())

    def dataset(self) -> torch.Tensor:
        return torch.randn(64, 64, self.width)

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return model(batch).square().mean()


def measure(width: int, folder: str) -> list[float]:
    """A step's median seconds with the agreement, and without."""
    train = {"steps": STEPS, "global_batch_size": 8, "micro_batch_size": 4}
    config = {"run": {"storage_path": folder}, "train": train, "mesh": {"shard": 2}}
    ends = ElasticTrainer(Blocks(width), config).fit().history["time"].to_pylist()
    seconds = {step: ends[step - 1] - ends[step - 2] for step in range(WARM_UP, STEPS + 1)}
    return [statistics.median(s for i, s in seconds.items() if i % 2 == odd) for odd in (1, 0)]


if __name__ == "__main__":
    with embedded_ray(2), tempfile.TemporaryDirectory() as runs:
        for width in (32, 256):
            agreed, bare = measure(width, runs)
            print(f"Width {width}: {agreed:.3f} s against {bare:.3f} s: {agreed / bare:.2f}")
