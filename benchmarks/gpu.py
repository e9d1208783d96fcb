"""Step time and peak memory on one GPU, as ratios to a plain PyTorch loop in the same run.

    python -m benchmarks.gpu [--cpu]

The model is GPT-2 124M in bf16, with 4 micro-batches of 8 x 1,024 tokens. Both sides run once with
torch's default kernels and once with strict ones. `--cpu` only rehearses, with a tiny model.
`make test-gpu` puts the same figures in its report.
"""

import argparse
import multiprocessing
import resource
import statistics
import tempfile
import time
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpt2 import GPT2, TINY
from elastic import ElasticTrainer, Loss
from elastic.config import TrainConfig, load_config
from elastic.data.batches import to_device
from elastic.ray_backend.connect import embedded_ray
from elastic.step.precision import autocast
from elastic.worker.in_process import as_a_worker

GLOBAL_BATCH = 32
MICRO_BATCH = 8
WARM_UP_STEPS = 3


class Figures(NamedTuple):
    step_s: float
    peak_mib: float

    def against(self, peer: "Figures") -> str:
        return (
            f"step {self.step_s * 1000:.1f} ms, {self.step_s / peer.step_s:.3f} of its peer's; "
            f"peak {self.peak_mib:.0f} MiB, {self.peak_mib / peer.peak_mib:.2f} of its peer's"
        )


def peak_mib(device: torch.device) -> float:
    """Peak memory: of torch's tensors on a GPU, or of the whole process on the CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


class MeasuredGPT(GPT2):
    def loss(self, model: Any, batch: torch.Tensor) -> Loss:
        return replace(super().loss(model, batch), metrics={"peak": peak_mib(batch.device)})


def workload(
    folder: Path, cuda: bool, strict: bool, shard: int = 1
) -> tuple[MeasuredGPT, dict[str, Any]]:
    """The Task and its config."""
    shares = torch.cuda.device_count() < shard
    config = {
        "run": {"storage_path": str(folder)},
        "train": {
            "steps": 40 if cuda and not shares else 8,
            "global_batch_size": GLOBAL_BATCH,
            "micro_batch_size": MICRO_BATCH,
            "precision": "bf16",
            "clip_norm": 1.0,
            "drop_last": True,
            "deterministic_kernels": strict,
        },
        "scaling": {"use_gpu": cuda, "gpus_per_worker": 1 / shard if shares else 1},
        "mesh": {"shard": shard},
    }
    return MeasuredGPT(**{} if cuda else TINY), config


def _median_step_s(ends: list[float]) -> float:
    return statistics.median(b - a for a, b in pairwise(ends[WARM_UP_STEPS - 1 :]))


def trainer(folder: Path, cuda: bool, strict: bool, shard: int = 1) -> Figures:
    result = ElasticTrainer(*workload(folder, cuda, strict, shard)).fit()
    return Figures(_median_step_s(result.history["time"].to_pylist()), result.metrics["peak"])


def plain_loop(folder: Path, cuda: bool, strict: bool) -> Figures:
    with multiprocessing.get_context("spawn").Pool(1) as pool:  # strict mode is process-wide
        return pool.apply(_plain_loop, (folder, cuda, strict))


def _plain_loop(folder: Path, cuda: bool, strict: bool) -> Figures:
    task, settings = workload(folder, cuda, strict)
    config = load_config(settings)
    with as_a_worker(config) as device:  # for the same kernels and threads
        return _train(task, config.train, device)


def _train(task: MeasuredGPT, train: TrainConfig, device: torch.device) -> Figures:
    model = task.model().to(device)
    data = task.dataset()
    ends = []
    optimizer = task.optimizer(model)
    for _ in range(train.steps):
        for indices in torch.randint(len(data), (GLOBAL_BATCH,)).split(MICRO_BATCH):
            batch = task.collate([data[index] for index in indices.tolist()])
            batch = to_device(batch, device)
            with autocast(train.precision, device):
                loss = task.loss(model, batch).value
            (loss * MICRO_BATCH / GLOBAL_BATCH).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip_norm)
        loss.item()  # as a loop that logs its loss does, and before the update, as the vote does
        ends.append(time.time())
        optimizer.step()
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
        ours = {}
        plain = {}
        for strict in (False, True):
            ours[strict] = trainer(folder, cuda, strict)
            plain[strict] = plain_loop(folder, cuda, strict)
            kernels = "Strict" if strict else "Default"
            print(f"{kernels} kernels, to a plain loop: {ours[strict].against(plain[strict])}")
        for side, figures in (("elastic", ours), ("a plain loop", plain)):
            print(
                f"Strict kernels to default ones, {side}: {figures[True].against(figures[False])}"
            )
        sharded = trainer(folder, cuda, True, shard=2)
        print(f"shard: 2, to one worker: {sharded.against(ours[True])}")


if __name__ == "__main__":
    main()
