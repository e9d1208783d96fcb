"""A Ray cluster on a trial's own network: the head on the hub, and a node for each worker."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray

from benchmarks.compare import network
from benchmarks.compare.trial import THREADS, Trial

RAY = str(Path(sys.executable).with_name("ray"))
OPTIONS = [
    "--block",  # so that Ray's processes stay our descendants, and end with the trial
    "--object-store-memory=100000000",
    '--resources={"TPU": 0}',  # detecting one asks a metadata server
    "--disable-usage-stats",
]


@contextmanager
def ray_on_nodes(trial: Trial) -> Iterator[None]:
    prefixes = json.loads(os.environ[network.PREFIXES])
    hub = network.address(trial, network.HUB)

    def start(node: int, *options: str) -> None:
        # The address is given outright, so that Ray never looks for its own.
        own = f"--node-ip-address={network.address(trial, node)}"
        subprocess.Popen([*prefixes[node], RAY, "start", own, *OPTIONS, *options])

    start(network.HUB, "--head", "--include-dashboard=false", "--num-cpus=0")
    ray.init(address=f"{hub}:6379", _node_ip_address=hub)
    try:
        # In turn: the nodes share a disk, and would race for one socket's name.
        for node in range(1, trial.workers + 1):
            start(node, f"--address={hub}:6379", f"--num-cpus={THREADS}")
            while ray.cluster_resources().get("CPU", 0) < node * THREADS:
                time.sleep(0.1)  # the harness ends this process at its deadline
        yield
    finally:
        ray.shutdown()
