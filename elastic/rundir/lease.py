"""`run.json`: a run folder's format, its run's state, and which driver may write to it."""

import json
import os
import socket
import threading
import time
import uuid
from typing import IO, Any, Literal

from filelock import lock_descriptor, unlock_descriptor

from elastic.errors import CheckpointError, ConfigError
from elastic.rundir.storage import Folder

FORMAT = 1
BEAT_S = 4.0
LAPSE_S = 4 * BEAT_S

State = Literal["running", "finished", "stopped", "failed"]


def read_run(run: Folder) -> dict[str, Any] | None:
    """The content of `run.json`, or None if the folder holds no run.

    A run whose `state` is "running" and whose `heartbeat` is `LAPSE_S` old has crashed.
    """
    if not run.exists("run.json"):
        return None
    try:
        info = json.loads(run.read("run.json"))
        newer = info["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise CheckpointError(
            f"{run}/run.json is damaged ({error!r}). Delete that file to resume the run."
        ) from None
    if newer:
        raise CheckpointError(
            f"{run} has format {info['format']}, and this release reads up to {FORMAT}. "
            "Upgrade elastic-trainer."
        )
    return info


class Lease:
    """One driver's right to write to a run's folder. Raises ConfigError if another has it.

    A lock on `.lock` excludes other drivers, and the system frees it when this one dies. Where
    there are no locks, as in a bucket, the heartbeat in `run.json` does: the holder calls `renew`
    every `BEAT_S`, and a successor waits until it is `LAPSE_S` old, or until `abandoned` is set.
    Any thread may call `renew` and `release`.
    """

    def __init__(self, run: Folder, abandoned: threading.Event | None = None) -> None:
        self._run = run
        self._lock: IO[str] | None = None
        self._info: dict[str, Any] = {
            "format": FORMAT,
            "owner": uuid.uuid4().hex,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": time.time(),
        }
        earlier = read_run(run)
        if not self._take_lock() and earlier and earlier["state"] == "running":
            self._outlast(earlier, abandoned or threading.Event())
        self._write("running")

    def renew(self) -> None:
        self._check()
        self._write("running")

    def release(self, state: State, error: str = "") -> None:
        try:
            self._check()
            self._write(state, error=error)
        finally:
            if self._lock and not self._lock.closed:
                with self._lock:
                    # Closing alone would leave the lock to any process forked since.
                    unlock_descriptor(self._lock.fileno())

    def _take_lock(self) -> bool:
        """Locks `.lock`, or raises if another driver holds it. False if the folder has no locks."""
        if not self._run.local:
            return False
        os.makedirs(self._run.path, exist_ok=True)
        # Not a FileLock: without flock, that falls back to a marker file, which a crash leaves.
        lock = open(os.path.join(self._run.path, ".lock"), "w")  # noqa: SIM115
        try:
            locked = lock_descriptor(lock.fileno(), blocking=False)
        except OSError:
            lock.close()
            return False
        if not locked:
            lock.close()
            raise self._taken(read_run(self._run) or {})
        self._lock = lock
        return True

    def _outlast(self, earlier: dict[str, Any], abandoned: threading.Event) -> None:
        """Wait until the earlier run's heartbeat has lapsed; refuse if it beats meanwhile."""
        deadline = min(earlier["heartbeat"], time.time()) + LAPSE_S
        while time.time() < deadline:
            if abandoned.wait(BEAT_S / 8):
                raise InterruptedError("nobody waits for the folder any more")
            now = read_run(self._run)
            if now is None or now["state"] != "running":
                return
            if now["heartbeat"] != earlier["heartbeat"]:
                raise self._taken(now)

    def _check(self) -> None:
        now = read_run(self._run)
        if now and now["owner"] != self._info["owner"]:
            raise self._taken(now)

    def _taken(self, other: dict[str, Any]) -> ConfigError:
        return ConfigError(
            f"Another live run (process {other.get('pid', '?')} on {other.get('host', '?')}) "
            f"writes to {self._run}. Stop it, or choose another run.name."
        )

    def _write(self, state: State, **more: Any) -> None:
        info = {**self._info, "state": state, "heartbeat": time.time(), **more}
        self._run.write("run.json", json.dumps(info, indent=1).encode())
