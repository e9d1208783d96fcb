"""The driver's event loop.

Every message passes through one inbox and one thread, so the driver sees them in one order: once
it has carried out an eviction or a rollback, nothing from before can reach the history. The loop
only routes. The coordinator decides about membership, and each other job has its own class.
"""

import math
import time
from queue import Empty, SimpleQueue
from typing import assert_never

from elastic import errors
from elastic.driver.admission import Admission
from elastic.driver.backend import Backend
from elastic.driver.checkpointing import Checkpointing
from elastic.driver.compatibility import Compatibility
from elastic.driver.coordinator_channel import CoordinatorChannel
from elastic.driver.publisher import Publisher
from elastic.driver.run_status import StatusBoard
from elastic.driver.scaling import Scaling
from elastic.driver.worker_channels import WorkerChannels
from elastic.protocol import driver as d
from elastic.protocol import membership as m
from elastic.protocol import worker as w
from elastic.protocol.records import CheckpointId
from elastic.rundir.writer import RunWriter
from elastic.status import RunStatus


class Supervisor:
    """Other threads put messages into `inbox`, and read `status`, `step` and `newest_checkpoint`.

    All else belongs to the thread that calls `run`.
    """

    def __init__(
        self,
        spec: w.WorkerSpec,
        backend: Backend,
        writer: RunWriter,
        publisher: Publisher,
        compatibility: Compatibility,
        inbox: SimpleQueue[d.Message],
    ) -> None:
        self.embedded = backend.embedded
        self._spec = spec
        self._backend = backend
        self._writer = writer
        self._publisher = publisher
        self._inbox = inbox
        self._workers = WorkerChannels(backend, publisher.ledger, spec.rules.beat_s)
        self._coordinator = CoordinatorChannel(
            backend, spec.rules, spec.config.max_workers, publisher
        )
        self._admission = Admission(compatibility, writer, publisher, spec.rules.max_failures)
        self._scaling = Scaling(spec.config, self._coordinator, publisher)
        self._checkpointing = Checkpointing(
            spec.config, writer, publisher, compatibility, self._coordinator
        )
        self._board = StatusBoard(self._coordinator.snapshot, publisher, compatibility)
        self._now = 0.0
        """Seconds since `run` began, without those in which the driver itself stood still."""
        self._last_beat = 0.0
        self._ended = False
        self._error_after_save: errors.ElasticError | None = None

    @property
    def status(self) -> RunStatus:
        return self._board.status

    @property
    def step(self) -> int:
        """The last published step."""
        return self._publisher.step

    @property
    def newest_checkpoint(self) -> CheckpointId | None:
        return self._checkpointing.requests.newest

    def start(self, resumed: CheckpointId | None, last_generation: int) -> None:
        self._checkpointing.resume_from(resumed)
        if (origin := self._writer.fork.origin) and origin.draft:
            self._publisher.emit("fork", origin.describe())
        self._backend.start(self._spec, self._inbox.put)
        # The first workers need not wait for the coordinator to start and ask for them.
        self._workers.open(self._coordinator.first_workers(last_generation, self.step))
        self._coordinator.start()
        self._board.update(stopping=False)

    def run(self) -> None:
        """Return once the last checkpoint is whole, or a stop has found nothing to save."""
        failure = "The run ended with an error."
        try:
            self._loop()
            if self._error_after_save:
                raise self._error_after_save
            failure = ""
        finally:
            self._checkpointing.requests.answer(math.inf, failure)
            self._board.update(self._workers.requests.stop)
            self._backend.show(self.status)

    def _loop(self) -> None:
        beat_s = self._spec.rules.beat_s
        last = time.monotonic()
        while not self._ended:
            self._tick()
            try:
                message = self._inbox.get(timeout=beat_s / 4)
            except Empty:
                message = None
            # While the driver itself stood still, no worker was silent.
            real = time.monotonic()
            self._now += min(real - last, beat_s)
            last = real
            if message is not None:
                self._handle(message)
            for _ in range(self._inbox.qsize()):
                if not self._ended:
                    self._handle(self._inbox.get())

    def _tick(self) -> None:
        self._coordinator.tick(self._now)
        self._checkpointing.tick(self._now, self._board.is_at_rest)
        self._workers.request(self._now, save=self._checkpointing.requests.open_request)
        if self._now - self._last_beat >= self._spec.rules.beat_s:
            self._last_beat = self._now
            self._backend.show(self.status)
            self._workers.poll_unanswered()

    def _handle(self, message: d.Message) -> None:
        match message:
            case w.Heartbeat():
                if message.status.worker in self._workers:  # else it has been evicted
                    self._read_heartbeat(message)
            case m.Decision():
                commands = self._coordinator.answered(message)
                self._board.update(self._workers.requests.stop)
                for command in commands:
                    self._carry_out(command)
            case m.CoordinatorLost():
                self._coordinator.lost(message, self._now)
            case m.Unanswered():
                self._workers.missed(message.worker)
                self._coordinator.add(message)
            case m.Died() | m.Refuse():
                self._coordinator.add(message)
            case m.Scale():
                self._scaling.scale_on_request(message.workers)
            case m.Drain():
                self._scaling.drain(message, self.status.workers)
            case m.Stop():
                self._workers.request(self._now, stop=True)
                self._coordinator.add(message)
            case d.CallbacksDone():
                released = max(message.mark, self._workers.requests.released)
                self._workers.request(self._now, released=released)
            case d.SaveRequest():
                self._checkpointing.ask(self._board.is_at_rest, message.answer)
            case d.CheckpointOutcome():
                self._ended |= self._checkpointing.finish(
                    message, self._now, self._error_after_save
                )
            case d.StorageWarning():
                self._publisher.emit("warning", message.message)
            case d.Finish():
                self._ended = True
                self._checkpointing.require_all_saved()
            case d.SaveAndFail():
                if self._error_after_save is None:
                    self._error_after_save = message.error
                    self._handle(m.Stop())
            case d.Fail():
                raise message.error
            case _:
                assert_never(message)

    def _read_heartbeat(self, heartbeat: w.Heartbeat) -> None:
        # Records go first, so that the history never lacks the steps of a checkpoint.
        for record in self._publisher.publish(heartbeat.lineage, heartbeat.records):
            self._scaling.observe(record, self._now)
        self._board.update_figures()
        for note in heartbeat.notes:
            self._read_note(heartbeat.status, note)
        self._coordinator.add(heartbeat.status, heartbeat.urgent)
        self._workers.acknowledge(heartbeat, self._now)

    def _read_note(self, sender: m.WorkerStatus, note: w.Note) -> None:
        match note:
            case w.BuildSummary() | w.StorageUnusable():
                for message in self._admission.review(sender, note, self._coordinator.state):
                    self._handle(message)
            case w.WorkerEvent(kind="warning"):
                self._publisher.warn_once(note.message, note.step)
            case w.WorkerEvent():
                self._publisher.emit(note.kind, note.message, worker=note.worker)
            case w.CheckpointPart():
                self._checkpointing.add_part(note)

    def _carry_out(self, command: m.Command) -> None:
        match command:
            case m.Spawn():
                self._workers.open(command)
            case m.Kill():
                self._workers.close(command.worker)
            case m.Tell():
                plan = command.assignment.plan
                if plan and plan.lineage > self._publisher.lineage:
                    self._checkpointing.begin_lineage(plan)
                    self._workers.request(self._now, released=self._publisher.ledger.mark)
                assignment = self._checkpointing.with_checkpoint(command.assignment)
                self._workers.assign(command.worker, assignment)
            case m.Notice():
                self._announce(command)
            case m.End():
                self._end(command)

    def _announce(self, notice: m.Notice) -> None:
        details = dict(vars(notice))
        if notice.kind == "waiting":
            details["message"] = f"{notice.message} {self._backend.shortage()}"
            self._board.update(self._workers.requests.stop, waiting_for=details["message"])
        elif notice.kind == "join":
            self._admission.note_join()
        self._publisher.emit(**details)

    def _end(self, end: m.End) -> None:
        if end.error is None:
            self._writer.flush_queue()  # a manifest may be on its way
            self._inbox.put(d.Finish())
        elif end.starved:
            error = errors.ClusterError(f"{end.message} {self._backend.shortage()}")
            if not (self._coordinator.state.plan and self._checkpointing.has_unsaved_steps):
                raise error
            self._handle(d.SaveAndFail(error))
        else:
            raise getattr(errors, end.error, errors.ClusterError)(end.message)
