"""One coordinator's life: the journal, the folder's writer, the control service, the supervisor."""

import contextlib
import threading
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any

from elastic.config import ControlConfig
from elastic.control.server import serve
from elastic.coordinator.backend import Backend
from elastic.coordinator.controls import RunControls
from elastic.coordinator.launch import Launch
from elastic.coordinator.supervisor import Supervisor
from elastic.errors import ClusterError, ConfigError, ElasticError
from elastic.membership.journal import Journal
from elastic.protocol.driver import CoordinatorAway, Request, Save, Steering
from elastic.protocol.inbox import Call, Fail, Halt, Message, Opened, Trouble
from elastic.protocol.worker import MustLeave
from elastic.report.html import write_report
from elastic.rundir import throw_away
from elastic.rundir.storage import Folder
from elastic.rundir.writer import RunWriter
from elastic.util.preemption import watch_for_notice
from elastic.util.serial import Serial

_CONFIRM_S = 8.0
"""How long the control service waits for a request to reach the journal."""


class RunOwner:
    """Owns a run from its launch or its predecessor's death on. Any thread may `submit`."""

    def __init__(self, launch: Launch, backend: Backend) -> None:
        self._launch = launch
        self._backend = backend
        self._inbox: SimpleQueue[Message] = SimpleQueue()
        self._open_calls: set[Future[Any]] = set()
        self._lock = threading.Lock()
        self._over = threading.Event()
        self._services = contextlib.ExitStack()
        self._side = Serial("elastic-control")
        self._folder = Folder.at(launch.spec.folder)
        self._journal = Journal(backend.store, launch.first_record)
        claim = launch.claim(self._journal.epoch, backend.embedded)
        report = (lambda _: None) if launch.spec.is_thrown_away else write_report
        self._writer = RunWriter(self._folder, launch.recorded, self._inbox.put, claim, report)
        self._writer.note_newest(self._journal.record.newest, launch.damaged)
        self.supervisor = Supervisor(
            launch, self._journal, backend, self._writer, self._inbox, self._end_services
        )

    def submit(self, request: Request) -> Future[Any]:
        answer: Future[Any] = Future()
        answer.set_running_or_notify_cancel()
        with self._lock:
            if self._over.is_set():
                answer.set_exception(CoordinatorAway())
                return answer
            self._open_calls.add(answer)
        answer.add_done_callback(self._open_calls.discard)
        self._inbox.put(Call(request, answer))
        return answer

    def run(self) -> None:
        """Return once the run is over, and nothing of it is needed. Raises `Superseded`."""
        self._side.submit(self._start_services)
        try:
            self.supervisor.run()
            if self._launch.spec.is_thrown_away and not self._journal.record.has_driver:
                throw_away.remove(self._folder)
        finally:
            with self._lock:
                self._over.set()
            self._writer.abandon()
            self._side.submit(self._services.close)
            self._side.finish(wait=False)
            for answer in list(self._open_calls):
                with contextlib.suppress(Exception):  # another thread has just answered it
                    answer.set_exception(CoordinatorAway())

    def halt(self) -> None:
        self._inbox.put(Halt())

    def _start_services(self) -> None:
        config = self._launch.spec.config
        post = self._inbox.put
        if cloud := config.faults.preemption_notices:
            watch_for_notice(
                cloud,
                config.faults.preemption_endpoint,
                on_notice=lambda notice: post(MustLeave(notice, with_node=True)),
                on_trouble=lambda message: post(Trouble(message, once=True)),
                stop=self._over,
            )
        # A local run's driver serves instead, once its loader has forked.
        if self._writer.wait_until_open() and not config.run.local:
            controls = RunControls(
                config=config,
                folder=self._folder,
                status=lambda: self.supervisor.board.status,
                steer=self._steer,
                save=lambda timeout_s: self._ask(Save(), timeout_s),
                is_embedded=lambda: self._backend.embedded,
            )
            self._serve(controls, config.control)
        post(Opened())

    def _serve(self, controls: RunControls, control: ControlConfig) -> None:
        post = self._inbox.put
        try:
            self._services.enter_context(serve(controls, self._folder, control))
        except ConfigError as error:
            if self._journal.is_new:
                post(Fail(error))
            elif control == ControlConfig():
                post(Trouble(f"No control service: {error}"))
            else:  # the address or the certificate may be those of the first coordinator's node
                post(Trouble(f"{error} It serves on this machine's loopback address instead"))
                self._serve(controls, ControlConfig())
        except Exception as error:
            post(Trouble(f"No control service: {error}"))

    def _end_services(self) -> None:
        if self._writer.is_open:
            self._side.submit(self._services.close).result()

    def _steer(self, request: Steering) -> None:
        self._ask(request, _CONFIRM_S)

    def _ask(self, request: Request, timeout_s: float | None) -> Any:
        answer = self.submit(request)
        if not wait([answer], timeout_s).done:
            return None
        if answer.exception():
            raise ClusterError("The coordinator is being replaced. Try again.")
        if isinstance(answer.result(), ElasticError):
            raise answer.result()
        return answer.result()
