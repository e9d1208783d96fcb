"""The driver's event loop. Every message passes through it, so it sees them in one order:
once it has carried out an eviction or a rollback, nothing from before can reach the history."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import Any

from elastic import errors
from elastic.errors import CheckpointError, ClusterError, TaskError
from elastic.events import Event, Kind
from elastic.membership import messages as m
from elastic.membership.ledger import Ledger, Mark, Record
from elastic.membership.policy import Efficient
from elastic.run.archive import Archive, Committed, Trouble
from elastic.run.cluster import Cluster, CoordinatorLost, Decision, Unanswered
from elastic.run.coordination import Coordination
from elastic.run.identity import Identity
from elastic.run.meter import Meter
from elastic.run.overview import run_state, worker_infos
from elastic.run.saves import Saves
from elastic.state.catalog import Name
from elastic.status import RunStatus
from elastic.storage import without_credentials
from elastic.worker.messages import (
    Job,
    Note,
    Profile,
    Receipt,
    Remark,
    Report,
    Requests,
    Unfit,
    Written,
)


@dataclass(frozen=True)
class Published:
    mark: Mark
    row: dict[str, Any]


@dataclass
class _Line:
    """To one worker."""

    notes: int = 0
    told_at: float = -math.inf
    heard: bool = False
    unanswered: bool = False


class Supervisor:
    """Other threads put into `inbox`: `Scale`, `Drain`, `Stop`, a `Mark` that the callbacks have
    seen, a Future for a checkpoint's name, or an exception that ends the run at once."""

    def __init__(
        self,
        job: Job,
        cluster: Cluster,
        archive: Archive,
        identity: Identity,
        inbox: SimpleQueue[object],
        show: Callable[[Published | Event], None],
    ) -> None:
        self._job, self._cluster, self._archive, self._identity = job, cluster, archive, identity
        self._inbox, self._show, config = inbox, show, job.config
        self.saves = Saves(config.checkpoint.every_s, config.mesh.size)
        self._ledger, self._meter, self._requests = Ledger(), Meter(), Requests()
        self._lines: dict[int, _Line] = {}
        self._now = self._shown_at = 0.0
        self._waiting_for = ""
        self._warned: set[str] = set()
        self._refusals = 0
        self._restored: Name | None = None
        self._ended = False
        self._policy = None
        if config.scaling.policy == "efficient":
            limits = (config.min_workers, config.max_workers, config.mesh.size)
            self._policy = Efficient(*limits, config.scaling.min_efficiency)

    def start(self, resumed: Name | None, generation: int) -> None:
        self.saves.newest = resumed
        self._ledger.restart(0, resumed.step if resumed else 0)
        self._cluster.start(self._job, self._inbox.put)
        memory = m.Memory(self._job.config.max_workers, generation, highest_step=self.step)
        self._coordination = Coordination(
            self._cluster, self._job.rules, memory, lambda text: self.emit("coordinator", text)
        )
        self._update_status()

    @property
    def step(self) -> int:
        return self._ledger.mark.step

    def run(self) -> None:
        """Until the last checkpoint is whole, or a stop finds nothing to save."""
        beat_s, last = self._job.rules.beat_s, time.monotonic()
        failure = "The run ended with an error."
        try:
            while not self._ended:
                self._tick()
                try:
                    item = self._inbox.get(timeout=beat_s / 4)
                except Empty:
                    item = None
                # While the driver itself stood still, nobody was silent.
                real = time.monotonic()
                self._now, last = self._now + min(real - last, beat_s), real
                self._take(item)
                while not (self._ended or self._inbox.empty()):
                    self._take(self._inbox.get())
            failure = ""
        finally:
            self.saves.answer(math.inf, failure)
            self._update_status()
            self._cluster.show(self.status)

    def emit(self, kind: Kind, message: str, **details: Any) -> None:
        event = Event(kind, self.step, time.time(), without_credentials(message))
        event = replace(event, **details)
        self._archive.add_event(event)
        self._show(event)

    def _tick(self) -> None:
        self._coordination.tick(self._now)
        if self.saves.is_due(self._now, self.step):
            self.saves.ask()
        self._request(save=self.saves.request)
        if self._now - self._shown_at >= self._job.rules.beat_s:
            self._shown_at = self._now
            self._cluster.show(self.status)
            for worker, line in self._lines.items():
                if line.unanswered:
                    self._poll(worker)

    def _take(self, item: object) -> None:
        match item:
            case Report() if item.status.worker in self._lines:
                self._read(item)
            case Decision():
                commands = self._coordination.answered(item)
                self._update_status()
                for command in commands:
                    self._carry_out(command)
            case CoordinatorLost():
                self._coordination.lost(item, self._now)
            case Unanswered() if item.worker in self._lines:
                self._lines[item.worker].unanswered = True
            case m.Died():
                self._coordination.add(item)
            case m.Scale():
                self._policy = None  # the user's choice stands
                self._scale(item.workers, "on request")
            case m.Drain():
                self._drain(item)
            case m.Stop():
                self._request(stop=True)
                self._coordination.add(item)
            case Mark():
                self._request(released=max(item, self._requests.released))
            case Future():
                self.saves.ask(item)
                at_rest = self.saves.newest and self.saves.newest.step == self.step
                if self.status.state in ("starting", "waiting") and at_rest:
                    self.saves.answer(math.inf, "")
            case Committed():
                self._committed(item)
            case Trouble():
                self.emit("warning", item.message)
            case _Finish():
                self._ended = True
            case BaseException():
                raise item

    # Workers

    def _read(self, report: Report) -> None:
        worker, line = report.status.worker, self._lines[report.status.worker]
        records = self._ledger.accept(report.line, report.records)
        if records:
            self._publish(records)
        for note in report.notes:
            self._read_note(worker, note)
        line.notes, line.heard = line.notes + len(report.notes), True
        self._coordination.add(report.status, report.urgent)
        if (
            report.requests < self._requests.number
            and self._now - line.told_at > self._job.rules.beat_s
        ):
            line.told_at = self._now
            self._cluster.tell(worker, self._requests)
        self._poll(worker)

    def _poll(self, worker: int) -> None:
        self._lines[worker].unanswered = False
        self._cluster.poll(worker, Receipt(self._ledger.mark, self._lines[worker].notes))

    def _request(self, **changes: Any) -> None:
        if (changed := replace(self._requests, **changes)) != self._requests:
            self._requests = replace(changed, number=changed.number + 1)
            for worker, line in self._lines.items():
                if line.heard:
                    line.told_at = self._now
                    self._cluster.tell(worker, self._requests)

    def _publish(self, records: list[Record]) -> None:
        self._archive.add_rows([record.row for record in records])
        for record in records:
            row = record.row
            if (stall_s := self._meter.add(record)) is not None:
                end = row["time"] - record.seconds
                message = f"Training stood still for {stall_s:.2f} s"
                self.emit("stall", message, step=record.step - 1, time=end, seconds=stall_s)
            self._show(Published(Mark(self._ledger.mark.line, record.step), row))
            if self._policy and (
                size := self._policy.observe(
                    row["workers"], record.samples, record.seconds, self._now
                )
            ):
                self._scale(size, "by scaling.policy")
        self.status = replace(self.status, **self._figures())

    def _read_note(self, worker: int, note: Note) -> None:
        match note:
            case Profile():
                self._admit(worker, note)
            case Unfit():
                self._refuse(worker, note.reason, CheckpointError)
            case Remark(kind="warning"):
                self._warn_once(note.message)
            case Remark():
                self.emit(note.kind, note.message, worker=note.worker)
            case Written() if note.line == self._ledger.mark.line:
                if parts := self.saves.collect(note):
                    self._archive.commit(parts, self._identity.for_manifest())

    def _admit(self, worker: int, profile: Profile) -> None:
        if self._identity.profile is None:
            for warning in self._identity.first_profile(profile):
                self._warn_once(warning)
        if difference := self._identity.differs(profile):
            advice = "A Task must build the same model and data on every worker."
            self._refuse(worker, f"{difference}. {advice}", TaskError)
        elif warning := self._identity.brings_second_hardware(profile):
            self._warn_once(warning)

    def _refuse(self, worker: int, reason: str, error: type[errors.ElasticError]) -> None:
        """At the start it is the set-up that is wrong. Later, it may be just this worker's node."""
        self._refusals += 1
        if (
            not self._coordination.recall.memory.began
            or self._refusals > self._job.rules.max_failures
        ):
            raise error(f"Worker {worker} was refused: {reason}")
        self._coordination.add(m.Refuse(worker, reason))

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.emit("warning", message)

    # The coordinator

    def _scale(self, workers: int, why: str) -> None:
        self._coordination.add(m.Scale(workers))
        self.emit(
            "scale", f"Going to {workers} worker{'s' * (workers != 1)}, {why}", workers=workers
        )

    def _drain(self, drain: m.Drain) -> None:
        self._coordination.add(drain)
        for node in sorted(drain.nodes & {worker.node for worker in self.status.workers}):
            self.emit("drain", f"Node {node[:12]} is being drained", node=node)
        for worker in sorted(drain.workers):
            self.emit("drain", f"Worker {worker} is being drained", worker=worker)

    def _carry_out(self, command: m.Command) -> None:
        match command:
            case m.Spawn():
                self._cluster.spawn(command.workers, command.avoid_nodes)
                for worker in command.workers:
                    self._lines[worker] = _Line()
                    self._poll(worker)
            case m.Kill():
                del self._lines[command.worker]
                self._cluster.kill(command.worker)
            case m.Tell() if command.worker in self._lines:
                self._cluster.tell(command.worker, self._with_checkpoint(command.order))
            case m.Notice():
                details = dict(vars(command))
                if command.kind == "waiting":
                    details["message"] = self._waiting_for = (
                        f"{command.message} {self._cluster.shortage()}"
                    )
                    self._update_status()
                self.emit(**details)
            case m.End(error=None):
                self._archive.newest()  # waits for a manifest that is being written
                self._inbox.put(_Finish())
            case m.End():
                shortage = f" {self._cluster.shortage()}" if command.starved else ""
                raise getattr(errors, command.error or "", ClusterError)(command.message + shortage)

    def _with_checkpoint(self, order: m.Order) -> m.Order:
        """A plan without a holder of the state starts a new line, from the newest checkpoint."""
        plan = order.plan
        if plan is None or plan.holders:
            return order
        if plan.line > self._ledger.mark.line:
            self._start_line(plan.line)
        name = self._restored
        return replace(order, plan=replace(plan, checkpoint=str(name) if name else None))

    def _start_line(self, line: int) -> None:
        first, reached = self._ledger.mark.line == 0, self.step
        if not first:  # else it was verified a moment ago
            found = self._archive.newest()
            self.saves.newest = found[0] if found else None
        self._restored = self.saves.newest
        step = self._restored.step if self._restored else 0
        self._ledger.restart(line, step)
        self._archive.rewind(step)
        self._request(released=self._ledger.mark)
        self._meter.undo(reached - step)
        if not first:
            source = "the checkpoint" if self._restored else "the seed"
            self.emit(
                "rollback",
                f"No whole replica is left. Going on from {source} at step {step}; "
                f"{reached - step} steps repeat",
            )

    def _committed(self, committed: Committed) -> None:
        written, failure = committed.written, committed.failure
        step = written.name.step
        if failure:
            failure = f"The checkpoint of step {step} could not be written: {failure}"
            if written.ends_run:
                older = (
                    f" The newest whole one is of step {n.step}."
                    if (n := self.saves.newest)
                    else ""
                )
                raise CheckpointError(f"{failure}.{older}")
            self.emit("warning", failure)
        else:
            self.emit("checkpoint", f"Saved step {step}", step=step, seconds=written.pause_s)
            self._ended |= written.ends_run and written.line == self._ledger.mark.line
            if written.ends_generation:
                self._coordination.add(m.Saved(written.name.generation))
        self.saves.finish(written, failure, self._now)

    # Status

    def _figures(self) -> dict[str, Any]:
        meter, profile = self._meter, self._identity.profile
        return {
            "step": self.step,
            "total_steps": profile.total_steps if profile else 0,
            "loss": meter.loss,
            "samples_per_s": meter.samples_per_s,
            "stall_s": meter.stall_s,
            "goodput": meter.goodput,
        }

    def _update_status(self) -> None:
        """A new value each time, so that other threads can read it without a lock."""
        recall = self._coordination.recall
        state = run_state(recall.memory, self._requests.stop, self._waiting_for)
        if state == "training":
            self._waiting_for = ""
        self.status: RunStatus = RunStatus(
            state=state,
            waiting_for=self._waiting_for
            or ("workers to start" if state in ("starting", "waiting") else ""),
            generation=recall.memory.generation,
            target_workers=recall.memory.target,
            workers=worker_infos(recall),
            **self._figures(),
        )


class _Finish:
    """Comes behind whatever the archive had to say."""
