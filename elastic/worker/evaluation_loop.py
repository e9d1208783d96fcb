"""One worker's part in one generation of an evaluation alone."""

import hashlib
from collections.abc import Callable

from elastic.comm.generation import GenerationGroups
from elastic.membership.ledger import Outbox
from elastic.protocol.membership import Plan
from elastic.protocol.states import Directive
from elastic.protocol.worker import ScoresFile, WorkerEvent
from elastic.rundir.files import storage_errors, storage_limit_s
from elastic.rundir.storage import Folder
from elastic.step.context import StepContext
from elastic.step.eval_parcels import file_pieces
from elastic.step.evaluate import Scored, evaluate
from elastic.util.serial import within
from elastic.worker.mailbox import Mailbox


class EvaluationLoop:
    """Runs on the training thread of every member, in the place of `TrainLoop`.

    To the coordinator, the scores made so far are the state, and a round is a step.
    """

    def __init__(
        self,
        mailbox: Mailbox,
        context: StepContext,
        plan: Plan,
        groups: GenerationGroups,
        new_warnings: Callable[[], list[str]],
    ) -> None:
        self._mailbox = mailbox
        self._context = context
        self._plan = plan
        self._groups = groups
        self._new_warnings = new_warnings

    def run(self, folder: Folder) -> None:
        """Score until a pause, the end of the data, or `GroupBroken`."""
        mailbox = self._mailbox
        context = self._context
        plan = self._plan
        if mailbox.status.holds is None:
            mailbox.adopt(Outbox(plan.lineage), context.state.step, plan.generation)
        mailbox.update(share=1 / self._groups.size)
        scored = evaluate(context, self._groups, keep_outputs=True, between_rounds=self._pauses)
        assert context.search
        for warning in self._new_warnings() + context.search.findings.new():
            mailbox.note(WorkerEvent("warning", warning))
        if scored and self._groups.rank == 0 and context.mesh.position == 0:
            mailbox.note(self._store(scored, folder))

    def _pauses(self, scored: int, total: int) -> bool:
        mailbox = self._mailbox
        mailbox.wait_until(lambda: True)  # a local run's worker ends here, if it is to
        mailbox.update(scored=(scored, total), proven=True)
        return mailbox.assignment.directive > Directive.RUN or not self._plan.train

    def _store(self, scored: Scored, folder: Folder) -> ScoresFile:
        self._mailbox.phases.enter("save")
        sizes = {name: each.sampler.size for name, each in self._context.source.eval_sets.items()}
        result = {
            "metrics": scored.columns,
            "outputs": scored.outputs,
            "samples": sizes.get(None, sizes),
        }
        pieces = list(file_pieces(result))
        # An evicted worker may live on, and must not write over its successor's file.
        name = f"scores-{self._plan.generation}"
        digest = hashlib.sha256()

        def write() -> None:
            with folder.writing(name) as path, open(path, "wb") as file:
                for piece in pieces:
                    file.write(piece)
                    digest.update(piece)

        with storage_errors(folder):
            within(storage_limit_s(self._context.config), write, "faults.hang_timeout_s")
        return ScoresFile(name, digest.hexdigest())
