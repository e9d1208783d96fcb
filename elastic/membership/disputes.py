"""What follows when workers get different gradients from one micro-batch.

The members drop the step and leave their generation. The next plan is a hearing, in which each
computes the same micro-batches several times. A tie leads to another, with one more replica.
"""

from dataclasses import replace

from elastic.membership.context import DecisionContext
from elastic.membership.judgment import Culprit, culprits, is_hidden_state, is_unrepeatable
from elastic.protocol.disputes import Dispute, Hearing
from elastic.protocol.membership import Notice, Plan, WorkerStatus

_OFFENCES = 2
"""A node is left after this many verdicts against its workers."""
_NAMED = 8


class Disputes:
    def __init__(self, context: DecisionContext) -> None:
        self._context = context
        self._state = context.state
        self._roster = context.roster

    def hear(self, status: WorkerStatus) -> None:
        """Take in a worker's testimony, which opens a dispute if none is open."""
        state = self._state
        said = status.testimony
        if not (said and state.plan and said.generation == state.plan.generation):
            return
        if state.dispute:
            if not said.claims <= state.dispute.claims:
                state.dispute = replace(state.dispute, claims=state.dispute.claims | said.claims)
        elif not state.plan.hearing:
            batches = sorted({claim.sample.micro_batch for claim in said.claims})
            workers = sorted({claim.witness.worker for claim in said.claims})
            state.dispute = Dispute(Hearing(said.step, tuple(batches)), tuple(workers), said.claims)
            self._say(Notice("dispute", describe(state.dispute), step=said.step - 1))

    def settle(self, plan: Plan | None, is_complete: bool) -> None:
        """Once all survivors have left `plan`. It `is_complete` if nothing has cut it short."""
        state = self._state
        if not (dispute := state.dispute):
            return
        step = dispute.hearing.step
        if not (plan and self._roster.holders(plan)):
            message = f"The dispute over step {step} cannot be settled, since its state was lost"
            self._close(Notice("verdict", f"{message}. The steps before it are not trusted"))
            self._go_back(step - 1 - self._context.rules.look_back_steps)
        elif not (plan.hearing and is_complete):
            if dispute.replicas:  # a witness that has gone leaves room for another
                self._ask_for_a_new_witness(dispute)
        elif is_hidden_state(dispute.claims):
            self._give_up(step, "the Task has hidden state")
        elif found := culprits(dispute.claims):
            state.judged = plan.generation  # the verdict is this generation's one failure
            self._convict(found, step)
        elif dispute.replicas or is_unrepeatable(dispute.claims):
            reason = (
                f"in step {step}, the workers' gradients differed with no majority. Either the "
                "Task or one of its kernels does not give the same bits twice, or several "
                "machines are faulty"
            )
            self._give_up(step, reason)
        else:
            self._ask_for_a_new_witness(dispute)
            self._prefer_another_node(plan)

    def _ask_for_a_new_witness(self, dispute: Dispute) -> None:
        # One that has testified may be a spare by now, and cannot break the tie.
        heard = {claim.witness.worker for claim in dispute.claims} & self._roster.keys()
        replicas = len(heard - self._state.leaving) // self._context.rules.replica_size + 1
        self._state.dispute = replace(dispute, replicas=replicas)

    def _give_up(self, step: int, reason: str) -> None:
        self._state.verifies = False
        self._close(Notice("verdict", f"No worker can be blamed for step {step}"))
        self._say(Notice("warning", f"faults.verify_every_steps is off from here on: {reason}"))

    def _prefer_another_node(self, plan: Plan) -> None:
        """If the fault is a node's, a tie-breaker there would side with the culprit."""
        if len(nodes := {member.node for member in plan.members}) > 1:
            until = self._context.now + self._context.rules.silence_timeout_s
            self._state.bans = dict.fromkeys(nodes, until) | self._state.bans

    def _convict(self, found: list[Culprit], step: int) -> None:
        state = self._state
        state.dispute = None
        for culprit in found:
            number, node = culprit.witness.worker, culprit.witness.node
            state.cause = (
                f"Worker {number} on node {node[:12]} computes wrong numbers: its gradient "
                f"differed from the others' in {culprit.wrong} of {culprit.passes} passes of "
                f"step {step}"
            )
            self._say(Notice("verdict", state.cause, number, node))
            if worker := self._roster.get(number):
                message = f"Worker {number} was evicted: it computes wrong numbers"
                self._say(Notice("eviction", message, number, node))
                self._context.kill(worker)
        for node in sorted({culprit.witness.node for culprit in found}):
            self._count_offence(node)
        if (trusted := min(self._trusted_step(each, step) for each in found)) < step - 1:
            self._go_back(trusted)
        self._context.count_failure()

    def _trusted_step(self, culprit: Culprit, step: int) -> int:
        """The last step whose state the culprit is taken not to have spoilt."""
        rules = self._context.rules
        # A check is a worker's last pass of its step, so a lasting fault began after it.
        if rules.verify_every_steps == 1 and culprit.is_steady and culprit.witness.was_checked:
            return step - 1
        return max(culprit.witness.since, step - 1 - rules.look_back_steps)

    def _count_offence(self, node: str) -> None:
        state = self._state
        state.offences = state.offences | {node: state.offences.get(node, 0) + 1}
        if state.offences[node] >= _OFFENCES and node not in state.drained_nodes:
            state.drained_nodes |= {node}
            state.leaving |= {worker.id for worker in self._roster.values() if worker.node == node}
            message = f"Node {node[:12]} is being drained: it has computed wrong numbers twice"
            self._say(Notice("drain", message, node=node))

    def _go_back(self, step: int) -> None:
        """Void every state in memory, and every checkpoint after `step`."""
        state = self._state
        state.distrusts_after = max(step, state.trusted_step)
        state.restore = None
        state.plan = state.last_plan = None

    def _close(self, verdict: Notice) -> None:
        self._state.dispute = None
        self._say(verdict)

    def _say(self, notice: Notice) -> None:
        self._context.commands.append(notice)


def describe(dispute: Dispute) -> str:
    nodes = {claim.witness.worker: claim.witness.node for claim in dispute.claims}
    names = [f"{number} (node {nodes[number][:12]})" for number in dispute.workers[:_NAMED]]
    who = f"Workers {', '.join(names[:-1])} and {names[-1]}" if names[1:] else f"Worker {names[0]}"
    return f"{who} got different gradients from the same micro-batch of step {dispute.hearing.step}"
