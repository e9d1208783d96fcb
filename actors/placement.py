"""Where workers go. Pending actors and placement groups are the run's own autoscaler demand."""

from dataclasses import dataclass, field
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from elastic.config import Config


def needs(config: Config, use_gpu: bool) -> dict[str, float]:
    """One worker's resources."""
    scaling = config.scaling
    wanted = {"CPU": scaling.cpus_per_worker, "GPU": float(use_gpu), **scaling.resources_per_worker}
    return {name: amount for name, amount in wanted.items() if amount}


def describe(wanted: dict[str, float]) -> str:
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


@dataclass
class _Reservation:
    """A placement group for one replica, packed onto one node if it fits."""

    group: PlacementGroup
    seats: list[int | None]
    nodes: dict[int, str] = field(default_factory=dict)
    """Where each seat last was."""


class Placement:
    def __init__(self, wanted: dict[str, float], replica_size: int) -> None:
        self._wanted, self._size = wanted, replica_size
        self._reservations: list[_Reservation] = []

    def options(
        self, workers: tuple[int, ...], avoid_nodes: frozenset[str]
    ) -> list[dict[str, Any]]:
        """Actor options for each of these new workers."""
        custom = {
            name: amount for name, amount in self._wanted.items() if name not in ("CPU", "GPU")
        }
        base = {
            "num_cpus": self._wanted.get("CPU", 0),
            "num_gpus": self._wanted.get("GPU", 0),
            "resources": custom,
        }
        labels = {"ray.io/node-id": f"!in({','.join(sorted(avoid_nodes))})"} if avoid_nodes else {}
        options = []
        for index, worker in enumerate(workers):
            seat = self._vacancy(avoid_nodes)
            if (
                seat is None
                and self._size > 1
                and self._wanted
                and len(workers) - index >= self._size
            ):
                selectors = [labels] * self._size if labels else None
                group = placement_group(
                    [self._wanted] * self._size, "PACK", bundle_label_selector=selectors
                )
                self._reservations.append(_Reservation(group, [None] * self._size))
                seat = self._vacancy(avoid_nodes)
            if seat is None:
                options.append(base | ({"label_selector": labels} if labels else {}))
            else:
                reservation, number = seat
                reservation.seats[number] = worker
                strategy = PlacementGroupSchedulingStrategy(reservation.group, number)
                options.append(base | {"scheduling_strategy": strategy})
        return options

    def _vacancy(self, avoid_nodes: frozenset[str]) -> tuple[_Reservation, int] | None:
        """A dead worker's replacement takes its seat, beside its siblings."""
        for reservation in self._reservations:
            for number, worker in enumerate(reservation.seats):
                if worker is None and reservation.nodes.get(number) not in avoid_nodes:
                    return reservation, number
        return None

    def locate(self, worker: int, node: str) -> None:
        for reservation in self._reservations:
            if worker in reservation.seats:
                reservation.nodes[reservation.seats.index(worker)] = node

    def release(self, worker: int) -> None:
        for reservation in list(self._reservations):
            reservation.seats = [
                None if seated == worker else seated for seated in reservation.seats
            ]
            if all(seated is None for seated in reservation.seats):
                self._reservations.remove(reservation)
                remove_placement_group(reservation.group)
