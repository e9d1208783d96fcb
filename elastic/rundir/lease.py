"""`run.json`: a run folder's format, its run's state, and which process may write to it."""

import contextlib
import json
import os
import threading
import time
import uuid
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import IO, Any, Literal

from filelock import lock_descriptor, unlock_descriptor

from elastic.errors import CheckpointError, ConfigError
from elastic.rundir.download import is_replaced
from elastic.rundir.retries import is_passing, limited, retrying
from elastic.rundir.storage import Folder
from elastic.util.processes import ProcessId

FORMAT = 3
"""From 3 on the history may hold text, which earlier releases would take for damage."""
PROBES = ".probes"
"""The folder in which workers find the launch's id, and show that they can write."""
BEAT_S = 4.0
LAPSE_S = 4 * BEAT_S
_GLANCE_S = 1.0
"""`elastic status` takes the lock for a moment, to see whether it is free."""
_SETTLE_S = 0.2

State = Literal["running", "finished", "stopped", "failed"]
Info = dict[str, Any]


class DamagedRun(CheckpointError):
    """`run.json` cannot be understood."""


@dataclass(frozen=True)
class Claim:
    """Who asks for the lease. Within a launch it passes from the driver to each coordinator."""

    fit: str = field(default_factory=lambda: uuid.uuid4().hex)
    epoch: int = 0
    """The coordinator's, or 0 for the driver."""
    driver: ProcessId | None = None
    """While this process lives, a coordinator that dies gets a successor."""
    lasting: bool = False
    """It gets one in any case, since a Ray cluster hosts it."""
    detached: bool = False


def read_run(run: Folder) -> Info | None:
    """The content of `run.json`, or None if the folder holds no run."""
    try:
        info = json.loads(run.read("run.json"))
        newer = info["format"] > FORMAT
        if not newer:
            info = {"owner": "", "host": ""} | info
            info |= {"state": str(info["state"]), "heartbeat": float(info["heartbeat"])}
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise DamagedRun(
            f"{run}/run.json is damaged ({error!r}). A live run writes it again within seconds, "
            "and so does a resume."
        ) from None
    if newer:
        raise CheckpointError(
            f"{run} has format {info['format']}, and this release reads up to {FORMAT}. "
            "Upgrade elastic-trainer."
        )
    return info


def is_running(info: Info, key: Literal["process", "driver"]) -> bool | None:
    """Whether that process of `run.json` lives. None if it names none, or that cannot be seen."""
    with contextlib.suppress(KeyError, TypeError):
        return ProcessId(**info[key]).is_running()
    return None


def awaits_successor(info: Info) -> bool:
    """Whether the run may go on although nobody holds its lease just now."""
    is_fresh = info["state"] == "running" and time.time() - info["heartbeat"] < LAPSE_S
    return is_fresh and bool(info.get("lasting") or is_running(info, "driver"))


def _is_put_back(info: Info, since: float) -> bool:
    """Whether this is an old copy, as a sync may restore. Whoever takes a folder beats later."""
    return bool(info["heartbeat"] < since - (BEAT_S if info["state"] == "running" else 0))


def is_of_launch(run: Folder, fit: str) -> bool:
    with contextlib.suppress(CheckpointError):
        return (read_run(run) or {}).get("fit") == fit
    return False


def require_launch(run: Folder, fit: str, since: float) -> None:
    """For a worker, which holds no lease: raises if a later launch has taken the folder."""
    with contextlib.suppress(DamagedRun, OSError):
        if (info := read_run(run)) and info.get("fit") != fit and not _is_put_back(info, since):
            raise CheckpointError(f"another run has taken {run} over")


def record_end(run: Folder, fit: str, state: State, error: str) -> None:
    """For a driver that has ended its coordinator, which could not record that itself."""
    info = read_run(run)
    if info and info.get("fit") == fit and info["state"] == "running":
        _write(run, info | {"state": state, "error": error})


class Lease:
    """One process's right to write to a run's folder. Raises ConfigError if another has it.

    A lock on `.lock` excludes others, and the system frees it when this process dies. Where there
    are no locks, as in a bucket, the heartbeat in `run.json` does. The holder renews it every
    `BEAT_S` and writes nothing on a stale one. A successor waits until it is `LAPSE_S` old, or
    until `abandoned` is set. Any thread may call any method.
    """

    def __init__(
        self, run: Folder, abandoned: threading.Event | None = None, claim: Claim | None = None
    ) -> None:
        self.warnings: list[str] = []
        self._run = run
        self._claim = claim = claim or Claim()
        self._abandoned = abandoned or threading.Event()
        self._lock: IO[str] | None = None
        self._renewing = threading.Lock()
        self._let_go = threading.Event()
        self._checked_at = 0.0
        self._is_failing = False
        own = ProcessId.own()
        self._info: Info = {
            "format": FORMAT,
            "owner": uuid.uuid4().hex,
            "host": own.host,
            "pid": own.pid,
            "started": time.time(),
            "process": asdict(own),
            **asdict(claim),
        }
        try:
            self._take()
        except BaseException:
            self.let_go()
            raise

    @property
    def saved_step(self) -> int | None:
        """That of the last checkpoint that was made whole: -1 for none, and None if not known."""
        step = self._info.get("saved_step")
        return step if isinstance(step, int) else None

    def note_saved(self, step: int) -> None:
        self._info["saved_step"] = step

    def keep(self, on_beat: Callable[[], object], on_loss: Callable[[Exception], object]) -> None:
        """Renew on a thread until the lease is given up."""

        def beat() -> None:
            while not self._let_go.wait(BEAT_S):
                try:
                    self.renew()
                except OSError:
                    pass  # the next write reports it
                except (ConfigError, CheckpointError) as error:
                    on_loss(error)
                    return
                on_beat()

        threading.Thread(target=beat, name="elastic-lease", daemon=True).start()

    def renew(self) -> None:
        """Raises OSError only if it cannot tell that the folder is still this holder's."""
        try:
            _patiently(partial(self._confirm, "running"))
        except OSError as error:
            if self._lock is None:
                raise
            if not self._is_failing:
                self.warnings.append(f"Cannot write {self._run}/run.json: {error}")
            self._is_failing = True
            self._checked_at = time.monotonic()
        else:
            self._is_failing = False

    def guarded(self, write: Callable[[], object]) -> None:
        """Write to the folder. Each try needs a fresh lease, as the last may have taken long."""

        def attempt() -> None:
            for _ in range(3):  # a renewal that took long proves little
                if time.monotonic() - self._checked_at > LAPSE_S / 2 or self._let_go.is_set():
                    self.renew()
            write()

        _patiently(attempt)

    def hand_over(self, claim: Claim) -> None:
        """Keep the folder for this launch's coordinator."""
        self._info |= asdict(claim)
        self.release("running")

    def release(self, state: State, error: str = "") -> None:
        try:
            if not self._let_go.is_set():
                _patiently(partial(self._confirm, state, error=error))
        finally:
            self.let_go()

    def let_go(self) -> None:
        """Give the lease up as a death would."""
        self._let_go.set()
        self._unlock()

    # Taking it

    def _take(self) -> None:
        claim = self._claim
        earlier = self._earlier()
        is_ours = earlier is not None and earlier.get("fit") == claim.fit
        self._superseded = earlier["owner"] if earlier else None
        """A late write of this owner's does not take the folder back."""
        if earlier and claim.epoch and not (is_ours and earlier["epoch"] < claim.epoch):
            if earlier["owner"]:
                raise self._taken(earlier)
            is_ours = True
        locked = self._take_lock(earlier, is_ours)
        may_write = earlier and earlier["state"] == "running" and not locked
        may_write = may_write and earlier and is_running(earlier, "process") is not False
        if earlier and not is_ours and (may_write or awaits_successor(earlier)):
            self._unlock()  # its successor must be able to take the lock meanwhile
            self._outlast(earlier)
            self._take_lock(earlier, is_ours)
        if earlier:
            self._info["saved_step"] = earlier.get("saved_step")
        _patiently(partial(self._confirm, "running"))
        if earlier and is_ours and may_write and earlier.get("epoch", 1):
            # It may live on beyond a partition. By then it has seen this claim, or stands still.
            for _ in range(round(LAPSE_S / 2 / BEAT_S) + 1):
                self._wait(BEAT_S)
                self.renew()
        elif not (locked or is_ours):
            # Of two that start at the same moment, the one that wrote last goes on.
            self._wait(_SETTLE_S + 2 * (time.monotonic() - self._checked_at))
            self._check()

    def _earlier(self) -> Info | None:
        try:
            return read_run(self._run)
        except DamagedRun:
            self.warnings.append(f"{self._run}/run.json was damaged, and is written again")
            # If a live run has the folder, it will soon write its heartbeat again.
            return {"owner": None, "state": "running", "heartbeat": time.time()}

    def _take_lock(self, earlier: Info | None, is_ours: bool) -> bool:
        """Locks `.lock`, or raises if another run holds it. False if the folder has no locks."""
        if not self._run.local:
            return False
        os.makedirs(self._run.path, exist_ok=True)
        # An embedded Ray's coordinator outlives its driver by a moment.
        is_dying = earlier and is_running(earlier, "driver") is False
        deadline = time.monotonic() + (LAPSE_S if is_dying else _GLANCE_S)
        # Not a FileLock: without flock, that falls back to a marker file, which a crash leaves.
        with contextlib.ExitStack() as stack:
            lock = stack.enter_context(open(os.path.join(self._run.path, ".lock"), "w"))
            while (locked := _try_lock(lock)) is False:
                if time.monotonic() > deadline and not is_ours:
                    raise self._taken(self._earlier() or {})
                self._wait(0.02)
            if locked:
                stack.pop_all()
                self._lock = lock
        return bool(locked)

    def _unlock(self) -> None:
        lock = self._lock
        self._lock = None
        if lock:
            with lock:
                # Closing alone would leave the lock to any process forked since.
                unlock_descriptor(lock.fileno())

    def _outlast(self, earlier: Info) -> None:
        """Wait until the earlier run's heartbeat has lapsed; refuse if it beats meanwhile."""
        deadline = min(earlier["heartbeat"], time.time()) + LAPSE_S
        while time.time() < deadline:
            self._wait(BEAT_S / 8)
            with contextlib.suppress(DamagedRun):
                now = read_run(self._run)
                if now and now["state"] != "running":
                    return
                if now and now["heartbeat"] != earlier["heartbeat"]:
                    raise self._taken(now)

    def _wait(self, seconds: float) -> None:
        if self._abandoned.wait(seconds):
            raise InterruptedError("nobody waits for the folder any more")

    # Holding it

    def _confirm(self, state: State, **more: Any) -> None:
        """One at a time, so that no read meets this holder's own write."""
        with self._renewing:
            if self._let_go.is_set():
                raise InterruptedError("the folder has been given up")
            began = time.monotonic()
            self._check()
            _write(self._run, {**self._info, "state": state, **more})
            self._checked_at = began
            if "error" in more:
                self._let_go.set()  # no heartbeat may follow the last word

    def _check(self) -> None:
        try:
            now = read_run(self._run)
        except DamagedRun:
            now = None
        if now and self._checked_at and _is_put_back(now, self._info["started"]):
            now = None
        if now is None and self._checked_at:
            self.warnings.append(f"{self._run}/run.json was lost or damaged, and is written again")
        elif now and now["owner"] not in (self._info["owner"], self._superseded):
            is_ours = now.get("fit") == self._claim.fit
            if not (is_ours and now["epoch"] < self._claim.epoch):
                raise self._taken(now)

    def _taken(self, other: Info) -> ConfigError:
        advice = "Stop it, or choose another run.name."
        if other.get("detached"):
            advice = f"{advice} To attach to it, set RAY_ADDRESS to its cluster."
        return ConfigError(
            f"Another live run (process {other.get('pid', '?')} on {other.get('host', '?')}) "
            f"writes to {self._run}. {advice}"
        )


def _patiently(work: Callable[[], None]) -> None:
    """Retry `work` as a whole: the retries of a single write could outlast the lease."""

    def once() -> None:
        with limited(0):
            work()

    retrying(once, lambda error: is_passing(error) or is_replaced(error))


def _write(run: Folder, info: Info) -> None:
    run.write("run.json", json.dumps(info | {"heartbeat": time.time()}, indent=1).encode())


def _try_lock(lock: IO[str]) -> bool | None:
    """None where the filesystem has no locks."""
    try:
        return lock_descriptor(lock.fileno(), blocking=False)
    except OSError:
        return None
