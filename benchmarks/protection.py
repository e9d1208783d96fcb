"""What checks and copies in memory cost, every tenth step, on two workers of the 50M GPT.

    python -m benchmarks.protection

Each is one run, which checks or copies every third step. The step that carries the work is set
against the mean of the plain steps before and after it, and a tenth of the excess is the cost over
ten steps. Two steps of a run without the setting give the first step's time and the memory to
compare with. It exits with 1 if a median in wall time is over its target.
"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import nn

from benchmarks.compare.experiments import GPT_50M
from benchmarks.compare.programs.run_elastic import Workload, configuration
from benchmarks.compare.trial import Trial
from benchmarks.compare.workloads import NETWORKS
from elastic import Callback, ElasticTrainer
from elastic.ray_backend.connect import embedded_ray

MICRO_BATCHES = 16
"""Of each worker."""
EVERY = 3
SCALED_TO = 10


@dataclass(frozen=True)
class Protection:
    setting: str
    shard: int
    lag: int
    """The work that is due at a step falls into the one this much later."""
    warm_up: int
    """The pairs that still touch new memory. Two sets of copies take turns, and the set of step 0
    has no optimizer state."""
    target: float


PROTECTIONS = {
    "check": Protection("faults.verify_every_steps", shard=1, lag=0, warm_up=0, target=1.015),
    "copy": Protection("checkpoint.memory_every_steps", shard=2, lag=1, warm_up=2, target=1.03),
}


@dataclass(frozen=True)
class Reading:
    """One worker's clocks and memory, at the end of a step. Step 0 ends as the first begins."""

    step: int
    wall_s: float
    cpu_s: float
    """Of all its threads."""
    resident_mib: float


class Metered(Workload):
    """Each worker appends its readings to a file of its own."""

    def loss(self, model: nn.Module, batch: list[torch.Tensor]) -> torch.Tensor:
        if self.progress.step == 1 and not self._file().exists():
            self._read(step=0)
        return super().loss(model, batch)

    def after_update(self, model: nn.Module) -> None:
        self._read(self.progress.step)

    def _read(self, step: int) -> None:
        if self.progress.rehearsal:
            return
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        mib = pages * os.sysconf("SC_PAGE_SIZE") / 2**20
        reading = Reading(step, time.monotonic(), time.process_time(), mib)
        with self._file().open("a") as file:
            print(json.dumps(asdict(reading)), file=file)

    def _file(self) -> Path:
        return self.trial.path(f"readings-{os.getpid()}")


class Deadline(Callback):
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def on_step(self, record: dict[str, Any]) -> None:
        if time.monotonic() > self._end:
            self.trainer.stop()


def measure(trial: Trial, seconds: float) -> list[list[Reading]]:
    """Each worker's readings, from a run that is stopped after `seconds`."""
    with tempfile.TemporaryDirectory() as folder:
        trial = replace(trial, folder=folder)
        config = configuration(trial)
        config["checkpoint"]["every_s"] = None
        result = ElasticTrainer(Metered(trial), config, [Deadline(seconds)]).fit()
        for event in result.events:
            if event.kind in ("warning", "death", "eviction", "rollback", "dispute", "rebalance"):
                print(f"  {event.kind} at step {event.step}: {event.message}")
        verifies = "faults.verify_every_steps" in trial.settings
        if verifies and "verified" not in result.history.column_names:
            raise SystemExit("No step was checked, so there is nothing to measure.")
        files = [file.read_text().splitlines() for file in Path(folder).glob("readings-*")]
    return [[Reading(**json.loads(line)) for line in lines] for lines in files]


def durations(workers: list[list[Reading]], clock: str) -> dict[int, float]:
    """Seconds by step, as the mean of the workers."""
    ends = [
        (readings[0].step, statistics.fmean(getattr(each, clock) for each in readings))
        for readings in zip(*workers, strict=True)
    ]
    return {step: end - start for (_, start), (step, end) in pairwise(ends)}


def ratios(seconds: dict[int, float], lag: int) -> list[float]:
    """Of each step that carries the work, to the mean of its two neighbours."""
    return [
        seconds[step] / statistics.fmean([seconds[step - 1], seconds[step + 1]])
        for step in range(EVERY + lag, max(seconds), EVERY)
    ]


def over_ten_steps(ratio: float) -> float:
    return 1 + (ratio - 1) / SCALED_TO


def _spread(values: list[float], digits: int) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(name: str, workers: list[list[Reading]], without: list[list[Reading]]) -> bool:
    """Print the figures, and return whether they meet the target. `without` lacks the setting."""
    protection = PROTECTIONS[name]
    if (steps := workers[0][-1].step) <= (protection.warm_up + 2) * EVERY + protection.lag:
        raise SystemExit(f"{steps} steps are too few to compare. Give more --seconds.")
    costs = {}
    for clock, label in (("wall_s", "wall time"), ("cpu_s", "CPU time")):
        seconds = durations(workers, clock)
        pairs = ratios(seconds, protection.lag)
        first = [seconds[1] / durations(without, clock)[1], *pairs[: protection.warm_up]]
        later = pairs[protection.warm_up :]
        plain = [each for step, each in seconds.items() if step % EVERY != protection.lag]
        costs[clock] = [over_ten_steps(ratio) for ratio in later]
        print(
            f"{name}, {label}: a plain step takes {_spread(plain[1:], 2)} s. With a {name}: "
            f"{_spread(later, 3)} times that, in {len(later)} pairs; at first "
            f"{', '.join(f'{each:.3f}' for each in first)}. "
            f"Over ten steps: {_spread(costs[clock], 4)}"
        )
    before, after = (max(each[-1].resident_mib for each in run) for run in (without, workers))
    print(f"{name}, a worker's memory: {after:,.0f} MiB, against {before:,.0f} MiB without")
    return statistics.median(costs["wall_s"]) <= protection.target


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=PROTECTIONS)
    parser.add_argument("--workload", choices=NETWORKS, default=GPT_50M.workload)
    parser.add_argument("--seconds", type=float, default=300, help="of training, for each")
    arguments = parser.parse_args()
    batch = GPT_50M.workers * MICRO_BATCHES * GPT_50M.micro_batch
    trial = replace(GPT_50M, workload=arguments.workload, global_batch=batch)
    met = []
    with embedded_ray(trial.workers):
        for name in [arguments.only] if arguments.only else PROTECTIONS:
            protection = PROTECTIONS[name]
            began = time.monotonic()
            settings = {"mesh.shard": protection.shard}
            without = measure(replace(trial, steps=2, settings=settings), math.inf)
            settings = settings | {protection.setting: EVERY}
            left_s = arguments.seconds - (time.monotonic() - began)
            met.append(report(name, measure(replace(trial, settings=settings), left_s), without))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
