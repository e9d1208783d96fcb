"""How long a resume and a join take after a thousand records, and after a million.

python -m benchmarks.catch_up [--repeats 5] [--kinds shards state_dict plain]

The workers are plain processes, forked warm as in the tests. Ray's and torch's start would add the
same seconds to both sides, and hide a difference.
"""

import argparse
import logging
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from elastic import Callback, Task
from elastic.data import Shards
from tests.support.faults import resize
from tests.support.local import LocalTrainer

RECORDS = 1_200_000
BATCH = 1000
POSITIONS = (1_000, 1_000_000)


class Plain(torch.utils.data.IterableDataset):
    at = 0

    def __iter__(self) -> Iterator[dict[str, int]]:
        while self.at < RECORDS:
            self.at += 1
            yield {"n": self.at}


class Resumable(Plain):
    def state_dict(self) -> dict[str, int]:
        return {"at": self.at}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.at = state["at"]


class Line(Task):
    def __init__(self, kind: str, folder: str) -> None:
        self.kind = kind
        self.folder = folder

    def model(self) -> torch.nn.Module:
        return torch.nn.Linear(1, 1)

    def optimizer(self, model: torch.nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), 0.01)

    def dataset(self) -> Any:
        if self.kind == "shards":
            return Shards(f"{self.folder}/data")
        return Resumable() if self.kind == "state_dict" else Plain()

    def eval_dataset(self) -> list[dict[str, int]]:
        return [{"n": 0}]  # training waits for the callbacks after an evaluation

    def loss(self, model: torch.nn.Module, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        return model(batch["n"][:, None] / RECORDS).square().mean()


class Resume(Callback):
    """Times the way to the first step."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.seconds = 0.0

    def on_step(self, record: dict[str, Any]) -> None:
        self.seconds = self.seconds or time.perf_counter() - self.began


class Join(Resume):
    """Times the way from asking for a second worker to its first step."""

    steps = 0

    def on_step(self, record: dict[str, Any]) -> None:
        self.steps += 1
        if self.steps == 1:
            resize(1)(self.trainer)
        elif self.steps == 2:
            self.began = time.perf_counter()
            resize(2)(self.trainer)
        else:
            assert record["workers"] == 2
            super().on_step(record)


def config(folder: str, name: str, steps: int, most: int, **train: int) -> dict[str, Any]:
    return {
        "run": {"name": name, "storage_path": f"{folder}/runs"},
        "train": {"steps": steps, "global_batch_size": BATCH, "micro_batch_size": BATCH // 2}
        | train,
        "scaling": {"min_workers": 1, "max_workers": most},
    }


def trial(task: Line, position: int) -> list[float]:
    """Seconds for a resume on an empty cache, and for a join on the same node."""
    runs = Path(task.folder, "runs")
    shutil.rmtree(runs / "trial", ignore_errors=True)
    shutil.copytree(runs / f"{task.kind}-{position}", runs / "trial")
    seconds = []
    for most in (1, 2):
        shutil.rmtree(os.environ["ELASTIC_CACHE_DIR"], ignore_errors=True)
        clock = Join() if most == 2 else Resume()
        steps = position // BATCH + (1 if most == 1 else 4)
        settings = config(task.folder, "trial", steps, most, eval_every_steps=1)
        LocalTrainer(task, settings, [clock]).fit()
        seconds.append(clock.seconds)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--kinds", nargs="+", default=["shards", "state_dict", "plain"])
    args = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["ELASTIC_CACHE_DIR"] = f"{folder}/cache"
        os.mkdir(f"{folder}/data")
        for first in range(0, RECORDS, 100_000):
            table = pa.table({"n": range(first, first + 100_000)})
            pq.write_table(table, f"{folder}/data/{first:07d}.parquet", row_group_size=5000)
        for kind in args.kinds:
            task = Line(kind, folder)
            for position in POSITIONS:
                LocalTrainer(task, config(folder, f"{kind}-{position}", position // BATCH, 1)).fit()
            rounds = [[trial(task, at) for at in POSITIONS] for _ in range(args.repeats)]
            for column, name in enumerate(["resume", "join"]):
                early, late = (statistics.median(r[at][column] for r in rounds) for at in (0, 1))
                print(f"{kind}, {name}: {early:.2f} s, then {late:.2f} s: {late / early:.2f}x")


if __name__ == "__main__":
    main()
