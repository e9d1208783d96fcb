"""The training step that all the peers share, so that they differ only in how they reduce."""

import time
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import default_collate

from benchmarks.compare import workloads
from benchmarks.compare.journal import Writer
from benchmarks.compare.trial import CLIP_NORM, THREADS, Trial


def pick_device(trial: Trial, index: int) -> torch.device:
    if not trial.gpu:
        return torch.device("cpu")
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def share(micro_batches: int, rank: int, workers: int) -> range:
    """The micro-batches of a step that fall to this rank. Shares differ by at most one."""
    return range(rank * micro_batches // workers, (rank + 1) * micro_batches // workers)


class Replica:
    def __init__(self, trial: Trial, device: torch.device) -> None:
        torch.set_num_threads(THREADS)
        self.trial = trial
        self.device = device
        self.model = workloads.build_model(trial).to(device)
        self.wrapped: nn.Module = self.model
        self.optimizer = workloads.build_optimizer(self.model)
        self._parameters = list(self.model.parameters())
        self._samples = workloads.Samples(trial)
        self._journal = Writer(trial)

    def wrap_in_ddp(self) -> None:
        self.wrapped = DistributedDataParallel(
            self.model,
            gradient_as_bucket_view=True,
            bucket_cap_mb=self.trial.bucket_mb,
        )

    def backward(self, step: int, rank: int, workers: int) -> None:
        """Add up the gradient of this rank's part of the step's batch."""
        size = self.trial.micro_batch
        count = self.trial.micro_batches
        first = (step - 1) * self.trial.global_batch
        starts = [first + index * size for index in share(count, rank, workers)]
        # The reduction takes the mean of the workers, whose shares may differ.
        divisor = count / workers
        no_sync = getattr(self.wrapped, "no_sync", nullcontext)
        for start in starts:
            workloads.note_pass(self.trial, step)
            batch = default_collate([self._samples[index] for index in range(start, start + size)])
            with nullcontext() if start == starts[-1] else no_sync():
                loss = self.wrapped(*(part.to(self.device, non_blocking=True) for part in batch))
                (loss if divisor == 1 else loss / divisor).backward()

    def update(self) -> None:
        nn.utils.clip_grad_norm_(self._parameters, CLIP_NORM, foreach=True)
        self.optimizer.step()

    def record(self, step: int, rank: int, workers: int) -> None:
        # No wait for a GPU: that would cost a peer its run-ahead, and the queue is bounded, so
        # in a steady state the gaps are still the device's.
        if rank == 0:
            self._journal.step(step, time.time(), workers)
            if step == self.trial.steps:
                self._journal.note("final", **workloads.summary(self.model.state_dict()))

    def train_step(self, step: int, rank: int, workers: int) -> None:
        # Under DDP the gradients are views of its buckets, and are best left there.
        self.optimizer.zero_grad(set_to_none=self.wrapped is self.model)
        self.backward(step, rank, workers)
        self.update()
        self.record(step, rank, workers)

    def checkpoint_due(self, step: int) -> bool:
        every = self.trial.checkpoint_every
        return every is not None and step % every == 0

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def load(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])

    def save(self, path: str, step: int) -> None:
        torch.save({**self.state(), "step": step}, path)

    def restore(self, path: str) -> int:
        """Load a checkpoint, and return its step."""
        state = torch.load(path, map_location="cpu")
        self.load(state)
        return state["step"]
