"""The coordinator's side of checkpoints: when to save, making one whole, and clearing up."""

from concurrent.futures import Future
from functools import partial
from typing import Any

from elastic.config import Config
from elastic.coordinator.checkpoint_requests import CheckpointRequests
from elastic.coordinator.compatibility import Compatibility
from elastic.coordinator.decisions import Decisions
from elastic.coordinator.launch import RunJournal
from elastic.coordinator.publisher import Publisher
from elastic.protocol.inbox import CheckpointOutcome
from elastic.protocol.membership import Committing, End, Plan, Resave, Restore, Saved
from elastic.protocol.records import CheckpointId
from elastic.protocol.worker import CheckpointPart
from elastic.rundir.writer import RunWriter

_RESAVE_S = 20.0
"""How soon waiting workers try a failed save again. A drained one cannot make way before."""


class Checkpointing:
    """Each worker of one replica writes a part. With all parts in, the writer adds the manifest.

    `at_rest` means that nothing trains, so that no step boundary will come to serve a request.
    """

    def __init__(
        self,
        config: Config,
        journal: RunJournal,
        writer: RunWriter,
        publisher: Publisher,
        compatibility: Compatibility,
        decisions: Decisions,
    ) -> None:
        self.requests = CheckpointRequests(journal, config.checkpoint.every_s)
        self._replica_size = config.mesh.size
        self._rules = decisions.coordinator.rules
        self._journal = journal
        self._record = journal.record
        self._writer = writer
        self._publisher = publisher
        self._compatibility = compatibility
        self._decisions = decisions
        self._swept: tuple[int, set[CheckpointId]] | None = None
        """The generation and the saves under way at the last sweep, while more may be left."""
        self._may_have_leftovers = not journal.is_new
        if publisher.lineage:
            self._begin_span(self._record.span_step)
        for name in sorted(self._record.parts):  # an earlier coordinator may have got this far
            self._commit(name)

    @property
    def has_unsaved_steps(self) -> bool:
        return self._publisher.step > self.requests.saved_step

    # Saving

    def tick(self, at_rest: bool) -> None:
        self._writer.fail_overdue()
        if self.has_unsaved_steps and self.requests.timer_is_due():
            self.ask(at_rest)
        elif at_rest and self._record.now - self._record.last_save >= _RESAVE_S:
            self._save_again()

    def ask(self, at_rest: bool, answer: Future[Any] | None = None) -> None:
        self.requests.ask(answer)
        if not at_rest:
            return
        state_is_held = self._decisions.state.plan is not None
        self.requests.answer_at_rest(self._publisher.step, state_is_held)
        self._save_again()

    def _save_again(self) -> None:
        final = self._record.final
        if final and final.failure and self._decisions.state.resave < final.part.name.generation:
            self._decisions.add(Resave(final.part.name.generation))

    def add_part(self, part: CheckpointPart) -> None:
        state = self._decisions.state
        # Once the checkpoint to go back to is being chosen, no newer one may prune it.
        if part.lineage == self._publisher.lineage and not (state.finding or state.restore):
            self._publisher.keep_rows()
            self._record.parts.setdefault(part.name, {})[part.position] = part
            self._commit(part.name)

    def _commit(self, name: CheckpointId) -> None:
        parts = self._record.parts.get(name, {})
        if len(parts) == self._replica_size:
            in_order = [parts[position] for position in sorted(parts)]
            manifest = self._compatibility.for_manifest() | {"progress": parts[0].progress}
            trusted = None
            if look_back := self._rules.look_back_steps:
                trusted = max(self._decisions.state.trusted_step, name.step - look_back)
            self._journal.then(partial(self._writer.commit, in_order, manifest, trusted))
            self._note_commits()

    def _note_commits(self) -> None:
        parts = self._record.parts
        steps = [name.step for name in parts if len(parts[name]) == self._replica_size]
        self._decisions.add(Committing(max(steps, default=0)))

    def finish(self, outcome: CheckpointOutcome) -> End | None:
        """How the run ends, if this was its last checkpoint."""
        part = outcome.part
        step = part.name.step
        record = self._record
        record.parts = {name: each for name, each in record.parts.items() if name > part.name}
        self._note_commits()
        ends_run = part.ends_run and part.lineage == self._publisher.lineage
        end = self._decisions.state.failure or End()
        if outcome.failure:
            failure = f"The checkpoint of step {step} could not be written: {outcome.failure}"
            if ends_run and not part.salvaged:
                ends_run = False  # the fault may be that worker's node's, or may pass
                self._decisions.add(end)
            if ends_run:
                end = self._unsaved(end, failure)
            else:
                self._publisher.emit("warning", failure)
        else:
            if outcome.name == part.name:
                message = f"Saved step {step}"
                self._publisher.emit("checkpoint", message, step=step, seconds=part.pause_s)
            self._decisions.add(Saved(step, part.name.generation if part.ends_generation else 0))
        self.requests.finish(outcome)
        if ends_run and not end.error and record.stopped_at > step:
            return self._unsaved_stop(record.stopped_at)
        return end if ends_run else None

    def _unsaved(self, end: End, failure: str) -> End:
        newest = self._record.newest
        older = f" The newest whole one is of step {newest.step}." if newest else ""
        if end.error == "TaskError":
            return End(end.error, f"{end.message}\n\n{failure}.{older}")
        before = f"{end.message.rstrip('.')}. " if end.error else ""
        return End("CheckpointError", f"{before}{failure}.{older}")

    def after_loss(self) -> End:
        """How a stop ends that has found no worker with a state."""
        step = max(self._publisher.step, self._record.stopped_at)
        return self._unsaved_stop(step) if step > self.requests.saved_step else End()

    def _unsaved_stop(self, step: int) -> End:
        cause = f"The workers were lost at step {step}, before the stop could save"
        if self._record.is_distrusted:
            cause = f"The state of step {step} may hold wrong numbers, so the stop did not save it"
        advice = f"Run again to go on from step {self.requests.saved_step}"
        return End("CheckpointError", f"{cause}. {advice}.")

    # Leftovers

    def note_kill(self) -> None:
        self._may_have_leftovers = True
        self._swept = None

    def sweep(self) -> None:
        """After a decision: have the files of saves removed that a lost worker left unfinished.

        A generation begins once all have left the last, so their statuses name every older save
        that is still under way.
        """
        snapshot = self._record.snapshot
        generation = snapshot.state.generation
        if not self._may_have_leftovers:
            return
        under_way = {each.saving for each in snapshot.statuses.values() if each.saving}
        under_way = {name for name in under_way if name.generation < generation}
        if (generation, under_way) != self._swept:
            is_last = self._swept is not None and generation > self._swept[0] and not under_way
            self._may_have_leftovers = not is_last
            self._swept = generation, under_way
            self._journal.then(partial(self._writer.sweep, generation, under_way))

    # Restoring

    def found(self, restore: Restore) -> None:
        self._record.newest = restore.checkpoint
        if self._decisions.state.distrusts_after is not None:
            self._record.final = None
            self._record.is_distrusted = True
        self._decisions.add(restore)

    def begin_lineage(self, plan: Plan) -> None:
        """The state goes back to copies in memory, or else to the newest whole checkpoint."""
        if self._decisions.state.stopping:
            self._record.stopped_at = max(self._record.stopped_at, self._publisher.step)
        if plan.recovery:
            self._publisher.restart_from_memory(plan.lineage, plan.recovery.state.step)
            return
        self._publisher.restart(plan.lineage, self.requests.saved_step)
        self._record.span_step = self.requests.saved_step
        self._begin_span(self.requests.saved_step)

    def _begin_span(self, step: int) -> None:
        if summary := self._compatibility.summary:
            manifest = self._compatibility.for_manifest()
            self._journal.then(partial(self._writer.begin_span, step, summary, manifest))
