"""`faults.verify_every_steps`: which steps a member verifies, and what it tells the coordinator."""

from collections.abc import Callable, Collection

from elastic.comm.generation import GenerationGroups
from elastic.protocol.disputes import Claim, Testimony, Witness
from elastic.protocol.membership import Plan
from elastic.step.checks import Standing
from elastic.step.context import StepContext
from elastic.step.cross_check import testify
from elastic.step.hidden.comparison import is_exact
from elastic.step.vote import Verdict
from elastic.worker.mailbox import Mailbox
from elastic.worker.process import hardware


class Verifier:
    """For one generation. All members verify the same steps."""

    def __init__(
        self,
        mailbox: Mailbox,
        context: StepContext,
        plan: Plan,
        lacks_kernel: Callable[[], bool],
        had_hidden_state: bool,
    ) -> None:
        self._had_hidden_state = had_hidden_state
        """In an earlier replica. The Task outlives the model, and what it hides too."""
        self._mailbox = mailbox
        self._context = context
        self._plan = plan
        self._lacks_kernel = lacks_kernel
        config = context.config
        self._every = config.faults.verify_every_steps if plan.verifies else None
        self._is_owed = True
        """A generation's first step is verified, so that a faulty joiner spoils nothing."""
        if self._every and config.run.local:
            self._turn_off("run.local has no second worker")
        elif self._every and not is_exact(context):
            self._turn_off("train.deterministic or train.deterministic_kernels is false")

    @property
    def is_on(self) -> bool:
        return bool(self._every)

    def standing(self, step: int) -> Standing | None:
        """For a step that is to be verified, once its data has been read."""
        context = self._context
        if not self._every:
            return None
        # A callback may end the run at any evaluation, or keep its weights as the best.
        may_be_last = context.source.ends_after(step) or context.evaluates_after(step)
        self._is_owed |= step % self._every == 0 or may_be_last
        if not self._is_owed:
            return None
        assert context.search
        return Standing(
            witness=self._witness(),
            hardware=hardware(context.mesh.device),
            data=context.search.digests.get("dataset()", ""),
            lacks_kernel=self._lacks_kernel(),
            has_findings=context.search.findings.are_own,
        )

    def note(self, verdict: Verdict) -> None:
        """After each step. One of `train.skip_steps` leaves its check to the next.

        A gradient that is not finite brings one on, since it is a faulty GPU's commonest sign.
        """
        if verdict.generation != self._plan.generation:
            return
        if verdict.check:
            self._is_owed = False
            if verdict.check.excuse:
                self._turn_off(verdict.check.excuse)
        self._is_owed |= verdict.overflow

    def report(self, claims: Collection[Claim]) -> None:
        """The worker must leave its generation next."""
        testimony = Testimony(
            self._plan.generation, self._context.state.step + 1, frozenset(claims)
        )
        self._mailbox.update(testimony=testimony)

    def attend_hearing(self, groups: GenerationGroups) -> None:
        assert self._plan.hearing
        self.report(testify(self._context, groups, self._plan.hearing, self._witness()))

    def _witness(self) -> Witness:
        status = self._mailbox.status
        last = self._context.last_verdict
        was_checked = bool(last and last.check and last.check.is_mutual)
        assert self._context.search
        return Witness(
            worker=status.worker,
            node=status.node,
            since=self._mailbox.first_step,
            was_checked=was_checked,
            joined=self._mailbox.first_generation,
            has_hidden_state=self._had_hidden_state or self._context.search.findings.name_state,
        )

    def _turn_off(self, reason: str) -> None:
        self._every = None
        self._context.warn_once(f"faults.verify_every_steps is off, since {reason}")
