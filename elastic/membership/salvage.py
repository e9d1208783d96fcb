"""The end of a run that has failed: its last finished step is saved first, if a replica has it.

The failure may lie in any group, so this uses none. Each worker that has the state stops and says
whether it is intact. Then the workers of one replica each write their part.
"""

from elastic.membership.context import DecisionContext
from elastic.protocol.membership import Replica
from elastic.protocol.states import Directive


class Salvage:
    def __init__(self, context: DecisionContext) -> None:
        self._context = context
        self._state = context.state
        self._roster = context.roster

    def steer(self) -> None:
        """Takes the planner's place. The run ends with the checkpoint's outcome, or with `End`."""
        state = self._state
        roster = self._roster
        assert state.failure
        survivors = roster.survivors(state.plan)
        for replica in survivors:
            for worker in roster.workers_of(replica):
                if not worker.assignment.ending:
                    self._context.amend(worker, directive=Directive.ABORT, ending=True)
        holders = roster.holders(state.plan)
        if any(w.assignment.save_as for replica in holders for w in roster.workers_of(replica)):
            return
        is_retry = not state.failure.error  # only the first replica's last save has failed
        if is_retry:
            holders.reverse()
        best = max(filter(self._is_intact, holders), key=self._step, default=None)
        step = self._step(best) if best else -1
        # Until a replica has answered, its status may be too old to show that it has the state.
        awaited = [each for each in survivors if is_retry or self._step(each) > step]
        if any(map(self._may_be_intact, awaited)):
            return
        if best is None or step <= state.saved_step:
            statuses = [status for replica in survivors for status in roster.statuses(replica)]
            if not any(status.saving and status.intact is None for status in statuses):
                self._context.commands.append(state.failure)
            return
        state.generation += 1
        for worker in roster.workers_of(best):
            self._context.amend(worker, save_as=state.generation)

    def _step(self, replica: Replica) -> int:
        return max(status.step for status in self._roster.statuses(replica))

    def _is_intact(self, replica: Replica) -> bool:
        step = self._step(replica)
        return all(each.intact and each.step == step for each in self._roster.statuses(replica))

    def _may_be_intact(self, replica: Replica) -> bool:
        answers = [status.intact for status in self._roster.statuses(replica)]
        return None in answers and False not in answers
