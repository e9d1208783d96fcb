"""Bringing all members to one state: at the start of a generation, and at each audit."""

import copy
from collections.abc import Callable

from elastic.comm.shards import local
from elastic.comm.team import Team
from elastic.errors import ClusterError
from elastic.membership.agreement import Audit, NoMajority, Standing, catch_up, trusted
from elastic.membership.messages import Plan
from elastic.state.snapshot import MODEL, capture, digest, install
from elastic.state.transfer import transfer
from elastic.step.learner import Learner
from elastic.step.vote import Verdict
from elastic.worker.desk import Desk
from elastic.worker.messages import Remark
from elastic.worker.process import hardware


def finish_last_step(
    desk: Desk, learner: Learner, team: Team, commit: Callable[[Verdict], None]
) -> None:
    """If any member saw the last vote end, those that missed it apply the gradient they hold."""
    holds, verdict = desk.status.holds is not None, learner.verdict
    standing = Standing(None, None, None)
    if holds:
        applied = (verdict.generation, verdict.step) if verdict else None
        standing = Standing(learner.step, applied, learner.held)
    desk.pulse.enter("vote")
    standings = [replica[0] for replica in team.vote(standing)]
    witnesses = [catch_up(standings, rank) for rank in range(team.size)]
    if any(witness is not None for witness in witnesses):
        verdicts = team.vote(verdict if team.rank in witnesses else None)
        if (witness := witnesses[team.rank]) is not None:
            passed_on = verdicts[witness][0]
            assert passed_on is not None
            commit(passed_on)


def audit(desk: Desk, learner: Learner, team: Team, plan: Plan, lone_holder: bool = False) -> None:
    """Compare digests. Joiners, and replicas that differ from the majority, get its state."""
    for digests in (team.size > 1 and not lone_holder, True):
        audits = _compare(desk, learner, team, digests)
        try:
            donors = trusted(audits)
        except NoMajority:
            raise ClusterError(_no_majority(plan, audits)) from None
        takers = [rank for rank in range(team.size) if rank not in donors]
        if not takers:
            return
        if team.rank == donors[0] and learner.mesh.position == 0:
            _name_the_drifted(desk, plan, audits, donors[0], takers)
        _hand_over(desk, learner, team, donors, takers)
    raise ClusterError(
        "A worker's state differs from the one that it was just given. Some state_dict() of the "
        "Task's model, optimizer or scheduler holds what its load_state_dict() does not restore."
    )


def _compare(desk: Desk, learner: Learner, team: Team, digests: bool) -> list[Audit | None]:
    own = None
    if desk.status.holds is not None:
        desk.pulse.enter("audit")
        summary = digest(capture(learner)) if digests else ""
        own = Audit(learner.step, summary, hardware(learner.mesh.device))
    desk.pulse.enter("vote")
    return [_of_replica(parts) for parts in team.vote(own)]


def _of_replica(parts: list[Audit | None]) -> Audit | None:
    whole = [part for part in parts if part]
    if len(whole) < len(parts):
        return None
    return Audit(
        whole[0].step, "".join(p.digest for p in whole), "; ".join(p.hardware for p in whole)
    )


def _hand_over(
    desk: Desk, learner: Learner, team: Team, donors: list[int], takers: list[int]
) -> None:
    desk.pulse.enter("transfer")
    snapshot, room = None, {}
    if team.rank in takers:
        desk.update(holds=None)
        for optimizer in learner.optimizers.all:
            optimizer.state.clear()  # makes room for what comes
        room = {MODEL + name: local(parameter) for name, parameter in learner.parameters.items()}
    else:
        snapshot = capture(learner)
    with desk.editing_outbox() as outbox:
        records = copy.copy(outbox)
        records.records = list(outbox.records)
    received = transfer(team, learner.mesh.device, donors, takers, snapshot, records, room)
    # A donor that was aborted leaves garbage behind, and only its absence from this vote tells.
    desk.pulse.enter("vote")
    team.vote(None)
    if received:
        tree, parts, records = received
        desk.pulse.enter("update")
        install(learner, tree, parts)
        desk.adopt(records, learner.step, team.generation)


def _name_the_drifted(
    desk: Desk, plan: Plan, audits: list[Audit | None], donor: int, takers: list[int]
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
            desk.note(Remark("drift", message, worker))


def _no_majority(plan: Plan, audits: list[Audit | None]) -> str:
    held = [(r.members[0].id, each) for r, each in zip(plan.replicas, audits, strict=True) if each]
    digests = ", ".join(f"worker {worker}: {each.digest[:8]}" for worker, each in held)
    return (
        f"The replicas' states have drifted apart by step {held[0][1].step}, with no majority to "
        f"heal them from ({digests}). Either a machine is faulty, or the Task changes its model "
        "or optimizer in a way that differs by worker. Run again to resume from a checkpoint."
    )
