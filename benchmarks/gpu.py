"""Step time and peak memory on one GPU, as ratios to a plain PyTorch loop in the same run.

    python -m benchmarks.gpu [--cpu]

The model is TextGPT with a context of 512 in bf16. `--cpu` only rehearses, with a tiny one.
`make test-gpu` puts the same figures in its report.
"""

import argparse
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from elastic import ElasticTrainer, Loss
from elastic.commands.demo_runs import write_text
from elastic.ray_backend.connect import embedded_ray
from elastic.recipes import TextGPT
from elastic.step.precision import autocast
from elastic.task import Progress, set_progress

GLOBAL_BATCH = 32
MICRO_BATCH = 8
WARM_UP_STEPS = 3


class Figures(NamedTuple):
    step_s: float
    peak_mib: float

    def against(self, peer: "Figures") -> str:
        return (
            f"step {self.step_s * 1000:.1f} ms, {self.step_s / peer.step_s:.2f} of its peer's; "
            f"peak {self.peak_mib:.0f} MiB, {self.peak_mib / peer.peak_mib:.2f} of its peer's"
        )


def peak_mib(device: torch.device) -> float:
    """Peak memory: of torch's tensors on a GPU, or of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


class MeasuredGPT(TextGPT):
    def loss(self, model: Any, batch: torch.Tensor) -> Loss:
        return replace(super().loss(model, batch), metrics={"peak": peak_mib(batch.device)})


def workload(folder: Path, cuda: bool) -> tuple[MeasuredGPT, dict[str, Any]]:
    size = {"layers": 12, "width": 768, "heads": 12, "context": 512} if cuda else {}
    train = {
        "steps": 24 if cuda else 6,
        "global_batch_size": GLOBAL_BATCH,
        "micro_batch_size": MICRO_BATCH,
        "precision": "bf16",
        "clip_norm": 1.0,
        "drop_last": True,
    }
    return MeasuredGPT(write_text(folder), lr=3e-4, eval_fraction=0, **size), train


def _median_step_s(ends: list[float]) -> float:
    return statistics.median(b - a for a, b in pairwise(ends[WARM_UP_STEPS - 1 :]))


def trainer(folder: Path, cuda: bool, strict: bool, shard: int = 1) -> Figures:
    task, train = workload(folder, cuda)
    shares = torch.cuda.device_count() < shard
    config = {
        "run": {"storage_path": str(folder)},
        "train": train | {"deterministic_kernels": strict},
        "scaling": {"use_gpu": cuda, "gpus_per_worker": 1 / shard if shares else 1},
        "mesh": {"shard": shard},
    }
    result = ElasticTrainer(task, config).fit()
    return Figures(_median_step_s(result.history["time"].to_pylist()), result.metrics["peak"])


def plain_loop(folder: Path, cuda: bool, strict: bool) -> Figures:
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # strict mode is process-wide
        return pool.apply(_plain_loop, (folder, cuda, strict))


def _plain_loop(folder: Path, cuda: bool, strict: bool) -> Figures:
    if strict:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False
    torch.set_num_threads(1)
    device = torch.device("cuda" if cuda else "cpu")
    task, train = workload(folder, cuda)
    set_progress(task, Progress(0, 0, train["steps"], True))
    model = task.model().to(device)
    data = task.dataset()
    ends = []
    optimizer = task.optimizer(model)
    scheduler = task.scheduler(optimizer)
    for _ in range(train["steps"]):
        for indices in torch.randint(len(data), (GLOBAL_BATCH,)).split(MICRO_BATCH):
            batch = task.collate([data[index] for index in indices.tolist()])
            batch = (batch.pin_memory() if cuda else batch).to(device, non_blocking=True)
            with autocast(train["precision"], device):
                loss = task.loss(model, batch).value
            (loss * MICRO_BATCH / GLOBAL_BATCH).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train["clip_norm"])
        loss.item()  # as a loop that logs its loss does, and before the update, as the vote does
        ends.append(time.time())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return Figures(_median_step_s(ends), peak_mib(device))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU")
    cuda = not parser.parse_args().cpu
    if cuda and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device; --cpu rehearses without one")
    with embedded_ray(4), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for strict in (False, True):
            ours = trainer(folder, cuda, strict)
            plain = plain_loop(folder, cuda, strict)
            kernels = "Strict" if strict else "Default"
            print(f"{kernels} kernels, to a plain loop: {ours.against(plain)}")
        print(f"shard: 2, to one worker: {trainer(folder, cuda, True, shard=2).against(ours)}")


if __name__ == "__main__":
    main()
