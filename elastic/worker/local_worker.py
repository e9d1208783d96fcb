"""The one worker of a local run, which trains on the thread of `fit()`.

Callbacks belong on that thread too. So the worker lends it to them at step boundaries, where a
callback can wait for a checkpoint, and cannot draw from a generator that a step has seeded.
"""

import bdb
import contextlib
import multiprocessing
import os
import platform
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from elastic.data.loader import Loader
from elastic.data.source import Source
from elastic.errors import ClusterError
from elastic.protocol.membership import WorkerStatus
from elastic.protocol.worker import WorkerEvent, WorkerSpec
from elastic.step.vote import BoundaryRequest
from elastic.task import Task
from elastic.worker import hooks
from elastic.worker.connections import Connections
from elastic.worker.error_classification import report_failure
from elastic.worker.in_process import as_a_worker
from elastic.worker.lifecycle import Lifecycle
from elastic.worker.logs import log_phases, show_task_logs
from elastic.worker.mailbox import Mailbox
from elastic.worker.profiling import profile_phases
from elastic.worker.torch_settings import DEFAULTS, read_settings, unchanged_settings
from elastic.worker.train_loop import TrainLoop

_POLL_S = 0.005
_GRACE_S = 2.0
"""How long the end of a run waits for a load or a save that is still under way."""


class _RunEnded(BaseException):
    """Unwinds the worker where a cluster would kill it."""


class LocalMailbox(Mailbox):
    closed = False

    def close(self) -> None:
        """From any thread: end the worker at its next wait or step boundary."""
        self.closed = True
        self.update()

    def wait_until(self, condition: Callable[[], object], timeout_s: float | None = None) -> None:
        super().wait_until(lambda: self.closed or condition(), timeout_s)
        if self.closed:
            raise _RunEnded


class LocalWorker:
    """`serve_callbacks(seconds)` runs those that are due, after waiting so long for the first."""

    def __init__(
        self, spec: WorkerSpec, task: Task, serve_callbacks: Callable[[float], None]
    ) -> None:
        status = WorkerStatus(0, platform.node(), "127.0.0.1", pid=os.getpid())
        self.mailbox = LocalMailbox(status, spec.rules.beat_s, dict)
        self.spec = spec
        self.task = task
        self.serve_callbacks = serve_callbacks
        self.after_boot: Callable[[], None] = lambda: None
        self.error: BaseException | None = None
        """What ended the worker, with its frames."""
        self.held_loop: LocalTrainLoop | None = None
        """The loop that stands at a step boundary while callbacks run."""

    @property
    def wants_to_quit(self) -> bool:
        """Whether the Task has called `sys.exit()`, or its debugger was quit."""
        return isinstance(self.error, bdb.BdbQuit | SystemExit | KeyboardInterrupt)

    def run(self) -> None:
        """Return once the mailbox is closed or holds a failure, with the process as it was."""
        mailbox = self.mailbox
        callers = read_settings()
        with contextlib.ExitStack() as cleanup:
            device = cleanup.enter_context(as_a_worker(self.spec.config))
            cleanup.callback(hooks.install(mailbox))
            cleanup.callback(profile_phases(mailbox.phases))
            log_phases(mailbox)
            try:
                mailbox.wait_until(lambda: True)  # the run may have been stopped already
                lifecycle = LocalLifecycle(self, device, cleanup)
                self.after_boot()
                if warning := _lost_settings(callers):
                    mailbox.note(WorkerEvent("warning", warning))
                lifecycle.run()
            except _RunEnded:
                pass
            except bdb.BdbQuit:
                raise
            except Exception as error:
                self.error = error
                report_failure(mailbox, self.spec, error)


def _lost_settings(callers: dict[str, Any]) -> str:
    """A warning of settings that the caller has changed, and the Task has not."""
    now = read_settings()
    lost = [name for name, value in callers.items() if value not in (DEFAULTS[name], now[name])]
    return ", ".join(lost) and (
        f"This process has changed torch's {', '.join(lost)}, but a local run starts from the "
        "defaults, as a new worker does. Change such settings in Task.setup(), where they hold "
        "both here and on a cluster"
    )


class LocalLifecycle(Lifecycle):
    """Leaves the heap and the network alone. `cleanup` takes back all else that it starts."""

    def __init__(
        self, worker: LocalWorker, device: torch.device, cleanup: contextlib.ExitStack
    ) -> None:
        self._worker = worker
        self._cleanup = cleanup
        super().__init__(worker.spec, worker.mailbox, device)

    def _load_task(self) -> Task:
        self._cleanup.callback(self._close)
        task = self._worker.task
        self._cleanup.callback(show_task_logs(task, 0, self._spec.log_levels))
        return task

    def _open_loader(self, source: Source) -> Loader:
        loader = LocalLoader(source, self._spec.config.train.loader_workers)
        self._cleanup.callback(loader.close)
        return loader

    def _listen(self, connections: Connections) -> int:
        return -1  # it has no peers, and any port but 0 says that it has booted

    def _train_loop(self) -> Callable[..., TrainLoop]:
        return partial(LocalTrainLoop, self._worker)

    def _fail(self, error: BaseException) -> None:
        self._worker.error = error
        super()._fail(error)

    def _forget(self, error: BaseException) -> None:
        pass  # `pdb.pm()` needs its frames

    def _settle_heap(self) -> None:
        pass

    def _release_heap(self) -> None:
        pass

    def _close(self) -> None:
        self._saver.wait(_GRACE_S)
        if self._kernels:
            self._kernels.close()
        with contextlib.suppress(RuntimeError):  # a broken CUDA context must not hide its cause
            self._close_groups()
            self._drop_model()


class LocalTrainLoop(TrainLoop):
    def __init__(self, worker: LocalWorker, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._worker = worker

    def save_if_asked(self) -> None:
        """For a callback that waits for a checkpoint."""
        if (request := self._mailbox.requests.save) > self._served_request:
            self._settle()
            self._save(request, ends_generation=False, ends_run=False)

    def _cross_boundary(self, request: BoundaryRequest, owes_evaluation: bool) -> bool:
        goes_on = super()._cross_boundary(request, owes_evaluation)
        if goes_on:
            began = time.perf_counter()
            self._serve_callbacks(0)
            self._mailbox.pause_s += time.perf_counter() - began
        return goes_on

    def _await_callbacks(self) -> BoundaryRequest:
        self._mailbox.update()  # sends the evaluation's record at once
        while (request := self._boundary_request()).hold and not request.stop:
            self._serve_callbacks(_POLL_S)
        return super()._await_callbacks()

    def _serve_callbacks(self, timeout_s: float) -> None:
        self._mailbox.phases.enter("callbacks")
        self._worker.held_loop = self
        try:
            with unchanged_settings():  # on a cluster, callbacks have another process
                self._worker.serve_callbacks(timeout_s)
        finally:
            self._worker.held_loop = None
        if self._worker.mailbox.closed:
            raise _RunEnded


def _give_up() -> None:
    """The sample that has ended a child could end the caller's process too."""
    raise ClusterError("One of the run's loader processes died. Run again to resume.")


class LocalLoader(Loader):
    """Its children end with the run, and not with the process."""

    def __init__(self, source: Source, processes: int) -> None:
        others = set(multiprocessing.active_children())
        super().__init__(source, processes, on_loss=_give_up)
        self._children = set(multiprocessing.active_children()) - others
        for child in self._children:
            # Else a signal to the caller's process group would end them before the run saves.
            with contextlib.suppress(OSError):
                os.setpgid(child.pid or -1, 0)

    def close(self) -> None:
        for pool in self._pools:
            pool.shutdown(wait=False, cancel_futures=True)
        deadline = time.monotonic() + _GRACE_S
        for child in self._children:
            child.join(max(0.0, deadline - time.monotonic()))
            child.kill()
            child.join()
