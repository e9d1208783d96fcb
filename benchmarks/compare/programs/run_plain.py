"""A plain PyTorch loop in one process."""

import sys

from benchmarks.compare.programs.replica import Replica, pick_device
from benchmarks.compare.trial import Trial


def main(trial: Trial) -> None:
    replica = Replica(trial, pick_device(trial, 0))
    for step in range(1, trial.steps + 1):
        replica.train_step(step, rank=0, workers=1)


if __name__ == "__main__":
    main(Trial.load(sys.argv[1]))
