"""Choosing nodes for workers, so that a replica stays on one node where it can.

Workers are plain actors, and the pending ones are the demand that Ray's autoscaler sees. A run
makes no placement group: a group keeps all its resources while any of its workers lives, and
workers outlive their replica.
"""

import contextlib
import math
import time
from collections import Counter
from typing import Any

import ray
from ray.exceptions import RayError

from elastic.config import Config
from elastic.ray_backend.internals import free_resources, preferring

_SETTLE_S = 0.5
"""How long Ray takes to show a killed worker's resources as free."""


def needs(config: Config, use_gpu: bool) -> dict[str, float]:
    """One worker's resources."""
    scaling = config.scaling
    gpus = scaling.gpus_per_worker if use_gpu else 0
    wanted = {"CPU": scaling.cpus_per_worker, "GPU": gpus, **scaling.resources_per_worker}
    return {name: amount for name, amount in wanted.items() if amount}


def capacity(resources: dict[str, float], wanted: dict[str, float]) -> float:
    """How many workers these resources hold. A worker's part of a GPU cannot span two."""

    def holds(name: str, amount: float) -> int:
        total = resources.get(name, 0)
        if name == "GPU":
            return int(total) * int(1 / amount + 1e-6) + int(total % 1 / amount + 1e-6)
        return int(total / amount + 1e-6)

    return min((holds(name, amount) for name, amount in wanted.items()), default=math.inf)


def describe(wanted: dict[str, float]) -> str:
    """What a worker needs and what the cluster has, for a message about a shortage."""

    def listed(resources: dict[str, float]) -> str:
        names = [
            n for n in resources if n in wanted or not (":" in n or "_group_" in n or "memory" in n)
        ]
        return ", ".join(f"{name}: {resources[name]:g}" for name in sorted(names)) or "nothing"

    total = ray.cluster_resources()
    absent = [name for name in wanted if name not in total]
    return (
        f"Each worker needs {listed(wanted)}. The cluster has {listed(total)}; "
        f"free of that: {listed(ray.available_resources())}."
        + (f" No node has {' or '.join(absent)}." if absent else "")
    )


def inherited_group(wanted: dict[str, float]) -> Any:
    """The placement group that this process's actors belong in, if it has room for a worker."""
    return ray.util.get_current_placement_group() if group_room(wanted) >= 1 else None


def group_room(wanted: dict[str, float]) -> float:
    """How many workers fit beside this process, in the group that its actors belong in."""
    context = ray.get_runtime_context()
    group = ray.util.get_current_placement_group()
    if not (group and context.should_capture_child_tasks_in_placement_group):
        return 0
    room: dict[str, float] = {name: -own for name, own in context.get_assigned_resources().items()}
    for name, amount in (item for bundle in group.bundle_specs for item in bundle.items()):
        room[name] = room.get(name, 0) + amount
    return capacity(room, wanted)


def choose_nodes(count: int, size: int, present: Counter[str], room: dict[str, int]) -> list[str]:
    """Nodes for up to `count` new workers, so that each node holds whole replicas if it can.

    `size` is the number of workers in a replica, `present` how many each node has, and `room` how
    many more it can take.
    """
    present, free, chosen = Counter(present), +Counter(room), list[str]()

    def lacks(node: str) -> int:
        return min(size - present[node] % size, count - len(chosen))

    def merit(node: str) -> tuple[bool, int, int, int]:
        return free[node] >= lacks(node), present[node] % size, present[node], free[node]

    while free and len(chosen) < count:
        node = max(free, key=merit)
        taken = Counter({node: min(lacks(node), free[node])})
        chosen += taken.elements()
        present, free = present + taken, free - taken
    return chosen


class Placement:
    """Tracks which node each worker is on, and gives the actor options for new workers."""

    def __init__(self, wanted: dict[str, float], replica_size: int) -> None:
        self._wanted = wanted
        self._size = replica_size
        self.packs = replica_size > 1 and bool(wanted)
        """Whether nodes are chosen here. If there is no replica to keep together, Ray chooses."""
        self._nodes: dict[int, str] = {}
        self._settled_at = 0.0

    def delay_s(self) -> float:
        """How long to wait before placing, so that a dead worker's room shows as free."""
        return max(0.0, self._settled_at - time.monotonic())

    def options(
        self, workers: tuple[int, ...], avoid_nodes: frozenset[str], pack: bool
    ) -> list[dict[str, Any]]:
        """Actor options for each of these new workers."""
        custom = dict(self._wanted)
        base: dict[str, Any] = {
            "num_cpus": custom.pop("CPU", 0),
            "num_gpus": custom.pop("GPU", 0),
            "memory": custom.pop("memory", None),
            "resources": custom,
        }
        if avoid_nodes:
            base["label_selector"] = {"ray.io/node-id": f"!in({','.join(sorted(avoid_nodes))})"}
        options = [dict(base) for _ in workers]
        if pack:
            present = Counter(self._nodes.values())
            nodes = choose_nodes(len(workers), self._size, present, self._room(avoid_nodes))
            for worker, own, node in zip(workers, options, nodes, strict=False):
                self._nodes[worker] = node
                own["scheduling_strategy"] = preferring(node)
        return options

    def _room(self, avoid_nodes: frozenset[str]) -> dict[str, int]:
        with contextlib.suppress(RayError):  # while Ray's control store restarts, any node will do
            return {
                node: int(capacity(free, self._wanted))
                for node, free in free_resources().items()
                if node not in avoid_nodes
            }
        return {}

    def locate(self, worker: int, node: str) -> None:
        self._nodes[worker] = node

    def release(self, worker: int) -> None:
        self._nodes.pop(worker, None)
        self._settled_at = time.monotonic() + _SETTLE_S
