"""What a silent node costs, and whether a busy or paused one is ever taken for it.

    python -m benchmarks.silent_node stall --rounds 10
    python -m benchmarks.silent_node load --minutes 60 --busy 30

Both run on Ray nodes in network namespaces, with default `faults` and a Task that mostly sleeps.
`stall` drops all packets of one node after another. A stall is the longest gap between two steps,
less the usual one. `load` drops none: it starts busy processes, pauses a worker now and then, and
counts evictions. Run it as root, behind `unshare --net --pid --mount-proc --kill-child`.
"""

import argparse
import contextlib
import itertools
import os
import pickle
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray

from elastic import Callback, ElasticTrainer, Event
from elastic.ray_backend.launches import RayLaunch
from tests.support.faults import members, settled, until
from tests.support.network import Network
from tests.support.tasks import Slow

NODES = 3
PAUSE_EVERY_S = 30.0


class Observer(Callback):
    """Notes when each step is published, and runs `experiment` on a thread beside the training."""

    def __init__(self, experiment: Callable[["Observer"], None]) -> None:
        self.times: list[float] = []
        self.losses: list[Event] = []
        self.outcome: Future[None] | None = None
        self._experiment = experiment

    def on_step(self, record: dict[str, Any]) -> None:
        self.times.append(time.monotonic())
        if self.outcome is None:
            self.outcome = ThreadPoolExecutor(1).submit(self._run)

    def on_event(self, event: Event) -> None:
        if event.kind in ("eviction", "death", "rollback", "coordinator"):
            self.losses.append(event)
            print(f"{event.kind}: {event.message}", flush=True)

    def _run(self) -> None:
        try:
            settled(NODES)(self.trainer)
            self._experiment(self)
        finally:
            self.trainer.stop()

    def await_steps(self, count: int) -> None:
        goal = len(self.times) + count
        until(lambda: len(self.times) >= goal, "steps")


def measure_stalls(network: Network, observer: Observer, rounds: int) -> None:
    stalls = []
    for number in range(rounds):
        observer.await_steps(10)
        time.sleep(random.random())  # anywhere between two heartbeats
        rank = -(number % 2)  # the first member hosts the store, and sends the records
        victim = members(observer.trainer)[rank]
        first = len(observer.times) - 8
        network.silence(victim.address)
        until(lambda: len(observer.losses) > len(stalls), "the eviction")
        observer.await_steps(4)
        gaps = [b - a for a, b in itertools.pairwise(observer.times[first:])]
        stalls.append(max(gaps) - statistics.median(gaps))
        began = time.monotonic()
        network.restore(victim.address)
        settled(NODES)(observer.trainer)
        print(
            f"rank {rank % NODES}: a stall of {stalls[-1]:.2f} s, in steps of "
            f"{statistics.median(gaps):.2f} s. Full again {time.monotonic() - began:.0f} s after "
            "the node came back",
            flush=True,
        )
    print(f"median {statistics.median(stalls):.2f} s, longest {max(stalls):.2f} s")


def endure_load(network: Network, observer: Observer, options: argparse.Namespace) -> None:
    lower_priority(options.nice)
    spin = [sys.executable, "-S", "-c", "while True: pass"]
    began = time.monotonic()
    loads = []
    with contextlib.ExitStack() as cleanup:
        for _ in range(options.busy):
            cleanup.callback(subprocess.Popen(spin).kill)
        while (left_s := began + 60 * options.minutes - time.monotonic()) > 0:
            time.sleep(min(PAUSE_EVERY_S, left_s))
            pause(network.workers(random.choice(list(network.nodes))), random.uniform(2, 6))
            loads.append(os.getloadavg()[0])
            print(
                f"{(time.monotonic() - began) / 60:.1f} min: load {loads[-1]:.1f}, "
                f"{len(observer.times)} steps, {len(loads)} pauses, {count_pings()} pings, "
                f"{len(observer.losses)} losses",
                flush=True,
            )
    evictions = sum(event.kind == "eviction" for event in observer.losses)
    print(f"{evictions} evictions, at a mean load of {statistics.mean(loads):.1f}", flush=True)


def lower_priority(nice: int) -> None:
    """For each thread of the cluster, and so for those that they start."""
    own = psutil.Process()
    for process in [own, *own.children(recursive=True)] if nice else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            for thread in process.threads():
                with contextlib.suppress(ProcessLookupError):
                    os.setpriority(os.PRIO_PROCESS, thread.id, nice)


def pause(processes: list[psutil.Process], seconds: float) -> None:
    with contextlib.suppress(psutil.NoSuchProcess), contextlib.ExitStack() as wake:
        for process in processes:
            process.suspend()
            wake.callback(process.resume)
        time.sleep(seconds)


def count_pings() -> int:
    """How often a node was under suspicion, by the coordinator's journal."""
    actors: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    held = RayLaunch(actors[0]["name"].partition("/")[0])
    records = filter(None, map(held.get, held.keys("record-")))
    return max((pickle.loads(each).snapshot.state.next_ping for each in records), default=0)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("experiment", choices=["stall", "load"])
    parser.add_argument("--micro-batch-s", type=float, default=0.05, help="a step has six")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--minutes", type=float, default=60)
    parser.add_argument("--busy", type=int, default=30, help="how many processes spin")
    parser.add_argument("--nice", type=int, default=0, help="for those and for the run alike")
    options = parser.parse_args()
    is_stall = options.experiment == "stall"

    def experiment(observer: Observer) -> None:
        if is_stall:
            measure_stalls(network, observer, options.rounds)
        else:
            endure_load(network, observer, options)

    folder = Path(tempfile.mkdtemp(prefix="silent-"))
    network = Network(folder, cpus=[1] * NODES)
    config = {
        "run": {"storage_path": str(folder)},
        "train": {"steps": 10**9, "global_batch_size": 12, "micro_batch_size": 2},
        "scaling": {"max_workers": NODES},
    }
    observer = Observer(experiment)
    result = ElasticTrainer(Slow(pace_s=options.micro_batch_s), config, [observer]).fit()
    assert observer.outcome
    observer.outcome.result()
    print(f"The run is in {result.path}")
    return int(len(observer.losses) != options.rounds * is_stall)


if __name__ == "__main__":
    sys.exit(main())
