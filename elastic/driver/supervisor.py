"""The driver's event loop. Every message passes through it, so it sees them in one order:
once it has carried out an eviction or a rollback, nothing from before can reach the history."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from queue import Empty, SimpleQueue
from typing import Any

from elastic import errors
from elastic.driver.backend import Backend
from elastic.driver.checkpoint_requests import CheckpointRequests
from elastic.driver.compatibility import Compatibility
from elastic.driver.coordinator_channel import CoordinatorChannel
from elastic.driver.publisher import Published, Publisher
from elastic.driver.run_status import run_state, worker_infos
from elastic.driver.worker_channels import WorkerChannels
from elastic.errors import CheckpointError, ClusterError, TaskError
from elastic.events import Event
from elastic.membership.scaling_policy import EfficientPolicy
from elastic.protocol import membership as m
from elastic.protocol.driver import CheckpointOutcome, StorageWarning
from elastic.protocol.membership import CoordinatorLost, Decision
from elastic.protocol.records import CheckpointId, StepMark
from elastic.protocol.worker import (
    BuildSummary,
    CheckpointPart,
    Heartbeat,
    Note,
    StorageUnusable,
    WorkerEvent,
    WorkerSpec,
)
from elastic.rundir.writer import RunWriter
from elastic.status import RunStatus


class Supervisor:
    """Other threads put into `inbox`: `Scale`, `Drain`, `Stop`, a `StepMark` that callbacks have
    seen, a Future for a checkpoint's name, or an exception that ends the run at once."""

    status: RunStatus

    def __init__(
        self,
        spec: WorkerSpec,
        backend: Backend,
        writer: RunWriter,
        compatibility: Compatibility,
        inbox: SimpleQueue[object],
        show: Callable[[Published | Event], None],
    ) -> None:
        self._spec, self._backend, self._writer, self._compatibility = (
            spec,
            backend,
            writer,
            compatibility,
        )
        self._inbox, config = inbox, spec.config
        self.saves = CheckpointRequests(config.checkpoint.every_s, config.mesh.size)
        self.embedded = backend.embedded
        self._publisher = Publisher(writer, show)
        self.emit, self._ledger = self._publisher.emit, self._publisher.ledger
        self._workers = WorkerChannels(backend, self._ledger, spec.rules.beat_s)
        self._now = self._shown_at = 0.0
        self._waiting_for = ""
        self._refusals = 0
        """Since a worker last joined."""
        self._refused_nodes: set[str] = set()
        self._restoring: m.Plan | None = None
        self._ended = False
        self._verdict: errors.ElasticError | None = None
        """Raised once the state is saved."""
        self._policy = None
        if config.scaling.policy == "efficient":
            limits = (config.min_workers, config.max_workers, config.mesh.size)
            self._policy = EfficientPolicy(*limits, config.scaling.min_efficiency)

    def start(self, resumed: CheckpointId | None, generation: int) -> None:
        self.saves.newest = resumed
        self._ledger.restart(0, resumed.step if resumed else 0)
        self._backend.start(self._spec, self._inbox.put)
        state = m.CoordinatorState(
            self._spec.config.max_workers, generation, highest_step=self.step
        )
        # The first workers need not wait for the coordinator to start and ask for them.
        state.next_worker = state.target + self._spec.rules.spares
        snapshot = m.CoordinatorSnapshot(
            state, dict.fromkeys(range(state.next_worker), m.Assignment())
        )
        self._workers.open(m.Spawn(tuple(snapshot.assignments), frozenset()))
        self._coordination = CoordinatorChannel(
            self._backend, self._spec.rules, snapshot, lambda text: self.emit("coordinator", text)
        )
        self._update_status()

    @property
    def step(self) -> int:
        return self._ledger.mark.step

    def run(self) -> None:
        """Until the last checkpoint is whole, or a stop finds nothing to save."""
        beat_s, last = self._spec.rules.beat_s, time.monotonic()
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
                for _ in range(self._inbox.qsize()):
                    if not self._ended:
                        self._take(self._inbox.get())
            if self._verdict:
                raise self._verdict
            failure = ""
        finally:
            self.saves.answer(math.inf, failure)
            self._update_status()
            self._backend.show(self.status)

    def _tick(self) -> None:
        self._coordination.tick(self._now)
        self._writer.fail_overdue_commits()
        if self.saves.is_due(self._now, self.step):
            self._ask_to_save()
        self._workers.request(self._now, save=self.saves.request)
        if self._now - self._shown_at >= self._spec.rules.beat_s:
            self._shown_at = self._now
            self._backend.show(self.status)
            self._workers.redial()

    def _take(self, item: object) -> None:
        match item:
            case Heartbeat() if item.status.worker in self._workers:
                self._read(item)
            case Decision():
                commands = self._coordination.answered(item)
                self._update_status()
                for command in commands:
                    self._carry_out(command)
            case CoordinatorLost():
                self._coordination.lost(item, self._now)
            case m.Unanswered():
                self._workers.missed(item.worker)
                self._coordination.add(item)
            case m.Died():
                self._coordination.add(item)
            case m.Scale():
                self._policy = None  # the user's choice stands
                self._scale(item.workers, "on request")
            case m.Drain():
                self._drain(item)
            case m.Stop():
                self._workers.request(self._now, stop=True)
                self._coordination.add(item)
            case StepMark():
                self._workers.request(
                    self._now, released=max(item, self._workers.requests.released)
                )
            case Future():
                self._ask_to_save(item)
            case CheckpointOutcome():
                self._committed(item)
            case StorageWarning():
                self.emit("warning", item.message)
            case _Finish():
                self._ended, saved = True, self.saves.step
                if self.step > saved:
                    raise CheckpointError(
                        f"The workers were lost at step {self.step}, before the stop could save. "
                        f"Run again to go on from step {saved}."
                    )
            case BaseException():
                raise item

    # Workers

    def _read(self, heartbeat: Heartbeat) -> None:
        for record in self._publisher.publish(heartbeat.lineage, heartbeat.records):
            timing = (record.row["workers"], record.samples, record.seconds, self._now)
            if self._policy and (size := self._policy.observe(*timing)):
                self._scale(size, "by scaling.policy")
        self.status = replace(self.status, **self._figures())
        for note in heartbeat.notes:
            self._read_note(heartbeat.status, note)
        self._coordination.add(heartbeat.status, heartbeat.urgent)
        self._workers.acknowledge(heartbeat, self._now)

    def _read_note(self, sender: m.WorkerStatus, note: Note) -> None:
        match note:
            case BuildSummary():
                self._admit(sender, note)
            case StorageUnusable():
                self._refuse(sender, note.reason, CheckpointError)
            case WorkerEvent(kind="warning"):
                self._publisher.warn_once(note.message)
            case WorkerEvent():
                self.emit(note.kind, note.message, worker=note.worker)
            case CheckpointPart() if note.lineage == self._ledger.mark.lineage:
                if parts := self.saves.collect(note):
                    self._writer.commit(parts, self._compatibility.for_manifest())

    def _admit(self, sender: m.WorkerStatus, profile: BuildSummary) -> None:
        if self._compatibility.profile is None:
            for warning in self._compatibility.first_profile(profile):
                self._publisher.warn_once(warning)
            self._writer.accept_config()
        if difference := self._compatibility.differs(profile):
            advice = "A Task must build the same model and data on every worker."
            self._refuse(sender, f"{difference}. {advice}", TaskError)
        elif warning := self._compatibility.brings_second_hardware(profile):
            self._publisher.warn_once(warning)

    def _refuse(self, sender: m.WorkerStatus, reason: str, kind: type[errors.ElasticError]) -> None:
        """At the start it is the set-up that is wrong. Later, it may be just this worker's node."""
        state, error = (
            self._coordination.snapshot.state,
            kind(f"Worker {sender.worker} was refused: {reason}"),
        )
        if not state.began:
            raise error
        self._coordination.add(m.Refuse(sender.worker, reason))
        if sender.node in self._refused_nodes:
            return  # a node counts once, however many workers it has
        if state.plan and all(member.node != sender.node for member in state.plan.members):
            self._refused_nodes.add(sender.node)
            self._drain(m.Drain(nodes=frozenset([sender.node])))
        self._refusals += 1
        if self._refusals > self._spec.rules.max_failures:
            self._save_and_fail(error)

    def _save_and_fail(self, error: errors.ElasticError) -> None:
        if self._verdict is None:
            self._verdict = error
            self._take(m.Stop())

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
                self._workers.open(command)
            case m.Kill():
                self._workers.close(command.worker)
            case m.Tell():
                self._workers.assignment(command.worker, self._with_checkpoint(command.assignment))
            case m.Notice():
                details = dict(vars(command))
                if command.kind == "waiting":
                    details["message"] = self._waiting_for = (
                        f"{command.message} {self._backend.shortage()}"
                    )
                    self._update_status()
                elif command.kind == "join":
                    self._refusals = 0
                self.emit(**details)
            case m.End(error=None):
                self._writer.flush_queue()  # a manifest may be on its way
                self._inbox.put(_Finish())
            case m.End(starved=True):
                error = ClusterError(f"{command.message} {self._backend.shortage()}")
                if not (self._coordination.snapshot.state.plan and self.step > self.saves.step):
                    raise error
                self._save_and_fail(error)
            case m.End():
                raise getattr(errors, command.error or "", ClusterError)(command.message)

    def _with_checkpoint(self, assignment: m.Assignment) -> m.Assignment:
        """A plan without a holder of the state starts a new line, from the newest checkpoint."""
        plan = assignment.plan
        if plan is None or plan.holders:
            return assignment
        if plan.lineage > self._ledger.mark.lineage:
            if self._ledger.mark.lineage:  # else it was verified a moment ago
                found = self._writer.newest()
                self.saves.newest = found[0] if found else None
            name = self.saves.newest
            self._publisher.restart(
                plan.lineage, name.step if name else 0, bool(self.saves.parting)
            )
            self._workers.request(self._now, released=self._ledger.mark)
            self._restoring = replace(plan, checkpoint=str(name) if name else None)
        return replace(assignment, plan=self._restoring)

    # Checkpoints

    def _ask_to_save(self, answer: Future[CheckpointId] | None = None) -> None:
        self.saves.ask(answer)
        if self.status.state not in ("starting", "waiting"):
            return
        self.saves.answer_at_rest(self.step, self._coordination.snapshot.state.plan is not None)
        if (parting := self.saves.parting) and parting.failure:
            self._coordination.add(m.Resave(parting.part.name.generation))

    def _committed(self, committed: CheckpointOutcome) -> None:
        written, failure = committed.part, committed.failure
        step = written.name.step
        if failure:
            failure = f"The checkpoint of step {step} could not be written: {failure}"
            if written.ends_run:
                older = (
                    f" The newest whole one is of step {n.step}."
                    if (n := self.saves.newest)
                    else ""
                )
                cause = f"{str(self._verdict).rstrip('.')}. " if self._verdict else ""
                raise CheckpointError(f"{cause}{failure}.{older}")
            self.emit("warning", failure)
        else:
            if committed.name == written.name:
                self.emit("checkpoint", f"Saved step {step}", step=step, seconds=written.pause_s)
            self._ended |= written.ends_run and written.lineage == self._ledger.mark.lineage
            if written.ends_generation:
                self._coordination.add(m.Saved(written.name.generation))
        self.saves.finish(committed, self._now)

    # Status

    def _figures(self) -> dict[str, Any]:
        meter, profile = self._publisher.meter, self._compatibility.profile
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
        snapshot = self._coordination.snapshot
        state = run_state(snapshot.state, self._workers.requests.stop, self._waiting_for)
        if state == "training":
            self._waiting_for = ""
        self.status = RunStatus(
            state=state,
            waiting_for=self._waiting_for
            or ("workers to start" if state in ("starting", "waiting") else ""),
            generation=snapshot.state.generation,
            target_workers=snapshot.state.target,
            workers=worker_infos(snapshot),
            **self._figures(),
        )


class _Finish:
    """Comes behind whatever the archive had to say."""
