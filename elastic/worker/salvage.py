"""A worker's part in the end of a failed run: back to its last finished step, and saving it."""

from collections.abc import Callable

from elastic.step.context import StepContext
from elastic.worker.checkpointer import Checkpointer
from elastic.worker.mailbox import Mailbox


def salvage(
    mailbox: Mailbox,
    context: StepContext | None,
    checkpointer: Checkpointer | None,
    close_groups: Callable[[], None],
) -> None:
    """Answer `Assignment.ending`, and save if chosen. The groups and the mesh are aborted."""
    mailbox.sends_records = True
    intact = bool(context and mailbox.status.holds is not None and rewind(context, close_groups))
    if checkpointer and not intact:
        checkpointer.finish_writing()  # the run may end with this answer
    mailbox.phases.enter("idle")
    mailbox.update(intact=intact)
    mailbox.wait_until(lambda: mailbox.assignment.save_as)
    assert checkpointer is not None
    checkpointer.salvage(mailbox.assignment.save_as)
    mailbox.phases.enter("idle")


def rewind(context: StepContext, close_groups: Callable[[], None]) -> bool:
    """Drop the step under way. False if the state is not exactly that of the last one."""
    context.phases.enter("update")  # should this hang, the worker is evicted
    try:
        close_groups()
        if context.is_sound:
            context.abandon_pass()
        context.abandon_step()
    except Exception:  # such as a broken CUDA context
        return False
    return context.is_sound
