"""The points at which a test or a debugging tool can watch a worker, or inject a fault.

Call `current()` in `Task.setup`. Like all of `elastic.worker`, this is no public interface.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from elastic.protocol.membership import Member
from elastic.protocol.states import Phase
from elastic.worker.mailbox import Mailbox

if TYPE_CHECKING:
    from elastic.comm.generation import GenerationGroups


@dataclass
class Hooks:
    mailbox: Mailbox
    """Has the worker's id, its step, its phase and what it has been told."""
    wrap_groups: Callable[[GenerationGroups], GenerationGroups] = lambda groups: groups
    """Gets each generation's groups before they connect, and returns the ones to use."""
    is_cut_off_from: Callable[[Member], bool] = lambda peer: False
    """Where it is true, the watchdog finds that peer unreachable."""
    before_checkpoint_copy: Callable[[], object] = lambda: None
    """Runs on the saver's thread, while the next step may already be computing."""
    before_memory_copy: Callable[[], object] = lambda: None
    """The same for a round of copies to memory."""

    def on_phase(self, listener: Callable[[Phase], None]) -> None:
        """`listener` runs on the training thread, as it enters each phase."""
        self.mailbox.phases.listen(listener)


_current: Hooks | None = None


def install(mailbox: Mailbox) -> Callable[[], None]:
    """Returns a function that takes the hooks out again."""
    before = _current
    _set(Hooks(mailbox))
    return lambda: _set(before)


def _set(hooks: Hooks | None) -> None:
    global _current
    _current = hooks


def current() -> Hooks:
    """The hooks of the worker that runs in this process."""
    if _current is None:
        raise RuntimeError("No worker runs in this process.")
    return _current
