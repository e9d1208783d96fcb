"""The driver's side of checkpoints: when to save, making one whole, and which to restore."""

from concurrent.futures import Future
from dataclasses import replace

from elastic.config import Config
from elastic.driver.checkpoint_requests import CheckpointRequests
from elastic.driver.compatibility import Compatibility
from elastic.driver.coordinator_channel import CoordinatorChannel
from elastic.driver.publisher import Publisher
from elastic.errors import CheckpointError, ElasticError
from elastic.protocol.driver import CheckpointOutcome
from elastic.protocol.membership import Assignment, Plan, Resave, Saved
from elastic.protocol.records import CheckpointId
from elastic.protocol.worker import CheckpointPart
from elastic.rundir.writer import RunWriter


class Checkpointing:
    """Each worker of one replica writes a part. With all parts in, the writer adds the manifest.

    `at_rest` means that nothing trains, so that no step boundary will come to serve a request.
    """

    def __init__(
        self,
        config: Config,
        writer: RunWriter,
        publisher: Publisher,
        compatibility: Compatibility,
        coordinator: CoordinatorChannel,
    ) -> None:
        self.requests = CheckpointRequests(config.checkpoint.every_s)
        self._replica_size = config.mesh.size
        self._writer = writer
        self._publisher = publisher
        self._compatibility = compatibility
        self._coordinator = coordinator
        self._parts: dict[CheckpointId, dict[int, CheckpointPart]] = {}
        """Of each unfinished checkpoint, the parts that are in, by position."""
        self._restoring: Plan | None = None
        """The plan that began the current lineage, with its checkpoint filled in."""

    @property
    def has_unsaved_steps(self) -> bool:
        return self._publisher.step > self.requests.saved_step

    # Saving

    def tick(self, now: float, at_rest: bool) -> None:
        self._writer.fail_overdue_commits()
        if self.has_unsaved_steps and self.requests.timer_is_due(now):
            self.ask(at_rest)

    def ask(self, at_rest: bool, answer: Future[CheckpointId] | None = None) -> None:
        self.requests.ask(answer)
        if not at_rest:
            return
        state_is_held = self._coordinator.state.plan is not None
        self.requests.answer_at_rest(self._publisher.step, state_is_held)
        if (final := self.requests.final) and final.failure:
            self._coordinator.add(Resave(final.part.name.generation))

    def add_part(self, part: CheckpointPart) -> None:
        if part.lineage != self._publisher.lineage:
            return
        parts = self._parts.setdefault(part.name, {})
        parts[part.position] = part
        if len(parts) == self._replica_size:
            self._parts = {name: each for name, each in self._parts.items() if name > part.name}
            in_order = [parts[position] for position in sorted(parts)]
            self._writer.commit(in_order, self._compatibility.for_manifest())

    def finish(self, outcome: CheckpointOutcome, now: float, cause: ElasticError | None) -> bool:
        """True if this was the run's last checkpoint. `cause` is an error that ends the run."""
        part = outcome.part
        step = part.name.step
        if outcome.failure:
            failure = f"The checkpoint of step {step} could not be written: {outcome.failure}"
            if part.ends_run:
                newest = self.requests.newest
                older = f" The newest whole one is of step {newest.step}." if newest else ""
                before = f"{str(cause).rstrip('.')}. " if cause else ""
                raise CheckpointError(f"{before}{failure}.{older}")
            self._publisher.emit("warning", failure)
        else:
            if outcome.name == part.name:
                message = f"Saved step {step}"
                self._publisher.emit("checkpoint", message, step=step, seconds=part.pause_s)
            if part.ends_generation:
                self._coordinator.add(Saved(part.name.generation))
        self.requests.finish(outcome, now)
        return part.ends_run and part.lineage == self._publisher.lineage

    def require_all_saved(self) -> None:
        if self.has_unsaved_steps:
            raise CheckpointError(
                f"The workers were lost at step {self._publisher.step}, before the stop could "
                f"save. Run again to go on from step {self.requests.saved_step}."
            )

    # Restoring

    def resume_from(self, checkpoint: CheckpointId | None) -> None:
        """Before the first plan, with the checkpoint that `fit()` has found and verified."""
        self.requests.newest = checkpoint
        self._publisher.ledger.restart(0, self.requests.saved_step)

    def begin_lineage(self, plan: Plan) -> None:
        """No member of this plan holds the state: go back to the newest whole checkpoint."""
        if self._publisher.lineage:  # the first plan's checkpoint was verified a moment ago
            found = self._writer.newest()
            self.requests.newest = found[0] if found else None
        planned = self.requests.final is not None
        self._publisher.restart(plan.lineage, self.requests.saved_step, planned)
        if summary := self._compatibility.summary:
            manifest = self._compatibility.for_manifest()
            self._writer.begin_span(self.requests.saved_step, summary, manifest)
        newest = self.requests.newest
        self._restoring = replace(plan, checkpoint=str(newest) if newest else None)

    def with_checkpoint(self, assignment: Assignment) -> Assignment:
        """The assignment, with the checkpoint filled in if its plan must restore one."""
        if assignment.plan is None or assignment.plan.holders:
            return assignment
        return replace(assignment, plan=self._restoring)
