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
from elastic.errors import CheckpointError, ClusterError, TaskError
from elastic.events import Event
from elastic.membership import messages as m
from elastic.membership.ledger import Mark
from elastic.membership.policy import Efficient
from elastic.run.archive import Archive, Committed, Trouble
from elastic.run.cluster import Cluster, CoordinatorLost, Decision
from elastic.run.coordination import Coordination
from elastic.run.identity import Identity
from elastic.run.overview import run_state, worker_infos
from elastic.run.publisher import Published, Publisher
from elastic.run.saves import Saves
from elastic.run.switchboard import Switchboard
from elastic.state.catalog import Name
from elastic.status import RunStatus
from elastic.worker.messages import (
    Job,
    Note,
    Profile,
    Remark,
    Report,
    Unfit,
    Written,
)


class Supervisor:
    """Other threads put into `inbox`: `Scale`, `Drain`, `Stop`, a `Mark` that the callbacks have
    seen, a Future for a checkpoint's name, or an exception that ends the run at once."""

    status: RunStatus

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
        self._inbox, config = inbox, job.config
        self.saves = Saves(config.checkpoint.every_s, config.mesh.size)
        self.embedded = cluster.embedded
        self._publisher = Publisher(archive, show)
        self.emit, self._ledger = self._publisher.emit, self._publisher.ledger
        self._workers = Switchboard(cluster, self._ledger, job.rules.beat_s)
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
            self._policy = Efficient(*limits, config.scaling.min_efficiency)

    def start(self, resumed: Name | None, generation: int) -> None:
        self.saves.newest = resumed
        self._ledger.restart(0, resumed.step if resumed else 0)
        self._cluster.start(self._job, self._inbox.put)
        memory = m.Memory(self._job.config.max_workers, generation, highest_step=self.step)
        # The first workers need not wait for the coordinator to start and ask for them.
        memory.next_worker = memory.target + self._job.rules.spares
        recall = m.Recall(memory, dict.fromkeys(range(memory.next_worker), m.Order()))
        self._workers.open(m.Spawn(tuple(recall.orders), frozenset()))
        self._coordination = Coordination(
            self._cluster, self._job.rules, recall, lambda text: self.emit("coordinator", text)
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
                for _ in range(self._inbox.qsize()):
                    if not self._ended:
                        self._take(self._inbox.get())
            if self._verdict:
                raise self._verdict
            failure = ""
        finally:
            self.saves.answer(math.inf, failure)
            self._update_status()
            self._cluster.show(self.status)

    def _tick(self) -> None:
        self._coordination.tick(self._now)
        self._archive.fail_overdue_commits()
        if self.saves.is_due(self._now, self.step):
            self._ask_to_save()
        self._workers.request(self._now, save=self.saves.request)
        if self._now - self._shown_at >= self._job.rules.beat_s:
            self._shown_at = self._now
            self._cluster.show(self.status)
            self._workers.redial()

    def _take(self, item: object) -> None:
        match item:
            case Report() if item.status.worker in self._workers:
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
            case Mark():
                self._workers.request(
                    self._now, released=max(item, self._workers.requests.released)
                )
            case Future():
                self._ask_to_save(item)
            case Committed():
                self._committed(item)
            case Trouble():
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

    def _read(self, report: Report) -> None:
        for record in self._publisher.publish(report.line, report.records):
            timing = (record.row["workers"], record.samples, record.seconds, self._now)
            if self._policy and (size := self._policy.observe(*timing)):
                self._scale(size, "by scaling.policy")
        self.status = replace(self.status, **self._figures())
        for note in report.notes:
            self._read_note(report.status, note)
        self._coordination.add(report.status, report.urgent)
        self._workers.acknowledge(report, self._now)

    def _read_note(self, sender: m.Status, note: Note) -> None:
        match note:
            case Profile():
                self._admit(sender, note)
            case Unfit():
                self._refuse(sender, note.reason, CheckpointError)
            case Remark(kind="warning"):
                self._publisher.warn_once(note.message)
            case Remark():
                self.emit(note.kind, note.message, worker=note.worker)
            case Written() if note.line == self._ledger.mark.line:
                if parts := self.saves.collect(note):
                    self._archive.commit(parts, self._identity.for_manifest())

    def _admit(self, sender: m.Status, profile: Profile) -> None:
        if self._identity.profile is None:
            for warning in self._identity.first_profile(profile):
                self._publisher.warn_once(warning)
            self._archive.accept_config()
        if difference := self._identity.differs(profile):
            advice = "A Task must build the same model and data on every worker."
            self._refuse(sender, f"{difference}. {advice}", TaskError)
        elif warning := self._identity.brings_second_hardware(profile):
            self._publisher.warn_once(warning)

    def _refuse(self, sender: m.Status, reason: str, kind: type[errors.ElasticError]) -> None:
        """At the start it is the set-up that is wrong. Later, it may be just this worker's node."""
        memory, error = (
            self._coordination.recall.memory,
            kind(f"Worker {sender.worker} was refused: {reason}"),
        )
        if not memory.began:
            raise error
        self._coordination.add(m.Refuse(sender.worker, reason))
        if sender.node in self._refused_nodes:
            return  # a node counts once, however many workers it has
        if memory.plan and all(member.node != sender.node for member in memory.plan.members):
            self._refused_nodes.add(sender.node)
            self._drain(m.Drain(nodes=frozenset([sender.node])))
        self._refusals += 1
        if self._refusals > self._job.rules.max_failures:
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
                self._workers.order(command.worker, self._with_checkpoint(command.order))
            case m.Notice():
                details = dict(vars(command))
                if command.kind == "waiting":
                    details["message"] = self._waiting_for = (
                        f"{command.message} {self._cluster.shortage()}"
                    )
                    self._update_status()
                elif command.kind == "join":
                    self._refusals = 0
                self.emit(**details)
            case m.End(error=None):
                self._archive.flush_queue()  # a manifest may be on its way
                self._inbox.put(_Finish())
            case m.End(starved=True):
                error = ClusterError(f"{command.message} {self._cluster.shortage()}")
                if not (self._coordination.recall.memory.plan and self.step > self.saves.step):
                    raise error
                self._save_and_fail(error)
            case m.End():
                raise getattr(errors, command.error or "", ClusterError)(command.message)

    def _with_checkpoint(self, order: m.Order) -> m.Order:
        """A plan without a holder of the state starts a new line, from the newest checkpoint."""
        plan = order.plan
        if plan is None or plan.holders:
            return order
        if plan.line > self._ledger.mark.line:
            if self._ledger.mark.line:  # else it was verified a moment ago
                found = self._archive.newest()
                self.saves.newest = found[0] if found else None
            name = self.saves.newest
            self._publisher.restart(plan.line, name.step if name else 0, bool(self.saves.parting))
            self._workers.request(self._now, released=self._ledger.mark)
            self._restoring = replace(plan, checkpoint=str(name) if name else None)
        return replace(order, plan=self._restoring)

    # Checkpoints

    def _ask_to_save(self, answer: Future[Name] | None = None) -> None:
        self.saves.ask(answer)
        if self.status.state not in ("starting", "waiting"):
            return
        self.saves.answer_at_rest(self.step, self._coordination.recall.memory.plan is not None)
        if (parting := self.saves.parting) and parting.failure:
            self._coordination.add(m.Resave(parting.written.name.generation))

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
                cause = f"{str(self._verdict).rstrip('.')}. " if self._verdict else ""
                raise CheckpointError(f"{cause}{failure}.{older}")
            self.emit("warning", failure)
        else:
            if committed.name == written.name:
                self.emit("checkpoint", f"Saved step {step}", step=step, seconds=written.pause_s)
            self._ended |= written.ends_run and written.line == self._ledger.mark.line
            if written.ends_generation:
                self._coordination.add(m.Saved(written.name.generation))
        self.saves.finish(committed, self._now)

    # Status

    def _figures(self) -> dict[str, Any]:
        meter, profile = self._publisher.meter, self._identity.profile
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
        state = run_state(recall.memory, self._workers.requests.stop, self._waiting_for)
        if state == "training":
            self._waiting_for = ""
        self.status = RunStatus(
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
