"""One `fit()`: launching a run or attaching to it, serving its callbacks, and seeing it closed."""

from __future__ import annotations

import contextlib
import math
import shlex
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING

import yaml

from elastic.callbacks import Callback
from elastic.config import Config, dump_config
from elastic.control.server import serve
from elastic.coordinator.controls import RunControls
from elastic.coordinator.launch import Launch
from elastic.driver import attaching, preflight
from elastic.driver.callback_runner import CallbackRunner, Left, gates, log_event
from elastic.driver.client import Client, Delivery, Outgoing, ask
from elastic.driver.host import Host, Link
from elastic.driver.launching import Launching
from elastic.driver.signals import saving_on_signals
from elastic.driver.tracking import Tracking
from elastic.errors import CheckpointError, ElasticError
from elastic.events import Event
from elastic.protocol import driver as d
from elastic.protocol.membership import Notice, Stop
from elastic.protocol.records import CheckpointId
from elastic.rundir.files import storage_limit_s
from elastic.rundir.lease import record_end
from elastic.rundir.storage import Folder
from elastic.status import RunStatus
from elastic.task import Task
from elastic.util.copying import copy_as_pickled
from elastic.util.credentials import without_credentials
from elastic.util.interrupts import is_forced
from elastic.util.processes import ProcessId
from elastic.util.serial import within

if TYPE_CHECKING:
    from elastic.driver.local_host import LocalHost

OpenHost = Callable[[int | None], AbstractContextManager[Host]]
"""Takes the hash seed that the run asks for."""
Finder = Callable[[str], AbstractContextManager[tuple[Launch, Link] | None]]
"""Looks for the launch of this id on the cluster, if there is a cluster to ask."""
_HURRY_S = 2.0
_TRACKERS_S = 5.0
"""After a signal, each tracker gets this long: whoever sent it may not wait."""


class Session:
    """The thread of `fit()` runs the callbacks and a local run's worker, and another the client."""

    def __init__(self, config: Config, location: str, callbacks: Sequence[Callback]) -> None:
        self.folder = Folder.at(location)
        self._config = config
        self._location = location
        self._tracking = Tracking(callbacks)
        self._trackers_warnings: list[str] = []
        self._outgoing: SimpleQueue[Outgoing] = SimpleQueue()
        self._runner = CallbackRunner(callbacks, self._outgoing.put)
        self._driver = d.Driver(
            uuid.uuid4().hex, ProcessId.own(), bool(callbacks), gates(callbacks)
        )
        self._thread = threading.current_thread()
        self._launching: Launching | None = None
        self._link: Link | None = None
        self._client: Client | None = None
        self._local: LocalHost | None = None
        self._is_embedded = False
        self._is_signalled = False
        self._is_over = False
        self._services = ExitStack()
        self.controls = RunControls(
            config=config,
            folder=self.folder,
            status=self._status,
            steer=self._outgoing.put,
            save=self._save,
            is_embedded=lambda: self._is_embedded,
        )

    def fit(self, task: Task, open_host: OpenHost, find: Finder) -> d.Closed:
        pickled = preflight.pickled(task, self._config.run.local)

        def start(stack: ExitStack) -> None:
            may_be_live = not self._config.run.local
            if fit_id := may_be_live and attaching.lasting_launch(self.folder, self._config):
                with ExitStack() as connection:
                    found = connection.enter_context(find(fit_id))
                    if found and self._attach(*found, task):
                        stack.enter_context(connection.pop_all())
                        return
            launching = Launching(task, self._config, self._location)
            self._launch(stack, launching, task, pickled, open_host)

        return self._run(start)

    def follow(self, launch: Launch, link: Link) -> d.Closed:
        """For `elastic attach`, which has no Task."""

        def start(_: ExitStack) -> None:
            if not self._attach(launch, link, None):
                raise d.RunGone(f"{self.folder} has just ended.")

        return self._run(start)

    def _run(self, start: Callable[[ExitStack], None]) -> d.Closed:
        with saving_on_signals(self._on_signal) as take_signals_back, ExitStack() as stack:
            stack.callback(setattr, self, "_is_over", True)
            stack.push(lambda _, error, __: self._end_tracking(error))
            try:
                start(stack)
                take_signals_back()  # Ray installs its own handlers as it starts
                if self._local:
                    self._train_here(self._local)
                else:
                    self._runner.serve_to_the_end()
            except Left:
                self._leave()
            except BaseException as error:
                self._close_after(error)
                raise
            else:
                status = self._status()
                closed = self._close(
                    "finished" if status.step == status.total_steps > 0 else "stopped"
                )
        return closed

    def _on_signal(self) -> str | None:
        self._is_signalled = True
        if self._runner.is_detached:
            self._runner.leave()
            run = shlex.quote(str(self.folder))
            return (
                f"The run goes on. `elastic attach {run}` follows it, and `elastic stop` ends it."
            )
        self._outgoing.put(Stop())
        self._runner.hurry()
        return None

    # Starting

    def _launch(
        self,
        stack: ExitStack,
        launching: Launching,
        task: Task,
        pickled: bytes,
        open_host: OpenHost,
    ) -> None:
        self._launching = launching
        launching.prepare()
        host: Host
        if self._config.run.local:
            from elastic.driver.local_host import LocalHost  # imports torch

            host = self._local = LocalHost(copy_as_pickled(task), self._runner.serve)
        else:
            host = stack.enter_context(open_host(launching.hash_seed))
        self._is_embedded = host.embedded
        launch, self._link = launching.launch(host, pickled, self._driver)
        self._runner.is_detached = self._config.run.detached and not self._is_signalled
        step = launch.resumed.step if launch.resumed else 0
        self._connect(launch, d.Cursor(0, step), self._status())

    def _attach(self, launch: Launch, link: Link, task: Task | None) -> bool:
        is_detached = launch.spec.config.run.detached
        warnings = attaching.differences(launch, task, self._config) if task and is_detached else []
        welcome = attaching.attach(launch, link, self._driver, lambda: self._is_signalled)
        if welcome is None:
            return False
        self._link = link
        self._runner.is_detached = True
        self.controls = replace(self.controls, config=launch.spec.config)
        if lacking := [name for name in welcome.gates if name not in self._driver.gates]:
            warnings.append(f"The last driver's callbacks do not run here: {', '.join(lacking)}")
        cursor = welcome.cursor
        events = [Event("warning", cursor.step, time.time(), warning) for warning in warnings]
        if cursor.events:  # these callbacks are new, and take up their work as after a resume
            message = f"Attached to {self.folder}, and going on from step {cursor.step}"
            events.insert(0, Event("resume", cursor.step, time.time(), message))
        for event in events:
            self._runner.deliver(d.Item(event, cursor))
        self._connect(launch, cursor, welcome.status)
        return True

    def _connect(self, launch: Launch, cursor: d.Cursor, status: RunStatus) -> None:
        assert self._link is not None
        report = d.Report(self._driver.id, cursor)
        rules = launch.spec.rules
        self._tracking.begin(
            self.folder, lambda: yaml.safe_load(dump_config(launch.recorded)), self._warn
        )
        self._client = Client(self._link, rules, report, status, self._outgoing, self._deliver)

    def _warn(self, message: str) -> None:
        """From a tracker's thread. Once the run has ended, the coordinator takes no more."""
        self._trackers_warnings.append(message)
        self._outgoing.put(Notice("warning", message))

    def _deliver(self, item: Delivery) -> None:
        self._runner.deliver(item)
        if self._local and not isinstance(item, d.Item):
            self._local.worker.mailbox.close()

    def _train_here(self, local: LocalHost) -> None:
        def serve_controls() -> None:
            try:
                self._services.enter_context(
                    serve(self.controls, self.folder, self._config.control)
                )
            except CheckpointError as error:
                message = f"No control service: {error}"
                self._runner.announce(Event("warning", self._status().step, time.time(), message))

        if self._config.train.loader_workers:
            local.worker.after_boot = serve_controls  # gRPC's threads do not bear the loader's fork
        else:
            serve_controls()
        self._runner.serve(None)  # the run's first event comes before the Task is set up
        local.worker.run()
        try:
            self._runner.serve_to_the_end()
        except ElasticError as error:
            failure = local.with_frames(error)
        else:
            return
        raise failure

    # Controls

    def _status(self) -> RunStatus:
        if self._client:
            return self._client.status
        is_local = self._config.run.local
        return RunStatus(
            state="starting",
            waiting_for="the worker to start" if is_local else "Ray to start",
            step=0,
            total_steps=0,
            loss=None,
            samples_per_s=0.0,
            generation=0,
            target_workers=1 if is_local else self._config.max_workers,
            stall_s=0.0,
            goodput=0.0,
            workers=(),
        )

    def _save(self, timeout_s: float | None) -> CheckpointId | None:
        began = time.monotonic()
        while self._client is None:
            if self._is_over:
                raise CheckpointError("The run ended before it could save.")
            if timeout_s is not None and time.monotonic() - began > timeout_s:
                return None
            time.sleep(0.01)
        return self._client.ask(d.Save(), timeout_s, self._serve_save_request)

    def _serve_save_request(self) -> None:
        """Call it while waiting for a checkpoint: a local run's callback holds up the worker."""
        if self._local is None or threading.current_thread() is not self._thread:
            return
        if loop := self._local.worker.held_loop:
            loop.save_if_asked()
        elif not (self._status().step or self._local.worker.spec.resumes):
            raise CheckpointError("The run has nothing to save yet.")

    # Ending

    def _end_tracking(self, error: BaseException | None) -> None:
        """The folder is closed by now, so trackers get its last rows and its true state."""
        step = self._status().step
        if error and is_forced(error):
            self._tracking.end(step, limit_s=0)
            return
        last = self._tracking.end(step, _TRACKERS_S if self._is_signalled else math.inf)
        for warning in [w for w in self._trackers_warnings if w not in self._runner.warned] + last:
            self._runner.announce(Event("warning", step, time.time(), warning))

    def _leave(self) -> None:
        assert self._client and self._link
        self._client.finish()
        ask(self._link, d.Leave(self._client.report), _HURRY_S, lambda: None)

    def _close(
        self, state: d.EndState, event: Event | None = None, limit_s: float | None = None
    ) -> d.Closed:
        assert self._client and self._link
        closed = None
        try:
            self._services.close()
            closed = self._client.ask(d.Close(self._driver.id, state, event), limit_s)
        finally:
            self._client.finish()
            self._link.destroy()
        for warning in closed.warnings if closed else ():
            self._runner.announce(warning)
        if closed is None:
            raise TimeoutError
        return closed

    def _close_after(self, error: BaseException) -> None:
        text = str(error) if isinstance(error, Exception) and str(error) else repr(error)
        end = self._runner.end
        if end and end.error and end.message not in text:  # a callback's error came first
            text = f"{text}. {end.message}"
        text = without_credentials(text)
        failed = isinstance(error, Exception) or bool(end and end.error)
        state: d.EndState = "failed" if failed else "stopped"
        status = self._status()
        if end and not failed and status.step == status.total_steps > 0:
            state = "finished"  # Tune stops a trial at its last report too
        event = Event("failure" if failed else "stop", status.step, time.time(), text)
        limit_s = _HURRY_S if is_forced(error) else 2 * storage_limit_s(self._config)
        # Neither trouble with storage nor a callback may hide the first error.
        with contextlib.suppress(Exception):
            if self._runner.is_detached and (end is None or is_forced(error)):
                self._leave()
            else:
                self._record(state, None if end and not failed else event, limit_s)
        if failed and self._client:
            self._runner.announce(event)
        else:
            log_event(event)

    def _record(self, state: d.EndState, event: Event | None, limit_s: float) -> None:
        launching = self._launching
        if launching and event and not launching.is_handed_over:
            launching.give_up(state, event, limit_s)
            return
        try:
            if self._client:
                self._close(state, event, limit_s)
                return
        except Exception:
            pass  # the coordinator could not record the end, so the driver does
        if launching:
            text = event.message if event else ""
            within(_HURRY_S, partial(record_end, self.folder, launching.fit_id, state, text))
