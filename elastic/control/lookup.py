"""Looks up a run's status: from its control service while it lives, else from its folder."""

import os
import socket
import time
from dataclasses import dataclass
from typing import Any, Literal

from filelock import lock_descriptor

from elastic.control.client import Client, Unreachable
from elastic.errors import ConfigError
from elastic.rundir.lease import LAPSE_S, awaits_successor, read_run
from elastic.rundir.storage import Folder
from elastic.status import RunStatus


@dataclass(frozen=True)
class Recorded:
    """A run's status as its folder records it."""

    state: Literal["running", "finished", "stopped", "failed", "crashed"]
    step: int
    """The last step in the stored history, which trails a live or crashed run."""
    loss: float | None
    time: float
    """Unix seconds of the last sign of life."""
    message: str
    """Why the run failed, or why its control service cannot be reached."""


def look_up(client: Client) -> RunStatus | Recorded:
    message = ""
    if state_of(client.run) == "running":  # a crashed run's port may be another's by now
        try:
            return client.status()
        except Unreachable as error:
            message = str(error)
    return recorded(client.run, message)


def state_of(run: Folder) -> str:
    return _state(run, _info(run))


def recorded(run: Folder, unreachable: str = "") -> Recorded:
    from elastic.rundir.history import read_history  # slow to import, and a live run needs none

    info = _info(run)
    state = _state(run, info)
    history = read_history(run)
    last = history.slice(len(history) - 1).to_pylist()[0] if len(history) else {}
    message = unreachable if state == "running" else info.get("error", "")
    return Recorded(state, last.get("step", 0), last.get("loss"), info["heartbeat"], message)


def _info(run: Folder) -> dict[str, Any]:
    info = read_run(run)
    if info is None:
        raise ConfigError(
            f"{run} holds no run (it has no run.json). Give the run's own folder, which is "
            "run.storage_path/run.name; a job that was just submitted may not have made it yet."
        )
    return info


def _state(run: Folder, info: dict[str, Any]) -> Any:
    if info["state"] != "running":
        return info["state"]
    alive = _locked(run) if run.local and info["host"] == socket.gethostname() else None
    if alive is None:
        alive = time.time() - info["heartbeat"] < LAPSE_S
    if alive or awaits_successor(info):
        return "running"
    now = _info(run)  # the run may have ended cleanly since `info` was read, or been handed over
    return "crashed" if now["state"] == "running" and not awaits_successor(now) else now["state"]


def _locked(run: Folder) -> bool | None:
    """Whether a run holds the folder's lock, which shows a crash at once. None if unknown."""
    path = os.path.join(run.path, ".lock")
    try:
        # Neither mode creates or changes the file. NFS locks only one that is open for writing.
        with open(path, "r+" if os.access(path, os.W_OK) else "r") as lock:
            return not lock_descriptor(lock.fileno(), blocking=False)
    except OSError:
        return None
