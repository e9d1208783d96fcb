"""A worker's side of its data: opening it, and keeping up with the members before it joins them."""

import pickle
import time
from collections.abc import Callable

import torch

from elastic.data.host import Host
from elastic.data.source import Source
from elastic.protocol.worker import WorkerEvent, WorkerSpec
from elastic.rundir.storage import Folder
from elastic.task import Task
from elastic.util.seeds import seed_all
from elastic.worker.evaluation_setup import EvaluationSource
from elastic.worker.mailbox import Mailbox

_CLOSE_S = 0.5
"""A joiner that has caught up in this time is close enough for the members to wait for the rest."""


def set_up(task: Task, spec: WorkerSpec, mailbox: Mailbox, device: torch.device) -> Source:
    """Run `Task.setup`, which may open data too, and then open the Task's datasets."""
    host = Host(
        storage=(lambda: Folder.at(spec.folder).parent) if spec.folder else None,
        warn=lambda message: mailbox.note(WorkerEvent("warning", message)),
        tick=mailbox.phases.restart_clock,
    )
    seed_all(spec.build_seed, "setup")
    with host.serving():
        task.setup(device)
    if spec.evaluation:
        return EvaluationSource(task, spec, host)
    return Source(task, spec.config, spec.fit_id, host)


def explain_unknown_length(error: BaseException, source: Source) -> None:
    """A scheduler takes None for its length without a word, and fails on it later."""
    if source.total_steps is None and isinstance(error, TypeError) and "NoneType" in str(error):
        error.add_note(
            "self.progress.total_steps is None, since the length of dataset() is not known. If "
            "that is the cause, give train.steps in place of train.epochs."
        )


class _Stopped(Exception):
    pass


def catch_up_unless_stopped(source: Source, mailbox: Mailbox) -> bool:
    """Move a member's stream to its state's cursor. False if a stop has cut that short."""
    tick = source.host.tick

    def watch() -> None:
        tick()
        if mailbox.requests.stop:
            raise _Stopped

    mailbox.phases.enter("load")
    source.host.tick = watch
    try:
        source.sampler.catch_up()
    except _Stopped:
        return False
    finally:
        source.host.tick = tick
    return True


class Follower:
    """Moves the stream of a worker without the training state to where the members' is."""

    def __init__(self, mailbox: Mailbox, source: Source) -> None:
        self._mailbox = mailbox
        self._sampler = source.sampler
        self._followed = b""

    def is_behind(self) -> bool:
        mailbox = self._mailbox
        return mailbox.status.holds is None and mailbox.members_cursor not in (b"", self._followed)

    def close_in(self, interrupted: Callable[[], bool]) -> None:
        """Catch up again and again, while the members train on and that still gets it closer."""
        last_s = float("inf")
        while self.is_behind() and not interrupted():
            began = time.monotonic()
            self.catch_up()
            took_s = time.monotonic() - began
            if not _CLOSE_S < took_s < last_s:
                return
            last_s = took_s

    def catch_up(self) -> None:
        if not self.is_behind():
            return
        phases = self._mailbox.phases
        before, _ = phases.read()
        phases.enter("load")
        self._followed = self._mailbox.members_cursor
        self._sampler.follow(*pickle.loads(self._followed))
        self._sampler.catch_up()
        phases.enter(before)
