"""The connection to the run's driver, which may die, leave, or be followed by another."""

from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from elastic.coordinator.launch import RunJournal
from elastic.coordinator.publisher import Publisher
from elastic.coordinator.run_status import StatusBoard
from elastic.errors import ClusterError
from elastic.protocol import driver as d
from elastic.protocol.membership import Stop
from elastic.protocol.records import StepMark
from elastic.protocol.worker import WorkerSpec

_EVERYTHING = StepMark(lineage=1 << 62)
_GATHER_S = 0.1
"""Plain rows gather this long, so that fast steps do not each cost a call."""


class DriverChannel:
    """A driver is gone once its process is. Where that cannot be seen, silence tells."""

    def __init__(
        self, spec: WorkerSpec, journal: RunJournal, publisher: Publisher, board: StatusBoard
    ) -> None:
        self.is_open = not journal.is_new
        """The first callbacks wait for the control service, which they may call."""
        self._rules = spec.rules
        self._detached = spec.config.run.detached
        self._gather_s = 0.0 if spec.config.run.local else _GATHER_S
        self._journal = journal
        self._record = journal.record
        self._publisher = publisher
        self._board = board
        self._fetch: tuple[d.Fetch, Future[Any]] | None = None
        self._heard = self._record.now
        self._answered = self._record.now
        self._shown = board.version
        self._has_told_end = False

    def released(self) -> StepMark:
        """`Requests.released`."""
        record = self._record
        served = record.served
        if served.events >= record.last_rewind and served.step >= record.evaluated.step:
            record.released = max(record.released, record.evaluated)
        waits = record.driver.gates if self._detached else record.has_driver
        return record.released if waits else _EVERYTHING

    def answer(self, answer: Future[Any], value: object) -> None:
        self._journal.then(partial(answer.set_result, value))

    # Calls

    def attach(self, driver: d.Driver) -> d.Welcome | d.Occupied:
        record = self._record
        last = record.driver
        if last.id != driver.id:
            silence_s = record.now - self._heard
            is_there = record.has_driver and silence_s <= self._rules.silence_timeout_s
            if is_there or record.end or not self._detached:
                is_ending = bool(record.end or not record.has_driver)
                return d.Occupied(last, bool(last.process.is_running()), is_ending)
            record.driver = driver
            record.has_driver = True
            record.steered = 0
            where = f"process {driver.process.pid} on {driver.process.host}"
            self._publisher.emit("driver", f"A driver has attached ({where})")
        self._heard = record.now
        return d.Welcome(record.served, self._board.status, last.gates)

    def refusal(self, driver: str) -> ClusterError | None:
        """Any call of a driver's begins here."""
        record = self._record
        if driver != record.driver.id:
            process = record.driver.process
            return ClusterError(
                f"Another driver (process {process.pid} on {process.host}) has taken this run "
                "over, while this one was silent."
            )
        self._heard = record.now
        return None

    def read(self, report: d.Report) -> list[d.Steering]:
        """Returns the requests that are new."""
        record = self._record
        record.served = max(record.served, report.served, key=lambda at: (at.events, at.step))
        new = [request for number, request in report.steering if number > record.steered]
        if new:
            record.steered = report.steering[-1][0]
            self._journal.touch()
        return new

    def hold(self, fetch: d.Fetch, answer: Future[Any]) -> None:
        if self._fetch:
            self._fetch[1].set_exception(d.CoordinatorAway())
        self._fetch = fetch, answer

    def lose(self, how: str) -> list[d.Steering]:
        """Returns what the run must do without its driver."""
        self._record.has_driver = False
        self._journal.touch()
        if self._record.end:
            return []
        outcome = "Training goes on" if self._detached else "The run saves and ends"
        self._publisher.emit("driver", f"The driver {how}. {outcome}")
        return [] if self._detached else [Stop()]

    # The supervisor's loop

    def check(self) -> list[d.Steering]:
        """Call it once a beat."""
        record = self._record
        is_running = record.driver.process.is_running()
        silence_s = record.now - self._heard
        if not record.has_driver:
            if self._fetch and is_running is not False and silence_s < self._rules.beat_s * 2:
                record.has_driver = True  # it was only silent
                self._publisher.emit("driver", "The driver is back")
        elif is_running is False:
            return self.lose("has died")
        elif is_running is None and silence_s > self._rules.silence_timeout_s:
            return self.lose(f"has been silent for {silence_s:.0f} s")
        return []

    def forget_fetch(self) -> None:
        if self._fetch:
            self._fetch[1].set_exception(d.CoordinatorAway())
            self._fetch = None

    def serve(self) -> None:
        """Answer the open fetch: at once with news, soon with rows, and else after one beat."""
        if self._fetch is None:
            return
        fetch, answer = self._fetch
        record = self._record
        feed = self._publisher.feed
        waited_s = record.now - self._answered
        is_open = self.is_open or record.end
        has_events = feed.end.events > fetch.cursor.events
        has_rows = feed.end.step > fetch.cursor.step
        is_urgent = has_events or (has_rows and record.evaluated.step > fetch.cursor.step)
        has_news = is_open and (is_urgent or (has_rows and waited_s >= self._gather_s))
        items, are_all = feed.after(fetch.cursor) if has_news else ([], not has_rows)
        end = record.end if are_all else None
        has_changed = self._board.version != self._shown or (end and not self._has_told_end)
        if not (items or has_changed or waited_s >= self._rules.beat_s):
            return
        status = self._board.status
        version = (self._journal.epoch, self._board.version)
        if fetch.workers_version == version:
            status = replace(status, workers=())
        self._has_told_end = end is not None
        self.answer(answer, d.Update(items, status, version, record.steered, end))
        self._fetch = None
        self._answered = record.now
        self._shown = self._board.version
