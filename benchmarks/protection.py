"""What checks and copies in memory cost, every tenth step, on two workers of the 50M GPT.

    python -m benchmarks.protection

Each is one run, which checks or copies every second step. The step that carries the work is set
against the mean of the plain steps before and after it, and a tenth of the excess is the cost over
ten steps. One step of a run without the setting gives the first step's time and the memory to
compare with. It exits with 1 if a median in wall time is over its target.

A sharded step of 16 micro-batches is too long for many pairs. So copies are measured beside
shorter steps, and the seconds that they add are also set against a plain step of 16.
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
"""Of each worker. The targets are for this many."""
EVERY = 2
SCALED_TO = 10
FIRST_USUAL = 3
"""The steps before it are slow with or without the setting."""


@dataclass(frozen=True)
class Protection:
    setting: str
    shard: int
    micro_batches: int
    lag: int
    """The work that is due at a step falls into the one this much later."""
    warm_up: int
    """The pairs that still touch new memory. Two sets of copies take turns, and the set of step 0
    has no optimizer state."""
    target: float


PROTECTIONS = {
    "check": Protection(
        "faults.verify_every_steps", shard=1, micro_batches=16, lag=0, warm_up=0, target=1.015
    ),
    "copy": Protection(
        "checkpoint.memory_every_steps", shard=2, micro_batches=2, lag=1, warm_up=2, target=1.03
    ),
}


@dataclass(frozen=True)
class Reading:
    """One worker's clocks and memory, at the end of a step. Step 0 ends as the first begins."""

    step: int
    wall_s: float
    cpu_s: float
    """Of all its threads."""
    resident_mib: float


Readings = list[list[Reading]]
"""By worker, and then by step."""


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


def measure(trial: Trial, seconds: float = math.inf) -> Readings:
    """The readings of a run that is stopped after `seconds`."""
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


def durations(workers: Readings, clock: str) -> dict[int, float]:
    """Seconds by step, as the mean of the workers."""
    ends = [
        (readings[0].step, statistics.fmean(getattr(each, clock) for each in readings))
        for readings in zip(*workers, strict=True)
    ]
    return {step: end - start for (_, start), (step, end) in pairwise(ends)}


def pairs(seconds: dict[int, float], lag: int) -> list[tuple[float, float]]:
    """The seconds of each step that carries the work, and the mean of its two neighbours'."""
    found = []
    for step in range(FIRST_USUAL, max(seconds)):
        if step % EVERY == lag:
            around = [seconds[each] for each in (step - 1, step + 1) if each >= FIRST_USUAL]
            found.append((seconds[step], statistics.fmean(around)))
    return found


def over_ten_steps(extra_s: float, plain_s: float) -> float:
    return 1 + extra_s / (SCALED_TO * plain_s)


def _spread(values: list[float], digits: int) -> str:
    low, median, high = statistics.quantiles(values, method="inclusive")
    return f"{median:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def report(name: str, workers: Readings, without: Readings, longer: Readings | None) -> bool:
    """Print the figures, and return whether they meet the target.

    `without` lacks the setting. So does `longer`, which has 16 micro-batches if the others do not.
    """
    protection = PROTECTIONS[name]
    medians = {}
    for clock, label in (("wall_s", "wall time"), ("cpu_s", "CPU time")):
        seconds = durations(workers, clock)
        every_pair = pairs(seconds, protection.lag)
        first = [(seconds[1], durations(without, clock)[1]), *every_pair[: protection.warm_up]]
        later = every_pair[protection.warm_up :]
        if len(later) < 2:
            raise SystemExit(f"{len(seconds)} steps are too few to compare. Give more --seconds.")
        extras = [own - plain for own, plain in later]
        costs = [over_ten_steps(own - plain, plain) for own, plain in later]
        print(f"{name}, {label}, {len(later)} pairs")
        print(f"  a plain step: {_spread([plain for _, plain in later], 2)} s")
        print(f"  a {name} adds: {_spread(extras, 2)} s")
        print(f"  that step: {_spread([own / plain for own, plain in later], 3)}")
        print(f"  at first: {', '.join(f'{own / plain:.3f}' for own, plain in first)}")
        print(f"  ten steps: {_spread(costs, 4)}")
        if longer:
            plain_s = durations(longer, clock)[FIRST_USUAL]
            costs = [over_ten_steps(extra_s, plain_s) for extra_s in extras]
            print(f"  ten steps of {MICRO_BATCHES} ({plain_s:.1f} s each): {_spread(costs, 4)}")
        medians[clock] = statistics.median(costs)
    before, after = (max(each[-1].resident_mib for each in run) for run in (without, workers))
    print(f"{name}, a worker's memory: {after:,.0f} MiB, against {before:,.0f} MiB without")
    return medians["wall_s"] <= protection.target


def compare(name: str, workload: str, micro_batches: int, seconds: float) -> bool:
    protection = PROTECTIONS[name]
    end = time.monotonic() + seconds
    print(f"{name}: {workload}, {micro_batches} micro-batches a worker", flush=True)

    def trial(each: int, **changes: Any) -> Trial:
        batch = GPT_50M.workers * each * GPT_50M.micro_batch
        return replace(GPT_50M, workload=workload, global_batch=batch, **changes)

    plain = {"mesh.shard": protection.shard}
    without = measure(trial(micro_batches, steps=1, settings=plain))
    longer = None
    if micro_batches != MICRO_BATCHES:
        longer = measure(trial(MICRO_BATCHES, steps=FIRST_USUAL, settings=plain))
    protected = trial(micro_batches, settings=plain | {protection.setting: EVERY})
    return report(name, measure(protected, end - time.monotonic()), without, longer)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", choices=PROTECTIONS)
    parser.add_argument("--workload", choices=NETWORKS, default=GPT_50M.workload)
    parser.add_argument("--micro-batches", type=int, help="a worker's; 16 for checks, 2 for copies")
    parser.add_argument("--seconds", type=float, default=310, help="for each of the two")
    given = parser.parse_args()
    met = []
    with embedded_ray(GPT_50M.workers):
        for name in [given.only] if given.only else PROTECTIONS:
            micro_batches = given.micro_batches or PROTECTIONS[name].micro_batches
            met.append(compare(name, given.workload, micro_batches, given.seconds))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
