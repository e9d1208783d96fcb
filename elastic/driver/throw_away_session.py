"""A launch that leaves nothing behind: an evaluation alone, or a profile."""

import contextlib
import hashlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Literal, TypeVar

from elastic.config import CheckpointConfig, Config, ControlConfig
from elastic.driver import preflight
from elastic.driver.session import Session
from elastic.driver.signals import saving_on_signals
from elastic.errors import CheckpointError, ElasticError
from elastic.events import Event
from elastic.protocol.membership import Stop
from elastic.protocol.worker import ScoresFile
from elastic.rundir import throw_away
from elastic.rundir.files import storage_errors, storage_limit_s
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials
from elastic.util.serial import Serial, no_answer, within

T = TypeVar("T")
_STARTUP = "faults.startup_timeout_s"
_POLL_S = 0.05
_GRACE_S = 2.0
"""How long the end waits for a copy that is still under way."""


class Stopped(ElasticError):
    def __init__(self, kind: str) -> None:
        super().__init__(f"The {kind} was stopped before its end, so it has no result.")


class ThrowAwaySession(Session):
    """It has no callbacks, and no control service, whose port may be a live run's."""

    def __init__(self, config: Config, kind: Literal["evaluation", "profile"]) -> None:
        config = replace(
            config,
            run=replace(config.run, name=throw_away.new_name(kind), detached=False),
            train=replace(config.train, skip_steps=[]),
            checkpoint=CheckpointConfig(every_s=None, exclude=config.checkpoint.exclude),
            control=ControlConfig(enabled=False),
        )
        super().__init__(config, preflight.run_location(config), callbacks=())
        self._kind = kind
        self._storage = Serial("elastic-storage")
        self._is_ending = threading.Event()

    def _in_own_folder(self, work: Callable[[], T]) -> T:
        """`work` creates the folder, which is removed however that ends."""
        # After a signal, the end of this block raises what the signal would have.
        with saving_on_signals(self._on_signal):
            made = throw_away.missing_parents(self.folder)
            try:
                result = work()
            except Stopped:
                if not self._is_signalled:
                    raise
            finally:
                self._clear_up(made)
        return result

    def _read(self, scores: ScoresFile) -> bytes:
        """Others can write to the storage, but the digest has come by way of the coordinator."""
        data = self.folder.read(scores.name)
        if hashlib.sha256(data).hexdigest() != scores.sha256:
            raise CheckpointError(
                f"{self.folder / scores.name} was changed after a worker wrote it, so it is not "
                "loaded. Check who else writes to run.storage_path, and try again."
            )
        return data

    def _call(self, folder: Folder, work: Callable[[], T]) -> T:
        """Use storage on a side thread, so that a signal or the time limit can end the wait."""
        limit_s = storage_limit_s(self._config, _STARTUP)
        deadline = time.monotonic() + limit_s
        future = self._storage.submit(work)
        with storage_errors(folder):
            while not wait([future], _POLL_S).done:
                self._go_on()
                if time.monotonic() > deadline:
                    raise TimeoutError(no_answer(limit_s, _STARTUP))
            self._go_on()
            return future.result()

    def _go_on(self) -> None:
        if self._is_signalled or self._is_ending.is_set():
            raise Stopped(self._kind)

    def _clear_up(self, made: list[Path]) -> None:
        self._is_ending.set()
        remove = partial(throw_away.remove, self.folder)
        removed = self._storage.submit(remove)  # behind a copy, which could else make it again
        self._storage.finish(wait=False)
        try:
            is_late = not wait([removed], _GRACE_S).done
            problem = within(storage_limit_s(self._config), remove) if is_late else removed.result()
        except TimeoutError as error:
            problem = f"Cannot remove {self.folder}: {error}"
        if problem:
            self._warn(problem)
        with contextlib.suppress(OSError):  # somebody else has put something there
            for parent in made:
                parent.rmdir()

    def _warn(self, message: str) -> None:
        self._runner.announce(Event("warning", 0, time.time(), without_credentials(message)))

    def _on_signal(self) -> str:
        self._is_signalled = True
        self._outgoing.put(Stop())
        return f"Ending the {self._kind}. Signal again to exit at once."
