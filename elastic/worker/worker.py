"""A worker, whatever hosts it. It answers at once; torch and the Task load on its own thread."""

import os
import threading
from collections.abc import Callable

from elastic.membership.messages import Order, Status
from elastic.worker.desk import Desk
from elastic.worker.messages import Job, Receipt, Report, Requests
from elastic.worker.process import enter_users_world, import_torch
from elastic.worker.triage import report_failure
from elastic.worker.watchdog import Watchdog


class Worker:
    def __init__(self, number: int, job: Job, node: str, address: str, gpu: int | None) -> None:
        enter_users_world(job)
        self._job = job
        self._desk = Desk(Status(number, node, address, pid=os.getpid()), job.rules.beat_s)
        self._collectives: Callable[[], int] = int
        thread = threading.Thread(target=self._live, args=(gpu,), name="elastic-train", daemon=True)
        self._watchdog = Watchdog(self._desk, job.rules, thread)
        self._desk.observe = self._observe
        thread.start()

    def tell(self, message: Order | Requests) -> None:
        self._desk.tell(message)

    def poll(self, receipt: Receipt) -> Report:
        return self._desk.poll(receipt)

    def _observe(self) -> dict[str, object]:
        rules, (phase, seconds) = self._job.rules, self._desk.pulse.read()
        late = phase != "idle" and seconds > min(rules.hang_timeout_s, rules.startup_timeout_s) / 2
        return {
            "collectives": self._collectives(),
            "stack": "".join(self._watchdog.stack().format()[-20:]) if late else "",
        }

    def _live(self, gpu: int | None) -> None:
        try:
            import_torch()
            from elastic.worker.life import Life

            life = Life(self._job, self._desk, gpu)
            self._collectives = life.collectives
            life.run()
        except BaseException as error:
            report_failure(self._desk, self._job, error)
