"""Bringing all members to one state: at the start of a generation, and at each audit."""

from collections.abc import Sequence

import torch

from elastic.comm.generation import GenerationGroups
from elastic.comm.shards import local
from elastic.errors import ClusterError, ElasticError, TaskError
from elastic.membership.agreement import Audit, CommitState, NoMajority, catch_up, trusted
from elastic.protocol.membership import Plan
from elastic.protocol.worker import WorkerEvent
from elastic.state.snapshot import MODEL, capture, digest, install
from elastic.state.transfer import transfer
from elastic.step.context import StepContext
from elastic.step.vote import Verdict
from elastic.worker.mailbox import Mailbox
from elastic.worker.process import hardware

_NOT_RESTORED = (
    "A worker's state differs from the one that it was just given. Some state_dict() of the "
    "Task's model, optimizer or scheduler holds what its load_state_dict() does not restore."
)


def commit_state(mailbox: Mailbox, context: StepContext) -> CommitState:
    if mailbox.status.holds is None:
        return CommitState(step=None, applied=None, held=None)
    verdict = context.last_verdict
    applied = (verdict.generation, verdict.step) if verdict else None
    return CommitState(step=context.state.step, applied=applied, held=context.held)


def any_missed_verdict(commits: Sequence[CommitState]) -> bool:
    """Whether a replica holds a gradient, and another saw that step's vote end."""
    return any(catch_up(commits, rank) is not None for rank in range(len(commits)))


def missed_verdict(
    context: StepContext, groups: GenerationGroups, commits: Sequence[CommitState]
) -> Verdict | None:
    """The verdict for this worker's held gradient, if it is one of those. All members call it."""
    witnesses = [catch_up(commits, rank) for rank in range(groups.size)]
    verdicts = groups.vote(context.last_verdict if groups.rank in witnesses else None)
    witness = witnesses[groups.rank]
    return None if witness is None else verdicts[witness][0]


def audit(
    mailbox: Mailbox,
    context: StepContext,
    groups: GenerationGroups,
    plan: Plan,
    lone_holder: bool = False,
) -> None:
    """Give the majority's state to joiners, and to replicas that differ from it.

    All members call it together. A second round of digests checks what was handed over. With a
    `lone_holder` the first round needs none, since there is nothing to compare.
    """
    audits = _compare(mailbox, context, groups, digests=groups.size > 1 and not lone_holder)
    try:
        donors = trusted(audits)
    except NoMajority:
        context.is_sound = False
        raise _drifted(context, groups, plan, audits) from None
    context.is_sound = True
    takers = [rank for rank in range(groups.size) if rank not in donors]
    if not takers:
        return
    if groups.rank == donors[0] and context.mesh.position == 0:
        _report_drift(mailbox, plan, audits, donors[0], takers)
    _hand_over(mailbox, context, groups, donors, takers)
    audits = _compare(mailbox, context, groups, digests=True)
    digests = [each and each.digest for each in audits]
    if unlike := [rank for rank in takers if digests[rank] != digests[donors[0]]]:
        findings = _findings(context, groups)
        if groups.rank in unlike:  # the donors go on, once the coordinator has refused this one
            context.is_sound = False
            raise (TaskError if findings else ClusterError)("\n".join([_NOT_RESTORED, *findings]))


def _compare(
    mailbox: Mailbox, context: StepContext, groups: GenerationGroups, digests: bool
) -> list[Audit | None]:
    own = None
    if mailbox.status.holds is not None:
        mailbox.phases.enter("audit")
        summary = digest(capture(context.state)) if digests else ""
        own = Audit(context.state.step, summary, hardware(context.mesh.device))
    mailbox.phases.enter("vote")
    return [_of_replica(parts) for parts in groups.vote(own)]


def _of_replica(parts: list[Audit | None]) -> Audit | None:
    whole = [part for part in parts if part]
    if len(whole) < len(parts):
        return None
    return Audit(
        whole[0].step, "".join(p.digest for p in whole), "; ".join(p.hardware for p in whole)
    )


def _hand_over(
    mailbox: Mailbox,
    context: StepContext,
    groups: GenerationGroups,
    donors: list[int],
    takers: list[int],
) -> None:
    mailbox.phases.enter("transfer")
    snapshot = None
    room = {}
    if groups.rank in takers:
        room = make_room(mailbox, context)
    else:
        snapshot = capture(context.state)
    records = mailbox.copy_outbox()
    received = transfer(groups, context.mesh.device, donors, takers, snapshot, records, room)
    # A donor that was aborted leaves garbage behind, and only its absence from this vote tells.
    mailbox.phases.enter("vote")
    groups.vote(None)
    if received:
        tree, parts, records = received
        mailbox.phases.enter("update")
        install(context.state, tree, parts)
        context.reset()
        mailbox.adopt(records, context.state.step, groups.generation)


def make_room(mailbox: Mailbox, context: StepContext) -> dict[str, torch.Tensor]:
    """Give up this worker's state. Returns the tensors into which it can receive another."""
    mailbox.update(holds=None)
    for optimizer in context.state.optimizers.all:
        optimizer.state.clear()
    return {MODEL + name: local(parameter) for name, parameter in context.state.parameters.items()}


def _report_drift(
    mailbox: Mailbox, plan: Plan, audits: list[Audit | None], donor: int, takers: list[int]
) -> None:
    right = audits[donor]
    for rank in takers:
        wrong = audits[rank]
        if wrong and right and (wrong.step, wrong.hardware) == (right.step, right.hardware):
            worker = plan.replicas[rank].members[0].id
            message = (
                f"The replica of worker {worker} differed from the majority at step {right.step}, "
                "and gets the majority's state"
            )
            mailbox.note(WorkerEvent("drift", message, worker))


def _drifted(
    context: StepContext, groups: GenerationGroups, plan: Plan, audits: list[Audit | None]
) -> ElasticError:
    """All members call it together, so that the error has any member's finding."""
    held = [(r.members[0].id, each) for r, each in zip(plan.replicas, audits, strict=True) if each]
    digests = ", ".join(f"worker {worker}: {each.digest[:8]}" for worker, each in held)
    drift = (
        f"The replicas' states have drifted apart by step {held[0][1].step}, with no majority to "
        f"heal them from ({digests})."
    )
    if findings := _findings(context, groups):
        return TaskError("\n".join([drift, *findings]))
    return ClusterError(
        f"{drift} Either a machine is faulty, or the Task changes its model or optimizer in a way "
        "that differs by worker. Run again to resume from a checkpoint."
    )


def _findings(context: StepContext, groups: GenerationGroups) -> list[str]:
    """The hidden state that any member has found. All members call it together."""
    ballots = groups.vote(context.search.findings.all if context.search else [])
    found = dict.fromkeys(each for replica in ballots for part in replica for each in part)
    return [f"{finding}." for finding in found]
