"""A worker's side of checkpoints: restoring one, and writing its own part of one."""

import time
from dataclasses import replace
from functools import partial

from elastic.comm.generation import GenerationGroups
from elastic.errors import CheckpointError
from elastic.protocol.records import CheckpointId
from elastic.protocol.worker import CheckpointPart
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from elastic.state.exclusion import Exclusions
from elastic.state.loading import restore
from elastic.state.saving import Files, Saver
from elastic.state.stored import for_checkpoint
from elastic.step.context import StepContext
from elastic.worker.mailbox import Mailbox


class Checkpointer:
    """Siblings make theirs together, from a model that has not trained yet."""

    def __init__(
        self, context: StepContext, saver: Saver, mailbox: Mailbox, run_folder: Folder
    ) -> None:
        self._context = context
        self._saver = saver
        self._mailbox = mailbox
        self._checkpoints = run_folder / "checkpoints"
        self._exclusions = Exclusions(
            context.state, context.config.checkpoint.exclude, mailbox.phases
        )

    def restore(self, name: str) -> bool:
        """The workers of one replica call it together. True if its evaluation is still owed."""
        checkpoint = self._checkpoints / name
        try:
            restore(self._context.state, checkpoint, self._mailbox.phases)
            is_owed = checkpoints.owes_evaluation(checkpoint)
        except OSError as error:
            raise CheckpointError(f"Cannot read {checkpoint}: {error}") from None
        self._context.reset()
        return is_owed

    def wait_for_copy(self) -> float:
        """Call it before the state changes. Returns how many seconds it waited."""
        return self._saver.wait_for_copy(self._mailbox.phases)

    def finish_writing(self) -> None:
        """Give the checkpoint under way, if there is one, as long as storage may take."""
        self._mailbox.phases.enter("save")
        self._saver.wait(self._context.config.faults.hang_timeout_s)

    def save(self, part: CheckpointPart, groups: GenerationGroups) -> None:
        """All members call it together, and the first replica writes.

        The write goes on in the background, unless it ends the run. Either way the coordinator
        gets `part`, with its files or with the failure.
        """
        left_out = self._exclusions.agree(groups)
        if groups.rank == 0:
            self._write(part, left_out)

    def salvage(self, generation: int) -> None:
        """The run has failed: write this worker's part with no word to any other."""
        step = self._context.state.step
        with self._mailbox.editing_outbox() as outbox:
            owes_evaluation = outbox.owes_evaluation
            outbox.give_up_evaluation()
            outbox.settle(step)
        part = CheckpointPart(
            name=CheckpointId(generation, 1, step),
            lineage=outbox.lineage,
            position=self._context.mesh.position,
            request=0,
            ends_generation=True,
            ends_run=True,
            salvaged=True,
            owes_evaluation=owes_evaluation,
        )
        try:
            self._write(part, self._exclusions.alone())
        except Exception as error:
            self._mailbox.note(replace(part, failure=repr(error)))

    def _write(self, part: CheckpointPart, left_out: dict[str, float]) -> None:
        self._mailbox.phases.enter("save")
        began = time.perf_counter()
        if not self._wait_for_storage(part):
            return
        snapshot = for_checkpoint(self._context.state)
        source = self._context.source
        progress = {
            "epoch": source.sampler.epoch(part.name.step),
            "total_steps": source.total_steps,
            "steps_per_epoch": source.sampler.steps_per_epoch,
        }
        part = replace(part, progress=progress, pause_s=time.perf_counter() - began)
        self._mailbox.update(saving=part.name)
        self._saver.start(
            snapshot,
            left_out,
            self._checkpoints / str(part.name),
            self._context.mesh,
            done=partial(_report, self._mailbox, part),
            last=part.ends_run,
        )
        if part.ends_run:
            self._wait_for_storage(part)

    def _wait_for_storage(self, part: CheckpointPart) -> bool:
        """Wait for the write under way. If that takes too long, `part` has failed."""
        limit_s = self._context.config.faults.hang_timeout_s
        if self._saver.wait(limit_s):
            return True
        failure = f"storage took over {limit_s:.0f} s (faults.hang_timeout_s) for one checkpoint"
        self._mailbox.note(replace(part, failure=failure))
        return False


def _report(
    mailbox: Mailbox, part: CheckpointPart, files: Files, failure: str, pause_s: float
) -> None:
    """No method, so that a slow write keeps no dropped model alive."""
    mailbox.note(replace(part, files=files, failure=failure, pause_s=part.pause_s + pause_s))
    mailbox.update(saving=None)
