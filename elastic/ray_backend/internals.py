"""The private parts of Ray that this package uses, each behind one small function.

Each is imported where it is used. If it has moved, its function warns of the feature that is
lost, and does without it.
"""

import contextlib
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from elastic.util.addresses import is_loopback
from elastic.util.environment import environment
from elastic.util.private_names import if_still_there, warn_of_move

CLUSTER_CONFIG = "ray_bootstrap_config.yaml"
"""A Ray head that finds this file in HOME does not ask cloud metadata addresses where it runs."""


def draining_nodes() -> set[str]:
    loss = "Workers will not leave a node that Ray drains: its end will count as a failure."
    with if_still_there("ray", loss):
        from ray._private.state import state

        return set(state.get_draining_nodes())
    return set()


def is_client() -> bool:
    """Whether this process reaches its cluster through Ray Client, which has no control store."""
    client = sys.modules.get("ray.util.client")
    return bool(client and client.ray.is_connected())


def free_resources() -> dict[str, dict[str, float]]:
    """Each node's free resources, by node id."""
    with if_still_there("ray", "The workers of a replica will not be kept on one node."):
        from ray._private.state import state

        return dict(state.available_resources_per_node())
    return {}


def preferring(node: str) -> NodeAffinitySchedulingStrategy:
    """A strategy that places an actor on `node` if it has room, and else anywhere."""
    with if_still_there("ray", "A worker whose chosen node fills up will start late on another."):
        return NodeAffinitySchedulingStrategy(node, soft=True, _spill_on_unavailable=True)
    return NodeAffinitySchedulingStrategy(node, soft=True)


def token_resource() -> dict[str, float]:
    """A resource that every node has. Ray places an actor that needs nothing at random."""
    with if_still_there("ray", "The coordinator may start on any node, and not the driver's."):
        from ray._raylet import IMPLICIT_RESOURCE_PREFIX  # type: ignore[attr-defined]

        return {f"{IMPLICIT_RESOURCE_PREFIX}elastic_coordinator": 0.001}
    return {}


@contextlib.contextmanager
def loopback_only() -> Iterator[None]:
    """Make a Ray that starts in this block listen on loopback, or warn that it will not.

    Ray has read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER at import, so its constant is patched.
    """
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(ImportError, AttributeError):
            from ray._private import ray_constants

            _replace(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
        # Check the address itself: the constant may still exist and have lost its effect.
        address = ray.util.get_node_ip_address()
        if not is_loopback(address):
            warn_of_move(
                "ray",
                f"The embedded Ray will listen beyond loopback, at {address}, where other machines "
                "can reach it. Set RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 before Python starts.",
                cause="ENABLE_RAY_CLUSTER is gone or has no effect",
            )
        yield


def check_metadata_switch() -> None:
    """Warns unless Ray's head still looks for CLUSTER_CONFIG, which only its source can tell."""
    source = Path(ray.__file__).parent / "dashboard/modules/usage_stats/usage_stats_head.py"
    if not source.is_file() or CLUSTER_CONFIG.encode() not in source.read_bytes():
        warn_of_move(
            "ray",
            "The embedded Ray may contact cloud metadata addresses as it starts.",
            cause=f"{source.name} is gone or no longer reads {CLUSTER_CONFIG}",
        )


@contextlib.contextmanager
def own_sessions() -> Iterator[None]:
    """Start Ray's processes out of the reach of signals to the run, so that it can save first.

    `timeout` signals the driver's process group, and Slurm and systemd every process. This applies
    only where the kernel ends Ray's with the driver. Elsewhere Ray needs the group for that.
    """
    loss = "A signal to the driver's process group may end the embedded Ray before the run saves."
    with contextlib.ExitStack() as stack:
        with if_still_there("ray", loss):
            from ray._private import services, utils

            if utils.detect_fate_sharing_support():
                _replace(stack, services, "ConsolePopen", _Shielded)
        yield


class _Shielded(subprocess.Popen[bytes]):
    """A process in a session of its own, with SIGTERM blocked. Its children inherit both."""

    def __init__(self, *args: Any, **options: Any) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            options["start_new_session"] = True
            super().__init__(*args, **options)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def terminate(self) -> None:
        """Ray's own way to end it would go unheard."""
        children: list[psutil.Process] = []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.pid).children(True) if self.poll() is None else []
        self.kill()
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()


@contextlib.contextmanager
def own_interpreter() -> Iterator[None]:
    """Make a Ray that starts in this block run its workers with this interpreter.

    Under `uv run`, Ray would upload the current folder and install its packages again. It has read
    the variable that turns this off at import, so its constant is patched, unless the user set it.
    """
    name = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"
    with contextlib.ExitStack() as stack:
        with if_still_there("ray", f"Under `uv run`, set {name}=0, or Ray installs all again."):
            from ray._private import ray_constants

            if name not in os.environ:
                _replace(stack, ray_constants, name, False)
        yield


def _replace(stack: contextlib.ExitStack, owner: object, name: str, value: object) -> None:
    """Patch an attribute until `stack` closes. Raises AttributeError if it does not exist."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


@contextlib.contextmanager
def token_required() -> Iterator[None]:
    """Turn Ray's token authentication on in this block, unless the user set RAY_AUTH_MODE.

    Ray 2.52 asks for no token by default and reads the mode at import, so it is made to read again.
    """
    loss = "The embedded Ray may ask for no token. Set RAY_AUTH_MODE=token before Python starts."
    with contextlib.ExitStack() as stack:
        with if_still_there("ray", loss):
            from ray._private.authentication.authentication_utils import is_token_auth_enabled

            if "RAY_AUTH_MODE" not in os.environ and not is_token_auth_enabled():
                read_settings = partial(ray._raylet.Config.initialize, "")  # type: ignore[attr-defined]
                stack.callback(read_settings)
                stack.enter_context(environment({"RAY_AUTH_MODE": "token"}))
                read_settings()
        yield


def forget_token() -> None:
    """Clear Ray's cached token. It keeps the first one, which another cluster would refuse."""
    with if_still_there("ray", "This process cannot go on to a Ray cluster with another token."):
        from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

        AuthenticationTokenLoader.instance().reset_cache()


class DeathNotices:
    """Hides Ray's messages about the deaths of our workers and nodes: events report those."""

    def __init__(self) -> None:
        self._pids: set[str] = set()
        self._nodes: set[str] = set()
        self._print: Any = None

    def expect(self, pid: int, node: str = "") -> None:
        """Hide future notices about this process and this node."""
        self._pids.add(str(pid))
        self._nodes.add(node)
        # The filter is never removed, as a notice may come after the run has ended.
        if self._print is None:
            with if_still_there("ray", _NOTICES_SHOWN):
                from ray._private import worker

                self._print = worker.print_to_stdstream
                worker.print_to_stdstream = self._filter

    def _filter(self, *args: Any, **options: Any) -> None:
        text = ""
        with if_still_there("ray", _NOTICES_SHOWN):
            text = _raylet_text(*args, **options)
        died = "A worker died" in text and self._pids.intersection(re.findall(r"PID: (\d+)", text))
        lost = "marked dead" in text and self._nodes.intersection(re.findall(r"[0-9a-f]{56}", text))
        if not (died or lost):
            self._print(*args, **options)


def _raylet_text(data: dict[str, Any], *_: Any, **__: Any) -> str:
    return " ".join(data.get("lines", ())) if data.get("pid") == "raylet" else ""


_NOTICES_SHOWN = "Ray's own notices of lost workers will be printed beside the run's events."

death_notices = DeathNotices()
