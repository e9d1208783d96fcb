"""The private parts of Ray that this package uses, each behind one small function."""

import contextlib
import re
from collections.abc import Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import ray._private.ray_constants
import ray._private.services
import ray._private.state
import ray._private.utils
import ray._private.worker
from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy


def draining_nodes() -> set[str]:
    return set(ray._private.state.state.get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    """By node."""
    return dict(ray._private.state.state.available_resources_per_node())


def preferring(node: str) -> NodeAffinitySchedulingStrategy:
    """That node if it has room, and else any."""
    return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Ray reads this switch from the environment at import, which has already happened."""
    constants = ray._private.ray_constants
    before, constants.ENABLE_RAY_CLUSTER = constants.ENABLE_RAY_CLUSTER, False
    try:
        yield
    finally:
        constants.ENABLE_RAY_CLUSTER = before


@contextlib.contextmanager
def own_sessions() -> Iterator[None]:
    """Start Ray's processes out of reach of a signal to the driver's group, so that it can save.

    Only where the kernel ends them with the driver. Elsewhere Ray does that through the group.
    """
    services = ray._private.services
    apart = bool(ray._private.utils.detect_fate_sharing_support())
    with patch.object(
        services, "ConsolePopen", partial(services.ConsolePopen, start_new_session=apart)
    ):
        yield


def forget_token() -> None:
    """Ray keeps the first token that a process reads, which the next cluster would refuse."""
    AuthenticationTokenLoader.instance().reset_cache()


class DeathNotices:
    """Drops Ray's own lines about the deaths of our workers and nodes: events report those."""

    def __init__(self) -> None:
        self._pids: set[str] = set()
        self._nodes: set[str] = set()
        self._print: Any = None

    def expect(self, pid: int, node: str = "") -> None:
        self._pids.add(str(pid))
        self._nodes.add(node)
        # It stays in place, as a notice may come after the run has ended.
        if self._print is None:
            self._print = ray._private.worker.print_to_stdstream
            ray._private.worker.print_to_stdstream = self._filter  # type: ignore[assignment]

    def _filter(self, data: dict[str, Any], ignore_prefix: bool) -> None:
        text = " ".join(data.get("lines", ())) if data.get("pid") == "raylet" else ""
        died = "A worker died" in text and self._pids.intersection(re.findall(r"PID: (\d+)", text))
        lost = "marked dead" in text and self._nodes.intersection(re.findall(r"[0-9a-f]{56}", text))
        if not (died or lost):
            self._print(data, ignore_prefix)


death_notices = DeathNotices()
