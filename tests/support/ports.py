"""Ports for a server that another process starts later, and that cannot ask for port 0."""

import contextlib
import itertools
import os
import socket

# The kernel hands out ports from 32768 on, so it could give one of those to somebody else before
# the server binds it. Ray's workers take those below 20000. Each xdist worker has a block.
_FIRST, _BLOCK, _BLOCKS = 20_000, 1_000, 12
_XDIST_WORKER = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_START = _FIRST + _BLOCK * (_XDIST_WORKER % _BLOCKS)
_candidates = itertools.cycle(range(_START, _START + _BLOCK))


def free_port():
    for port in itertools.islice(_candidates, _BLOCK):
        with contextlib.suppress(OSError), socket.socket() as trial:
            trial.bind(("127.0.0.1", port))
            return port
    raise OSError(f"No port from {_START} to {_START + _BLOCK - 1} is free")


def agent_ports():
    """For one Ray node, by the names of its parameters. `raylets.py` says why."""
    names = ["metrics_agent", "metrics_export", "dashboard_agent_listen", "runtime_env_agent"]
    return {f"{name}_port": free_port() for name in names}
