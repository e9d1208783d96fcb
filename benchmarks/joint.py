"""What a JointTask costs beside an ordinary Task: a step's time, and its activation memory.

    python -m benchmarks.joint

Both train the same two transformer towers on 16 micro-batches. The ordinary Task takes the same
loss within each micro-batch. Beside them stands what a second forward pass costs in plain
PyTorch. It exits with 1 if a ratio is over its target.
"""

import contextlib
import json
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from elastic import ElasticTrainer, JointTask, Task
from elastic.config import load_config
from elastic.ray_backend.connect import embedded_ray
from elastic.worker.solo import open_solo

MICRO_BATCHES = 16
MICRO_BATCH = 16
TOKENS = 32
WIDTH = 128
STEPS = 24
WARM_UP = 3
TARGETS = {"time": 1.4, "memory": 1.2}


class Towers(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.towers = nn.ModuleList(_tower(dropout) for _ in range(2))
        self.log_temperature = nn.Parameter(torch.tensor(-2.0))

    def forward(self, queries: torch.Tensor, keys: torch.Tensor) -> dict[str, torch.Tensor]:
        pairs = zip(("queries", "keys"), self.towers, (queries, keys), strict=True)
        return {name: F.normalize(tower(tokens).mean(1)) for name, tower, tokens in pairs}


def _tower(dropout: float) -> nn.Module:
    sizes = (WIDTH, 4, 4 * WIDTH, dropout)
    layers = [nn.TransformerEncoderLayer(*sizes, batch_first=True) for _ in range(2)]
    return nn.Sequential(nn.Embedding(1000, WIDTH), *layers)


def contrastive(model: Any, embeddings: dict[str, torch.Tensor]) -> torch.Tensor:
    scores = embeddings["queries"] @ embeddings["keys"].T / model.log_temperature.exp()
    return F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class Ordinary(Task):
    def __init__(self, dropout: float, turns: Path | None = None) -> None:
        self.dropout = dropout
        self.turns = turns

    def model(self) -> nn.Module:
        return Towers(self.dropout)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr=1e-4)

    def dataset(self) -> TensorDataset:
        return TensorDataset(*torch.randint(1000, (2, 4096, TOKENS)))

    def loss(self, model: nn.Module, batch: Any) -> Any:
        return contrastive(model, model(*batch))

    def after_update(self, model: nn.Module) -> None:
        """Mark this step's end with a file, and wait for the end of the other run's next step."""
        if self.turns is None or self.progress.rehearsal:
            return
        turn = 2 * self.progress.step + (not isinstance(self, JointTask))
        with contextlib.suppress(FileExistsError):
            (self.turns / str(turn)).touch(exist_ok=False)
        while turn <= 2 * STEPS and not (self.turns / str(turn + 1)).exists():
            time.sleep(0.005)  # faults.hang_timeout_s ends it, should the other run fail


class Joint(JointTask, Ordinary):
    def embed(self, model: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        return model(*batch)

    def joint_loss(self, model: nn.Module, embeddings: Any) -> torch.Tensor:
        return contrastive(model, embeddings)


def train(micro_batch: int = MICRO_BATCH) -> dict[str, int]:
    batch = MICRO_BATCHES * MICRO_BATCH
    return {"steps": STEPS, "global_batch_size": batch, "micro_batch_size": micro_batch}


def step_ratios(dropout: float, workers: int, folder: str) -> list[float]:
    """Of two live runs that take turns step by step, since a shared machine's speed drifts."""
    turns = Path(tempfile.mkdtemp(dir=folder))
    scaling = {"min_workers": workers, "max_workers": workers, "use_gpu": False}
    config = {"run": {"storage_path": folder}, "train": train(), "scaling": scaling}
    with ThreadPoolExecutor() as pool:
        trainers = [ElasticTrainer(kind(dropout, turns), config) for kind in (Joint, Ordinary)]
        for fit in [pool.submit(trainer.fit) for trainer in trainers]:
            fit.result()
    ends = [(turns / str(turn)).stat().st_mtime for turn in range(2 * WARM_UP + 1, 2 * STEPS + 2)]
    seconds = [end - start for start, end in pairwise(ends)]
    return [joint / ordinary for joint, ordinary in zip(seconds[::2], seconds[1::2], strict=True)]


def plain_ratio(dropout: float) -> float:
    """Two forward passes and a backward one, against one of each, on one thread."""
    torch.set_num_threads(1)
    model, batch = Towers(dropout), torch.randint(1000, (2, MICRO_BATCH, TOKENS))
    ratios = []
    for _ in range(2 * STEPS):
        start = time.perf_counter()
        with torch.no_grad():
            model(*batch)
        embedded = time.perf_counter()
        contrastive(model, model(*batch)).backward()
        end = time.perf_counter()
        ratios.append((end - start) / (end - embedded))
    return statistics.median(ratios)


def activation_bytes(task: Task, folder: str, micro_batch: int = MICRO_BATCH) -> int:
    """The most that torch's allocator holds during a step, beyond what it held before."""
    trace = Path(folder, "trace.json")
    config = load_config({"train": train(micro_batch), "scaling": {"use_gpu": False}})
    with open_solo(task, config) as solo:
        solo.step()  # makes the optimizer's state
        with torch.profiler.profile(profile_memory=True) as profile:
            solo.step()
    profile.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    return max(each["args"]["Total Allocated"] for each in events if each["name"] == "[memory]")


def main() -> int:
    ratios: dict[str, list[float]] = {"time": [], "memory": []}
    with tempfile.TemporaryDirectory() as folder:
        for dropout in (0.0, 0.1):
            joint, ordinary = (
                activation_bytes(kind(dropout), folder) for kind in (Joint, Ordinary)
            )
            whole = activation_bytes(Ordinary(dropout), folder, MICRO_BATCHES * MICRO_BATCH)
            ratios["memory"].append(joint / ordinary)
            print(
                f"Dropout {dropout}: {joint >> 10} KiB against {ordinary >> 10}: "
                f"{joint / ordinary:.2f}. The whole batch in one pass: {whole / ordinary:.1f}"
            )
            print(f"Dropout {dropout}, plain PyTorch's passes: {plain_ratio(dropout):.2f}")
        with embedded_ray(4):
            for dropout, workers in [(0.0, 1), (0.0, 2), (0.1, 1), (0.1, 2)]:
                low, median, high = statistics.quantiles(step_ratios(dropout, workers, folder))
                ratios["time"].append(median)
                print(
                    f"Dropout {dropout}, {workers} workers: {median:.2f} ({low:.2f} to {high:.2f})"
                )
    return int(any(max(ratios[name]) > target for name, target in TARGETS.items()))


if __name__ == "__main__":
    sys.exit(main())
