"""A worker, whatever hosts it."""

import contextlib
import os
import signal
import threading
from collections.abc import Callable
from functools import partial

from elastic.protocol.membership import Assignment, WorkerStatus
from elastic.protocol.pings import Ping, start_ping
from elastic.protocol.worker import Heartbeat, MustLeave, Receipt, Requests, WorkerEvent, WorkerSpec
from elastic.util.ping import refusing_socket
from elastic.util.preemption import watch_for_notice
from elastic.worker import hooks
from elastic.worker.error_classification import report_failure
from elastic.worker.logs import log_phases
from elastic.worker.mailbox import Mailbox
from elastic.worker.process import enter_users_world, import_torch, prepare_torch
from elastic.worker.watchdog import Watchdog


class Worker:
    """Answers the coordinator from the start. torch and the Task load on the training thread."""

    def __init__(
        self, number: int, spec: WorkerSpec, node: str, address: str, gpu: int | None
    ) -> None:
        enter_users_world(spec)
        self._spec = spec
        ping_port = None
        with contextlib.suppress(OSError):  # its store will fail too, and report why
            self._refusing = refusing_socket(address)
            ping_port = self._refusing.getsockname()[1]
        status = WorkerStatus(number, node, address, pid=os.getpid(), ping_port=ping_port)
        self._mailbox = Mailbox(status, spec.rules.beat_s, self._diagnostics)
        self._collectives: Callable[[], int] = lambda: 0
        hooks.install(self._mailbox)
        log_phases(self._mailbox)
        training = threading.Thread(
            target=self._train, args=(gpu,), name="elastic-train", daemon=True
        )
        self._watchdog = Watchdog(self._mailbox, spec.rules, training)
        self._leave_when_told()
        training.start()

    def tell(self, message: Assignment | Requests | Ping) -> None:
        """Call it on another thread than `poll`, which is nearly always waiting."""
        if isinstance(message, Ping):
            start_ping(message, self._mailbox.status.node, self._mailbox.note)
        else:
            self._mailbox.tell(message)

    def poll(self, receipt: Receipt) -> Heartbeat:
        return self._mailbox.poll(receipt)

    def _leave_when_told(self) -> None:
        """SIGTERM drains this worker, and its cloud's notice its node."""
        note = self._mailbox.note
        faults = self._spec.config.faults
        if threading.current_thread() is threading.main_thread():
            leave = partial(note, MustLeave("it got SIGTERM"))
            # On a thread, since the signal may have interrupted a holder of the mailbox's lock.
            signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=leave).start())
            os.register_at_fork(
                after_in_child=partial(signal.signal, signal.SIGTERM, signal.SIG_DFL)
            )
            signal.pthread_sigmask(
                signal.SIG_UNBLOCK, [signal.SIGTERM]
            )  # an embedded Ray blocks it
        if faults.preemption_notices:
            watch_for_notice(
                faults.preemption_notices,
                faults.preemption_endpoint,
                on_notice=lambda notice: note(MustLeave(notice, with_node=True)),
                on_trouble=lambda message: note(WorkerEvent("warning", message)),
                stop=threading.Event(),
            )

    def _diagnostics(self) -> dict[str, object]:
        """The evidence by which the coordinator finds, and explains, a hang."""
        rules = self._spec.rules
        phase, seconds = self._mailbox.phases.read()
        late = phase != "idle" and seconds > min(rules.hang_timeout_s, rules.startup_timeout_s) / 2
        return {
            "collectives": self._collectives(),
            "stack": "".join(self._watchdog.stack().format()[-20:]) if late else "",
        }

    def _train(self, gpu: int | None) -> None:
        try:
            import_torch()
            from elastic.worker.lifecycle import Lifecycle
            from elastic.worker.profiling import profile_phases

            profile_phases(self._mailbox.phases)
            lifecycle = Lifecycle(self._spec, self._mailbox, prepare_torch(self._spec.config, gpu))
            self._collectives = lifecycle.collectives
            lifecycle.run()
        except BaseException as error:
            self._mailbox.update(intact=False)
            report_failure(self._mailbox, self._spec, error)
