"""The yardstick for a checkpoint's pause: a copy of the same state into the host's memory."""

import sys
import time

import torch

from benchmarks.compare.journal import Writer
from benchmarks.compare.programs.replica import Replica, pick_device
from benchmarks.compare.trial import Trial

COPIES = 7


def main(trial: Trial) -> None:
    replica = Replica(trial, pick_device(trial, 0))
    replica.train_step(1, rank=0, workers=1)  # the optimizer has no state before its first step
    state = list(replica.model.state_dict().values())
    state += [tensor for slots in replica.optimizer.state.values() for tensor in slots.values()]
    # Written once before the clock starts: page faults are not part of a copy.
    copies = [torch.zeros(t.shape, dtype=t.dtype, pin_memory=trial.gpu) for t in state]
    seconds = []
    for _ in range(COPIES):
        began = time.perf_counter()
        for copy, tensor in zip(copies, state, strict=True):
            copy.copy_(tensor, non_blocking=True)
        if trial.gpu:
            torch.cuda.synchronize()
        seconds.append(time.perf_counter() - began)
    Writer(trial).note("copies", seconds=seconds)


if __name__ == "__main__":
    main(Trial.load(sys.argv[1]))
