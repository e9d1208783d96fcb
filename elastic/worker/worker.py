"""A worker, whatever hosts it."""

import os
import threading
from collections.abc import Callable

from elastic.protocol.membership import Assignment, WorkerStatus
from elastic.protocol.worker import Heartbeat, Receipt, Requests, WorkerSpec
from elastic.worker import hooks
from elastic.worker.error_classification import report_failure
from elastic.worker.logs import log_phases
from elastic.worker.mailbox import Mailbox
from elastic.worker.process import enter_users_world, import_torch, prepare_torch
from elastic.worker.watchdog import Watchdog


class Worker:
    """Answers the driver from the start. torch and the Task load on the training thread."""

    def __init__(
        self, number: int, spec: WorkerSpec, node: str, address: str, gpu: int | None
    ) -> None:
        enter_users_world(spec)
        self._spec = spec
        status = WorkerStatus(number, node, address, pid=os.getpid())
        self._mailbox = Mailbox(status, spec.rules.beat_s, self._diagnostics)
        self._collectives: Callable[[], int] = lambda: 0
        hooks.install(self._mailbox)
        log_phases(self._mailbox)
        training = threading.Thread(
            target=self._train, args=(gpu,), name="elastic-train", daemon=True
        )
        self._watchdog = Watchdog(self._mailbox, spec.rules, training)
        training.start()

    def tell(self, message: Assignment | Requests) -> None:
        """Call it on another thread than `poll`, which is nearly always waiting."""
        self._mailbox.tell(message)

    def poll(self, receipt: Receipt) -> Heartbeat:
        return self._mailbox.poll(receipt)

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
            report_failure(self._mailbox, self._spec, error)
