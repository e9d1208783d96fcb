"""A shard's way from a replica that has ended to the one that takes its place."""

import contextlib
from collections.abc import Callable

from elastic.comm.gather import gather
from elastic.comm.generation import GenerationGroups
from elastic.comm.group import Group, GroupBroken
from elastic.protocol.copies import ShardCopy
from elastic.protocol.membership import Plan
from elastic.protocol.records import StateId
from elastic.state.host_copy import HostCopy, exchange
from elastic.state.snapshot import capture
from elastic.step.context import StepContext
from elastic.step.vote import Verdict
from elastic.worker.copy_store import CopyNote, CopyStore
from elastic.worker.mailbox import Mailbox

_HELD = "held/"


def parting_copy(context: StepContext, mailbox: Mailbox, replica: int) -> HostCopy:
    """The shard of a worker whose step is abandoned, with its held gradient or its verdict."""
    outbox = mailbox.copy_outbox()
    verdict = None if context.update_was_collective else context.last_verdict
    description = ShardCopy(
        position=context.mesh.position,
        state=outbox.state,
        lineage=outbox.lineage,
        replica=replica,
        holds=mailbox.status.holds,
        held=context.held and StateId(*context.held),
        has_verdict=verdict is not None,
    )
    held = context.held_tensors() if context.held else {}
    extra = {_HELD + key: tensor for key, tensor in held.items()}
    note = CopyNote(description, outbox, verdict)
    return HostCopy.view(capture(context.state), note, extra).on_host()


def recover(
    context: StepContext,
    mailbox: Mailbox,
    store: CopyStore,
    plan: Plan,
    groups: GenerationGroups,
    group_to_lender: Callable[[], Group],
) -> Verdict | None:
    """Give the first replica the state of the plan's copies. All members call it together.

    A worker whose copy is one step behind gets the verdict with which to finish that step.
    """
    assert plan.recovery
    copy = None
    lender, description = plan.recovery.sources[context.mesh.position]
    is_own = lender == mailbox.status.worker
    if groups.rank == 0:
        mailbox.phases.enter("transfer")
        copy = store.get(description) if is_own else _borrow(mailbox, group_to_lender())
        if copy is None:
            raise GroupBroken("a copy in memory is gone")
    is_behind = description.state != plan.recovery.state
    mailbox.phases.enter("vote")
    verdicts = groups.vote(copy.note.verdict if copy and not is_behind else None)[0]
    if copy is None:
        return None
    mailbox.phases.enter("update")
    for optimizer in context.state.optimizers.all:
        optimizer.state.clear()
    copy.install(context.state)
    context.reset()
    context.last_verdict = copy.note.verdict
    outbox = copy.note.outbox.copy()
    outbox.lineage = plan.lineage
    mailbox.adopt(outbox, context.state.step, plan.generation)
    if not is_behind:
        return None
    tensors = copy.by_key().items()
    context.hold({k[len(_HELD) :]: t for k, t in tensors if k.startswith(_HELD)})
    return next(verdict for verdict in verdicts if verdict)


def _borrow(mailbox: Mailbox, group: Group) -> HostCopy:
    aborting = mailbox.aborting_when(lambda: mailbox.assignment.aborts, group.abort)
    with contextlib.closing(group), aborting:
        group.connect()
        (copy,) = exchange(group, {}, {1: None})
        with contextlib.suppress(GroupBroken):
            gather(group, None)  # the lender may now close its end
    return copy
