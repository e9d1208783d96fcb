"""The driver's side of its connection to the coordinator, which may die at any moment."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

from elastic import errors
from elastic.driver.host import Link
from elastic.protocol import driver as d
from elastic.protocol.membership import End, Rules
from elastic.status import RunStatus

_RETRY_S = 0.1
_POLL_S = 0.01
_LEAST_START_S = 60.0


@dataclass(frozen=True)
class Served:
    """The callbacks have got this far. If training waits for that, it is `urgent`."""

    cursor: d.Cursor
    urgent: bool


Outgoing = d.Steering | Served | Future[Any] | None
"""One queue keeps the order, so a callback's stop arrives before its evaluation is released."""
Delivery = d.Item | End | errors.ElasticError


class Client:
    """Fetches on a thread of its own, and gives `deliver` each item and then how the run ended."""

    def __init__(
        self,
        link: Link,
        rules: Rules,
        report: d.Report,
        status: RunStatus,
        outgoing: SimpleQueue[Outgoing],
        deliver: Callable[[Delivery], None],
    ) -> None:
        self.status = status
        self.report = report
        self._link = link
        self._rules = rules
        self._outgoing = outgoing
        self._deliver = deliver
        self._cursor = report.served
        self._version = (0, 0)
        self._steered = 0
        self._has_ended = False
        self._error: errors.ElasticError | None = None
        self._thread = threading.Thread(target=self._run, name="elastic-client", daemon=True)
        self._thread.start()

    def ask(
        self,
        request: d.Request,
        timeout_s: float | None = None,
        meanwhile: Callable[[], None] = lambda: None,
    ) -> Any:
        """The answer of this or a later coordinator, or None after the timeout."""

        def check() -> None:
            if self._error or not self._thread.is_alive():
                raise self._error or errors.CheckpointError("The run has ended.")
            meanwhile()

        return ask(self._link, request, timeout_s, check)

    def finish(self) -> None:
        """Take in what is queued, and stop fetching."""
        self._outgoing.put(None)
        self._thread.join(2.0)

    def _run(self) -> None:
        try:
            self._loop()
        except Exception as error:
            if not isinstance(error, errors.ElasticError):
                error = errors.ClusterError(f"The coordinator is out of reach: {error}")
            self._error = error
            self._deliver(error)

    def _loop(self) -> None:
        rules = self._rules
        fetch = self._fetch()
        is_up = False  # until this coordinator has answered once, it may be starting
        silence_s = 0.0
        last = time.monotonic()
        while True:
            try:
                item: Outgoing | bool = self._outgoing.get(timeout=rules.beat_s)
            except Empty:
                item = False
            now = time.monotonic()
            silence_s += min(now - last, rules.beat_s)  # not while this process stood still
            last = now
            if item is None:
                return
            if isinstance(item, Served | d.Steering):
                self._report(item)
            elif item is fetch and isinstance(fetch.exception(), d.CoordinatorAway):
                is_up = False
                time.sleep(_RETRY_S)
                self._link.revive(frozen=False)
                fetch = self._fetch()
            elif item is fetch:
                self._take(fetch.result())
                is_up = True
                silence_s = 0.0
                fetch = self._fetch()
            if is_up and silence_s > rules.silence_timeout_s:
                is_up = False
                self._link.revive(frozen=True)
            if silence_s > max(rules.startup_timeout_s, _LEAST_START_S) + rules.silence_timeout_s:
                raise errors.ClusterError(
                    f"The run has had no coordinator for {silence_s:.0f} s "
                    "(faults.startup_timeout_s). Ray may be down, or unable to start it."
                )

    def _fetch(self) -> Future[Any]:
        fetch = self._link.send(d.Fetch(self.report, self._cursor, self._version))
        fetch.add_done_callback(self._outgoing.put)
        return fetch

    def _report(self, item: Served | d.Steering) -> None:
        if isinstance(item, Served):
            self.report = replace(self.report, served=item.cursor)
        else:
            self._steered += 1
            steering = (*self.report.steering, (self._steered, item))
            self.report = replace(self.report, steering=steering)
        if not isinstance(item, Served) or item.urgent:
            self._link.send(self.report)  # if this is lost, the next fetch repeats it

    def _take(self, update: d.Update | errors.ElasticError) -> None:
        if isinstance(update, errors.ElasticError):
            raise update
        is_same = update.workers_version == self._version
        status = replace(update.status, workers=self.status.workers) if is_same else update.status
        self.status = status
        self._version = update.workers_version
        unconfirmed = tuple(each for each in self.report.steering if each[0] > update.steered)
        self.report = replace(self.report, steering=unconfirmed)
        for item in update.items:
            self._cursor = item.cursor
            self._deliver(item)
        if update.end and not self._has_ended:
            self._has_ended = True
            self._deliver(update.end)


def ask(
    link: Link, request: d.Request, timeout_s: float | None, meanwhile: Callable[[], None]
) -> Any:
    """Make a call until some coordinator answers. Returns None after the timeout."""
    deadline = None if timeout_s is None else time.monotonic() + timeout_s
    answer = link.send(request)
    while not (wait([answer], _POLL_S).done and answer.exception() is None):
        if deadline is not None and time.monotonic() > deadline:
            return None
        meanwhile()
        if answer.done() and answer.exception() is not None:
            if not isinstance(answer.exception(), d.CoordinatorAway):
                answer.result()
            time.sleep(_RETRY_S)
            answer = link.send(request)
    if isinstance(answer.result(), errors.ElasticError):
        raise answer.result()
    return answer.result()
