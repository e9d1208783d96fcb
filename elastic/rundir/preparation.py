"""The driver's time with the folder: finding where the run stands, before any cluster starts."""

import contextlib
import math
import re
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from elastic.config import Config
from elastic.events import Event
from elastic.rundir import best, checkpoints
from elastic.rundir.disputes import CorrectionWatch, disputes, doubt, last_trusted_step, unsettled
from elastic.rundir.files import RunFiles, storage_errors, storage_limit_s
from elastic.rundir.fork import require_other_run
from elastic.rundir.keeper import CheckpointKeeper, Found
from elastic.rundir.lease import LAPSE_S, PROBES, Claim, Lease, State
from elastic.rundir.rows import last_step
from elastic.rundir.storage import Folder
from elastic.util.serial import Serial, result_within

T = TypeVar("T")
_HANG = "faults.hang_timeout_s"
_STARTUP = "faults.startup_timeout_s"
_OURS = (
    r"(run|fork|control)\.json|events\.jsonl|(config|settings)\.yaml|report\.html"
    r"|(part|from-step)-\d+\.parquet|events\.out\.tfevents\.\d+\.from-step-\d+"
)
_DRAFT = re.compile(rf"\.({_OURS})\.[0-9a-f]{{8}}")


class Preparation:
    """Making one takes the folder's lease. It ends with `hand_over` or `give_up`.

    Storage is called on a thread of its own, so that every wait has a limit.
    """

    def __init__(self, folder: Folder, config: Config) -> None:
        require_other_run(folder, config.run.fork_from)
        self.claim = Claim()
        self._folder = folder
        self._config = config
        self._warnings: list[str] = []
        self.keeper = CheckpointKeeper(folder, config.checkpoint.keep, self._warnings.append)
        self._abandoned = threading.Event()
        self._thread = Serial("elastic-writer")
        taken = self._thread.submit(self._take)
        try:
            with storage_errors(folder):
                # It may first have to outlast a crashed run's lease.
                result_within(storage_limit_s(config) + 2 * LAPSE_S, taken, _HANG)
        except BaseException:
            self._abandoned.set()
            self._thread.submit(lambda: self._give_back(taken))
            self._thread.finish(wait=taken.done() and taken.exception() is not None)
            raise

    def _take(self) -> None:
        self._lease = Lease(self._folder, self._abandoned, self.claim)
        try:
            self.files = RunFiles(self._folder, self._config, self._lease)
        except BaseException as error:
            self._lease.release("failed", str(error))
            raise
        self._lease.keep(on_beat=lambda: None, on_loss=lambda _: None)  # `hand_over` tells

    def _give_back(self, taken: Future[None]) -> None:
        if taken.exception() is None:
            self._lease.release("stopped")

    def resume_point(self) -> Found | None:
        """The newest whole checkpoint. A new fork first copies it from `run.fork_from`."""

        def find() -> Found | None:
            self.files.fork.prepare(self._config.run.fork_from, self._warnings.append)
            history = self.files.history
            best.drop_undone(self._folder, history.events)
            found = self.keeper.find()
            self.keeper.require_nothing_lost(self._saved_steps(), last_step(history.table()))
            if found and (dispute := unsettled(history.events)):
                trusted = last_trusted_step(self._folder, dispute)
                self._warnings.append(doubt(dispute, found[0].step, trusted))
            self._lease.note_saved(found[0].step if found else -1)
            return found

        return self.read(find)

    def _saved_steps(self) -> set[int] | None:
        """The steps of which the run is known to have had a whole checkpoint."""
        steps: set[int] = set()
        watch = CorrectionWatch()
        for event in self.files.history.events:
            if watch.is_correction(event):  # the later ones were deleted on purpose
                steps = {step for step in steps if step <= event.step}
            elif event.kind in ("checkpoint", "finish"):
                steps.add(event.step)
        if origin := self.files.fork.origin:
            steps.add(origin.step)
        if (last := self._lease.saved_step) is None:
            return steps or None
        if disputes(self.files.history.events):  # the run may have ended before its rollback
            steps = {step for step in steps if step <= last}
        return (steps | {last}) - {-1}

    def read(self, work: Callable[[], T], folder: Folder | None = None) -> T:
        """For work that reads whole checkpoints, for which a worker has this long too."""
        return self._call(work, _STARTUP, folder)

    def open(self) -> int:
        """Get the folder ready for workers. Returns the last generation that wrote to it."""

        def prepare() -> int:
            folder = self._folder
            names = checkpoints.names(folder / "checkpoints")
            self.keeper.sweep(self._lease, math.inf)
            with contextlib.suppress(OSError):
                folder.delete(PROBES)
                for home in (folder, folder / "history", folder / "tensorboard") * folder.local:
                    for draft in filter(_DRAFT.fullmatch, home.names()):
                        home.delete(draft)
            if not folder.exists("config.yaml"):
                self.files.replace_config()
            self.files.flush(scalars=False)
            (folder / PROBES).write(self.claim.fit, b"")
            return max((name.generation for name in names), default=0)

        return self._call(prepare)

    def warnings(self) -> list[str]:
        return [*self.files.take_warnings(), *self._warnings]

    def hand_over(self, claim: Claim) -> None:
        self._call(lambda: self._lease.hand_over(claim))
        self._thread.finish()

    def give_up(
        self, state: State, events: list[Event], limit_s: float, report: Callable[[Folder], object]
    ) -> None:
        """Record that the launch has ended before it had a coordinator."""

        def close() -> None:
            try:
                self.files.history.events += events
                self.files.flush(scalars=False)
                self.files.attempt(PROBES, lambda: self._folder.delete(PROBES))
            finally:
                self._lease.release(state, events[-1].message if events else "")
            report(self._folder)

        closed = self._thread.submit(close)
        self._thread.finish(wait=False)
        try:
            result_within(limit_s, closed)
        finally:
            self._lease.let_go()

    def _call(self, work: Callable[[], T], setting: str = _HANG, folder: Folder | None = None) -> T:
        with storage_errors(folder or self._folder):
            limit_s = storage_limit_s(self._config, setting)
            return result_within(limit_s, self._thread.submit(work), setting)
