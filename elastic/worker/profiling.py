"""Each phase of a worker as a range in torch's profiler."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.autograd import profiler

from elastic.errors import TaskError
from elastic.protocol.phases import PhaseTracker
from elastic.protocol.states import Phase

_SECOND_PROFILER = (
    "The Task runs torch's profiler itself, and a process can have only one. Switch the Task's off "
    "for this profile, or simply train: the Task's own trace then has a range for each phase."
)


def profile_phases(phases: PhaseTracker) -> Callable[[], None]:
    """Call it on the training thread. Returns a function that puts torch's profilers back."""
    current = ExitStack()
    undo = ExitStack()
    undo.push(current)

    def begin_range(phase: Phase) -> None:
        current.close()
        # A range takes time even when nothing records it. The flag is private, hence the default.
        if getattr(profiler, "_is_profiler_enabled", True):
            current.enter_context(profiler.record_function(f"elastic.{phase}"))

    def closing_range_first(stop: Any) -> Any:
        @functools.wraps(stop)
        def close_and_stop(*args: Any, **kwargs: Any) -> Any:
            current.close()
            return stop(*args, **kwargs)

        return close_and_stop

    # A Task may stop its profiler in the middle of a phase, and torch has no hook for that. If the
    # range stayed open until the profiler had started again, its end would write to freed memory.
    kinds: list[Any] = [profiler.profile, profiler.emit_nvtx, profiler.emit_itt]
    for kind in kinds:
        undo.callback(setattr, kind, "__exit__", kind.__exit__)
        kind.__exit__ = closing_range_first(kind.__exit__)
    phases.listen(begin_range)
    return undo.close


@contextmanager
def as_only_profiler(ours: torch.profiler.profile) -> Iterator[None]:
    """Raises if another runs, or starts within the block. torch would lose a trace, or crash."""
    if getattr(profiler, "_is_profiler_enabled", False):
        raise TaskError(_SECOND_PROFILER)

    def refusing_others(method: Any) -> Any:
        @functools.wraps(method)
        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            if self is not ours and getattr(self, "enabled", True):
                raise TaskError(_SECOND_PROFILER)
            return method(self, *args, **kwargs)

        return checked

    ways_in: list[tuple[Any, str]] = [
        (torch.profiler.profile, "start"),
        (torch.profiler.profile, "step"),  # one with a schedule may have been started in setup()
        (profiler.profile, "__enter__"),
        (profiler.emit_nvtx, "__enter__"),
        (profiler.emit_itt, "__enter__"),
    ]
    with ExitStack() as undo:
        for kind, name in ways_in:
            undo.callback(setattr, kind, name, getattr(kind, name))
            setattr(kind, name, refusing_others(getattr(kind, name)))
        yield
