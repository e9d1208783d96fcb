"""One `fit()`: opening the folder and the cluster, serving callbacks, and closing everything."""

from __future__ import annotations

import contextlib
import os
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

from elastic.callbacks import Callback
from elastic.config import Config
from elastic.control.server import serve
from elastic.driver import preflight
from elastic.driver.backend import Backend
from elastic.driver.callback_runner import CallbackRunner
from elastic.driver.compatibility import Compatibility
from elastic.driver.publisher import Publisher, log_event
from elastic.driver.signals import saving_on_signals
from elastic.driver.supervisor import Supervisor
from elastic.driver.task_section import with_task_section
from elastic.errors import CheckpointError, ElasticError
from elastic.events import Event
from elastic.protocol.driver import Fail, Message
from elastic.protocol.membership import Stop
from elastic.protocol.worker import WorkerSpec
from elastic.report.html import write_report
from elastic.result import Result
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from elastic.rundir.writer import RunWriter, storage_errors
from elastic.status import Controls
from elastic.task import Task
from elastic.util.copying import copy_as_pickled
from elastic.util.credentials import without_credentials
from elastic.util.hash_seed import VARIABLE, wanted_hash_seed
from elastic.util.serial import within

if TYPE_CHECKING:
    from elastic.driver.local_backend import LocalBackend

T = TypeVar("T")
_HURRY_S = 2.0


class _Abandoned(Exception):
    """Ends the supervisor when the thread of `fit()` no longer waits for it."""


class Session:
    """The thread of `fit()` runs the callbacks and a local run's worker, another the supervisor."""

    def __init__(self, task: Task, config: Config, callbacks: Sequence[Callback]) -> None:
        self._task = task
        self._config = config
        self._callbacks = callbacks
        self._pickled = preflight.pickled(task, config.run.local)
        self._location = preflight.run_location(config)
        self.folder = Folder.at(self._location)
        self.inbox: SimpleQueue[Message] = SimpleQueue()
        self.supervisor: Supervisor | None = None
        self.ended = threading.Event()
        self.hash_seed: int | None = None
        """The one that the checkpoint or the user asks for, known before the backend opens."""
        self._runner = CallbackRunner(callbacks, self.inbox.put)
        self._thread = threading.current_thread()
        self._local: LocalBackend | None = None

    def run(
        self, open_backend: Callable[[], AbstractContextManager[Backend]], controls: Controls
    ) -> Result:
        recorded = with_task_section(self._config, self._task)
        writer = RunWriter(self.folder, recorded, self.inbox.put, on_close=write_report)
        publisher = Publisher(writer, self._runner.queue.put)
        with saving_on_signals(lambda: self.inbox.put(Stop())) as take_signals_back:
            try:
                with contextlib.ExitStack() as stack:
                    stack.callback(self.ended.set)
                    supervisor = self._start(stack, writer, publisher, open_backend)
                    take_signals_back()  # Ray installs its own handlers as it starts
                    self._serve_controls(stack, controls)
                    finished = self._supervise(supervisor, publisher)
            except BaseException as error:
                self._close_after(error, writer)
                raise
            writer.close("finished" if finished else "stopped")
        newest = supervisor.newest_checkpoint
        checkpoint = writer.checkpoints / str(newest) if newest else None
        history = writer.history
        return Result(
            self.folder, checkpoint, history.table(), history.events, self._task, self._config
        )

    def _start(
        self,
        stack: contextlib.ExitStack,
        writer: RunWriter,
        publisher: Publisher,
        open_backend: Callable[[], AbstractContextManager[Backend]],
    ) -> Supervisor:
        config = self._config
        compatibility = Compatibility(self._task, self._config)
        resumed = writer.newest()
        if resumed:
            compatibility.resume_from(resumed[1], str(self.folder))
            newest = writer.checkpoints / str(resumed[0])
            lacks_some = self._read(self.folder, lambda: checkpoints.left_out(newest))
            if not (lacks_some or config.checkpoint.exclude):
                # The checkpoint has every weight, so the first ones may have been deleted since.
                config = replace(config, run=replace(config.run, init_from=None))
        if source := config.run.init_from:
            self._read(Folder.at(source), lambda: checkpoints.find_weights(source))
        generation = writer.open()
        self.hash_seed = wanted_hash_seed(resumed[1].get("hash_seed") if resumed else None)
        if config.run.local:
            config = preflight.with_one_worker(config)
            open_backend = self._open_local_backend
        backend = stack.enter_context(open_backend())
        compatibility.hash_seed = backend.hash_seed
        spec = WorkerSpec(
            task=self._pickled,
            config=config,
            rules=preflight.rules(config),
            folder=self._location,
            fit_id=writer.fit_id,
            use_gpu=backend.use_gpu,
            wait_for_callbacks=bool(self._callbacks),
            directory=os.getcwd(),
            import_path=preflight.import_path(),
            environment=backend.environment | {VARIABLE: str(backend.hash_seed or 0)},
            resumes=resumed is not None,
            log_levels=preflight.log_levels(),
        )
        supervisor = Supervisor(spec, backend, writer, publisher, compatibility, self.inbox)
        supervisor.start(resumed[0] if resumed else None, generation)
        if resumed:
            publisher.emit("resume", f"Resuming {self.folder} from step {supervisor.step}")
        else:
            publisher.emit("start", f"Starting {self.folder}")
        self.supervisor = supervisor
        return supervisor

    def _serve_controls(self, stack: contextlib.ExitStack, controls: Controls) -> None:
        def start() -> None:
            stack.enter_context(serve(controls, self.folder, self._config.control))

        if self._local and self._config.train.loader_workers:
            self._local.worker.after_boot = start  # gRPC's threads do not bear the loader's fork
        else:
            start()

    def _open_local_backend(self) -> LocalBackend:
        from elastic.driver.local_backend import LocalBackend  # imports torch

        self._local = LocalBackend(copy_as_pickled(self._task), self._runner.serve)
        return self._local

    def _read(self, folder: Folder, work: Callable[[], T]) -> T:
        with storage_errors(folder):
            return within(self._config.faults.startup_timeout_s, work, "faults.startup_timeout_s")

    def _supervise(self, supervisor: Supervisor, publisher: Publisher) -> bool:
        """Run the supervisor and the callbacks. True if the run reached its last step."""

        def work() -> None:
            try:
                supervisor.run()
                finished = supervisor.step == supervisor.status.total_steps > 0
                verb = "Finished" if finished else "Stopped"
                publisher.emit(
                    "finish" if finished else "stop", f"{verb} at step {supervisor.step}"
                )
                self._runner.queue.put(None)
            except BaseException as error:
                self._runner.queue.put(error)
            finally:
                self.ended.set()
                if self._local:
                    self._local.kill(0)

        thread = threading.Thread(target=work, name="elastic-supervisor", daemon=True)
        thread.start()
        try:
            if self._local:
                self._train_here(self._local)
            else:
                self._runner.serve_to_the_end()
        finally:
            self.inbox.put(Fail(_Abandoned()))
            thread.join(_HURRY_S)  # it has ended, unless a second signal came while storage hung
        return supervisor.step == supervisor.status.total_steps > 0

    def _train_here(self, local: LocalBackend) -> None:
        self._runner.serve(0)
        local.worker.run()
        try:
            self._runner.serve_to_the_end()
        except ElasticError as error:
            failure = local.with_frames(error)
        else:
            return
        raise failure

    def serve_save_request(self) -> None:
        """Call it while waiting for a checkpoint: a local run's callback holds up the worker."""
        if self._local is None or threading.current_thread() is not self._thread:
            return
        if loop := self._local.worker.held_loop:
            loop.save_if_asked()
        elif self.supervisor and not (self.supervisor.step or self.supervisor.newest_checkpoint):
            raise CheckpointError("The run has nothing to save yet.")

    def _close_after(self, error: BaseException, writer: RunWriter) -> None:
        failed = isinstance(error, Exception)
        text = without_credentials(str(error) or type(error).__name__)
        step = self.supervisor.step if self.supervisor else 0
        event = Event("failure" if failed else "stop", step, time.time(), text)
        writer.add_event(event)
        log_event(event)
        # Neither trouble with storage nor a callback may hide the first error.
        with contextlib.suppress(Exception):
            limit_s = self._config.faults.hang_timeout_s if failed else _HURRY_S
            within(limit_s, lambda: writer.close("failed" if failed else "stopped", text))
        for callback in self._callbacks if failed and self.supervisor else ():
            with contextlib.suppress(Exception):
                callback.on_event(event)
