"""A DDP worker under torchrun. With checkpoints it is a worker of torchrun elastic."""

import os
import sys
from datetime import timedelta

import torch.distributed as dist

from benchmarks.compare.programs.replica import Replica, pick_device
from benchmarks.compare.trial import Trial


def main(trial: Trial, first_device: int) -> None:
    replica = Replica(trial, pick_device(trial, first_device + int(os.environ["LOCAL_RANK"])))
    checkpoint = trial.path("checkpoint.pt")
    partial = trial.path("checkpoint.partial")
    done = replica.restore(str(checkpoint)) if checkpoint.exists() else 0

    timeout = timedelta(seconds=trial.collective_timeout_s)
    dist.init_process_group("nccl" if trial.gpu else "gloo", timeout=timeout)
    rank = dist.get_rank()
    workers = dist.get_world_size()
    replica.wrap_in_ddp()
    for step in range(done + 1, trial.steps + 1):
        replica.train_step(step, rank, workers)
        if rank == 0 and replica.checkpoint_due(step):
            replica.save(str(partial), step)
            partial.replace(checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Trial.load(sys.argv[1]), int(os.environ.get("COMPARE_SLOT", "0")))
