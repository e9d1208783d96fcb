"""A worker, whatever hosts it. It answers at once; torch and the Task load on its own thread."""

import os
import threading
from collections.abc import Callable

from elastic.protocol.membership import Assignment, WorkerStatus
from elastic.protocol.worker import Heartbeat, Receipt, Requests, WorkerSpec
from elastic.worker import hooks
from elastic.worker.error_classification import report_failure
from elastic.worker.mailbox import Mailbox
from elastic.worker.process import enter_users_world, import_torch
from elastic.worker.watchdog import Watchdog


class Worker:
    def __init__(
        self, number: int, spec: WorkerSpec, node: str, address: str, gpu: int | None
    ) -> None:
        enter_users_world(spec)
        self._spec = spec
        self._mailbox = Mailbox(
            WorkerStatus(number, node, address, pid=os.getpid()), spec.rules.beat_s
        )
        hooks.install(self._mailbox)
        self._collectives: Callable[[], int] = int
        thread = threading.Thread(target=self._live, args=(gpu,), name="elastic-train", daemon=True)
        self._watchdog = Watchdog(self._mailbox, spec.rules, thread)
        self._mailbox.observe = self._observe
        thread.start()

    def tell(self, message: Assignment | Requests) -> None:
        self._mailbox.tell(message)

    def poll(self, receipt: Receipt) -> Heartbeat:
        return self._mailbox.poll(receipt)

    def _observe(self) -> dict[str, object]:
        rules, (phase, seconds) = self._spec.rules, self._mailbox.phases.read()
        late = phase != "idle" and seconds > min(rules.hang_timeout_s, rules.startup_timeout_s) / 2
        return {
            "collectives": self._collectives(),
            "stack": "".join(self._watchdog.stack().format()[-20:]) if late else "",
        }

    def _live(self, gpu: int | None) -> None:
        try:
            import_torch()
            from elastic.worker.lifecycle import Lifecycle

            life = Lifecycle(self._spec, self._mailbox, gpu)
            self._collectives = life.collectives
            life.run()
        except BaseException as error:
            report_failure(self._mailbox, self._spec, error)
