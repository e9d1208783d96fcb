"""The coordinator's event loop.

Every message passes through one inbox and one thread, so the coordinator sees them in one order:
once it has carried out an eviction or a rollback, nothing from before can reach the history. Each
round takes in what has come, decides, writes the journal, and only then acts. The loop only routes.
The state machine decides about membership, and each other job has its own class.
"""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, assert_never

from elastic.coordinator.admission import Admission
from elastic.coordinator.backend import Backend
from elastic.coordinator.checkpointing import Checkpointing
from elastic.coordinator.closing import Closing, as_end
from elastic.coordinator.decisions import Decisions
from elastic.coordinator.driver_channel import DriverChannel
from elastic.coordinator.launch import Launch, RunJournal
from elastic.coordinator.publisher import Publisher
from elastic.coordinator.run_status import StatusBoard
from elastic.coordinator.scaling import Scaling
from elastic.coordinator.worker_channels import LOOKS_PER_BEAT, WorkerChannels
from elastic.membership.journal import Superseded
from elastic.protocol import driver as d
from elastic.protocol import inbox as i
from elastic.protocol import membership as m
from elastic.protocol import worker as w
from elastic.protocol.pings import PingResult
from elastic.rundir.writer import RunWriter

_JOURNAL_S = 4.0
"""The journal is written at least this often: it has the clock, and tells of a successor."""
_YOUNG_S = 10.0
"""Coordinators that keep dying before this age, and before any new step, end the run."""


class Supervisor:
    """Other threads put messages into `inbox`, and read `board.status` and `rounds`."""

    def __init__(
        self,
        launch: Launch,
        journal: RunJournal,
        backend: Backend,
        writer: RunWriter,
        inbox: SimpleQueue[i.Message],
        before_close: Callable[[], None],
    ) -> None:
        spec = self._spec = launch.spec
        record = self._record = journal.record
        compatibility = launch.compatibility
        self._journal = journal
        self._backend = backend
        self._writer = writer
        self._inbox = inbox
        publisher = self._publisher = Publisher(journal, writer)
        decisions = self.decisions = Decisions(journal, spec.rules)
        self._workers = WorkerChannels(
            backend, journal, lambda: publisher.ledger.mark, spec.rules.beat_s
        )
        self._admission = Admission(compatibility, backend.store, writer, publisher)
        self._scaling = Scaling(spec.config, record, decisions, publisher)
        self._checkpointing = Checkpointing(
            spec.config, journal, writer, publisher, compatibility, decisions
        )
        self.board = StatusBoard(record, publisher, compatibility, spec.rules.only_evaluates)
        self._driver = DriverChannel(spec, journal, publisher, self.board)
        self._closing = Closing(journal, writer, before_close)
        self._born = (record.now, record.published)
        self._last_beat = record.now
        self._last_write = record.now
        self.rounds = 0
        self._has_failed = False
        self._is_halted = False

    def run(self) -> None:
        """Return once the folder is closed and no driver is left to tell, or after a `Halt`."""
        self.take_over()
        beat_s = self._spec.rules.beat_s
        last = time.monotonic()
        while not (self._is_halted or (self._closing.is_done and not self._record.has_driver)):
            try:
                messages = [self._inbox.get(timeout=beat_s / LOOKS_PER_BEAT)]
            except Empty:
                messages = []
            messages += [self._inbox.get() for _ in range(self._inbox.qsize())]
            now = time.monotonic()
            self.round(messages, now - last)
            last = now

    def take_over(self) -> None:
        self._guarded(self._take_over)
        self.round([], 0.0)

    def round(self, messages: list[i.Message], elapsed_s: float) -> None:
        self.rounds += 1
        # While the coordinator itself stood still, nobody was silent.
        self._record.now += min(elapsed_s, self._spec.rules.beat_s)
        for message in messages:
            self._guarded(partial(self._handle, message))
        if not self._is_halted:
            self._guarded(self._tick)
            self._guarded(self._journal.commit)

    def _guarded(self, work: Callable[[], None]) -> None:
        """An error of the supervisor's own ends the run too, after one try at saving."""
        try:
            work()
        except Superseded:
            raise
        except Exception as error:
            if self._record.end and self._has_failed:
                raise
            if self._has_failed:
                self._end(self.decisions.state.failure or as_end(error))
            self._has_failed = True
            self.decisions.add(as_end(error))

    def _take_over(self) -> None:
        record = self._record
        wanted = () if record.end else record.snapshot.assignments
        existing = self._backend.start(self._spec, self._inbox.put, wanted)
        if record.end:
            return
        for death in self._workers.take_over(existing):
            self.decisions.add(death)
        if self._journal.is_new:
            return
        self._publisher.emit("coordinator", "The coordinator was lost, and a new one takes over")
        record.takeovers += 1
        if record.takeovers > self._spec.rules.max_failures + 1:
            message = f"The coordinator was lost {record.takeovers} times in a row, as it started."
            self.decisions.add(m.End("ClusterError", message))

    def _tick(self) -> None:
        record = self._record
        if record.now - self._last_beat >= self._spec.rules.beat_s:
            self._beat()
        if not record.end:
            self._checkpointing.tick(self.board.is_at_rest)
            for overdue in self._workers.newly_overdue():
                self.decisions.add(overdue)
        while not record.end and (commands := self.decisions.decide()) is not None:
            for command in commands:
                self._carry_out(command)
            self._checkpointing.sweep()
            self.board.update()
        self._workers.request(
            stop=self.decisions.state.stopping,
            save=self._checkpointing.requests.open_request,
            released=self._driver.released(),
        )
        if record.end and not record.has_driver:
            self._closing.begin_alone(self.board.status)
        self._driver.serve()

    def _beat(self) -> None:
        record = self._record
        self._last_beat = record.now
        self._backend.show(self.board.status)
        self._workers.poll_unanswered()
        for request in self._driver.check():
            self._steer(request)
        born_at, born_step = self._born
        if record.now - born_at > _YOUNG_S or record.published > born_step:
            record.takeovers = 0
        if record.now - self._last_write >= _JOURNAL_S:
            self._last_write = record.now
            self._journal.touch()

    def _handle(self, message: i.Message) -> None:
        match message:
            case i.Halt():
                self._is_halted = True
            case i.Call():
                self._answer(message.request, message.answer)
            case i.Opened():
                self._driver.is_open = True
            case _ if self._record.end:
                pass
            case w.Heartbeat():
                if message.status.worker in self._workers:  # else it has been evicted
                    self._read_heartbeat(message)
            case m.Unanswered():
                self._workers.missed(message.worker)
                self.decisions.add(message)
            case m.Died() | PingResult():
                self.decisions.add(message)
            case m.Drain():
                self._drain(message)
            case w.MustLeave():
                self._drain(m.Drain(nodes=frozenset([self._backend.node])), message.reason)
            case m.Restore():
                self._checkpointing.found(message)
            case i.Stored():
                self._publisher.note_stored(message)
            case i.CheckpointOutcome():
                if end := self._checkpointing.finish(message):
                    self._end(end)
            case i.Trouble(once=True):
                self._publisher.warn_once(message.message)
            case i.Trouble():
                self._publisher.emit("warning", message.message)
            case i.Finish():
                self._end(message.end if message.end.error else self._checkpointing.after_loss())
            case i.Fail():
                self.decisions.add(as_end(message.error))
            case i.FolderLost():
                self._end(as_end(message.error))
            case _:
                assert_never(message)

    # The driver and the control service

    def _answer(self, request: d.Request, answer: Future[Any]) -> None:
        driver = self._driver
        report = request.report if isinstance(request, d.Fetch | d.Leave) else request
        if isinstance(report, d.Report | d.Close) and (refusal := driver.refusal(report.driver)):
            driver.answer(answer, refusal)
            return
        for each in driver.read(report) if isinstance(report, d.Report) else ():
            self._steer(each)
        match request:
            case d.Fetch():
                driver.hold(request, answer)
            case d.Attach():
                self._journal.then(self._writer.flush_soon)  # callbacks may read the history
                reply = driver.attach(request.driver)
                self._journal.then(partial(self._writer.after_queue, answer.set_result, reply))
            case d.Save() if self._record.end:
                self._checkpointing.requests.ask(answer)
                self._refuse_saves()
            case d.Save():
                self._checkpointing.ask(self.board.is_at_rest, answer)
            case d.Close():
                self._end(m.End(), announce=False)
                self._closing.begin(request.state, request.event, answer)
            case _:
                if isinstance(request, d.Leave):
                    driver.forget_fetch()
                    for each in driver.lose("has left"):
                        self._steer(each)
                elif not isinstance(request, d.Report):
                    self._steer(request)
                driver.answer(answer, None)

    def _steer(self, request: d.Steering) -> None:
        if self._record.end:
            return
        match request:
            case m.Scale():
                self._scaling.scale_on_request(request.workers)
            case m.Drain():
                self._drain(request)
            case m.Stop() if self._spec.rules.only_evaluates:
                self._end(m.End(), announce=False)  # there is nothing to save
            case m.Stop():
                self.decisions.add(request)
            case m.Notice():
                self._carry_out(request)

    def _drain(self, drain: m.Drain, reason: str = "") -> None:
        if self._backend.node in drain.nodes - self.decisions.state.drained_nodes:
            self._checkpointing.ask(self.board.is_at_rest)  # the driver may well go with it
        self._scaling.drain(drain, self.board.status.workers, reason)

    # The workers

    def _read_heartbeat(self, heartbeat: w.Heartbeat) -> None:
        self._workers.acknowledge(heartbeat)
        self.decisions.add(heartbeat.status, heartbeat.urgent)
        # Records go first, so that the history never lacks the steps of a checkpoint.
        for record in self._publisher.publish(heartbeat.lineage, heartbeat.records):
            self._scaling.observe(record, self._record.now)
        if heartbeat.status.share and heartbeat.status.scored[1]:
            self._record.scored = heartbeat.status.scored
        self.board.update_figures()
        for note in heartbeat.notes:
            self._read_note(heartbeat.status, note)

    def _read_note(self, sender: m.WorkerStatus, note: w.Note) -> None:
        match note:
            case w.BuildSummary() | w.StorageUnusable():
                if refusal := self._admission.review(sender.worker, note):
                    self.decisions.add(refusal)
            case w.WorkerEvent(kind="warning"):
                self._publisher.warn_once(note.message, note.step)
            case w.WorkerEvent():
                self._publisher.emit(note.kind, note.message, worker=note.worker)
            case w.CheckpointPart():
                if note.is_last_step:
                    self._record.last_step = note.name.step
                    self.board.update_figures()
                self._checkpointing.add_part(note)
            case PingResult():
                self.decisions.add(note)
            case w.ScoresFile():
                self._record.scores = note
                self._end(m.End(), announce=False)
            case w.MustLeave(with_node=True):
                self._drain(m.Drain(nodes=frozenset([sender.node])), note.reason)
            case w.MustLeave():
                self._drain(m.Drain(workers=frozenset([sender.worker])), note.reason)

    # Decisions

    def _carry_out(self, command: m.Command) -> None:
        match command:
            case m.Spawn():
                self._journal.then(self._writer.renew_probe)
                self._workers.open(command)
            case m.Kill():
                self._workers.close(command.worker)
                self._checkpointing.note_kill()
            case m.Tell():
                plan = command.assignment.plan
                if plan and plan.lineage > self._publisher.lineage:
                    self._checkpointing.begin_lineage(plan)
                self._workers.assign(command.worker, command.assignment)
            case m.SendPing():
                self._workers.ping(command)
            case m.Notice(kind="waiting"):
                message = f"{command.message} {self._backend.shortage()}"
                self.board.update(waiting_for=message)
                self._publisher.emit("waiting", message)
            case m.Notice():
                self._publisher.emit(**{k: v for k, v in vars(command).items() if v is not None})
                if command.kind == "drain" and command.node and self._backend.embedded:
                    message = f"{command.message}, and the embedded Ray has no other node."
                    self.decisions.add(m.End("ClusterError", message))
            case m.FindCheckpoint():
                self._journal.then(partial(self._writer.find_newest, command))
            case m.SaveNow():
                self._checkpointing.ask(at_rest=False)
            case m.End():
                self._journal.then(partial(self._writer.finish_after_commits, command))

    def _end(self, end: m.End, announce: bool = True) -> None:
        """Every run ends here, once there is nothing more that can be saved."""
        record = self._record
        if record.end:
            return
        if end.starved:
            end = replace(end, message=f"{end.message} {self._backend.shortage()}")
        record.end = end
        self._journal.touch()
        self._refuse_saves()
        self._workers.close_all()
        self.board.update()
        self._backend.show(self.board.status)
        if announce and not end.error:
            finished = record.published == self.board.status.total_steps > 0
            message = f"{'Finished' if finished else 'Stopped'} at step {record.published}"
            self._publisher.emit("finish" if finished else "stop", message)

    def _refuse_saves(self) -> None:
        is_saved = self._record.newest and not self._checkpointing.has_unsaved_steps
        failure = "" if is_saved else "The run ended before it could save."
        self._checkpointing.requests.answer(math.inf, failure)
