"""Each phase of a worker as a range in torch's profiler."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from torch.autograd import profiler

from elastic.protocol.phases import PhaseTracker
from elastic.protocol.states import Phase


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
