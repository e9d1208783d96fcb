"""What a run's events and history say about `faults.verify_every_steps`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import pyarrow as pa

from elastic.events import Event

VERIFIED = "verified"
"""The column of a step whose check was clean. Without the setting, a Task may use the name."""


@dataclass(frozen=True)
class Dispute:
    event: Event
    verdicts: tuple[Event, ...] = ()
    """Empty while it is unsettled."""
    rollback: Event | None = None
    """The one that undid what its culprits may have spoiled."""


class CorrectionWatch:
    """Tells the rollback that a verdict causes from one whose steps repeat with the same bits."""

    def __init__(self) -> None:
        self._verdict: Event | None = None

    def is_correction(self, event: Event) -> bool:
        """Call it with every event, in order."""
        verdict = self._verdict
        if event.kind == "verdict" and event.worker is not None:
            self._verdict = event
        elif verdict and (
            event.kind in ("start", "resume", "rollback") or event.step > verdict.step
        ):
            self._verdict = None
            return event.kind == "rollback" and event.step <= verdict.step
        return False


def disputes(events: Iterable[Event]) -> list[Dispute]:
    found: list[Dispute] = []
    watch = CorrectionWatch()
    for event in events:
        is_correction = watch.is_correction(event)
        if event.kind == "dispute":
            found.append(Dispute(event))
        elif found and event.kind == "verdict":
            found[-1] = replace(found[-1], verdicts=(*found[-1].verdicts, event))
        elif found and is_correction:
            found[-1] = replace(found[-1], rollback=event)
    return found


def unsettled(events: Iterable[Event]) -> Event | None:
    """The last `dispute`, unless a verdict has followed or the run has begun anew."""
    dispute = None
    for event in events:
        if event.kind in ("dispute", "verdict", "start", "fork"):
            dispute = event if event.kind == "dispute" else None
    return dispute


def last_clean_check(history: pa.Table, up_to: int) -> int:
    """Its step, or 0."""
    if VERIFIED not in history.column_names:
        return 0
    checked = history["step"].filter(history[VERIFIED].is_valid()).to_pylist()
    return max((step for step in checked if step <= up_to), default=0)


def doubt(dispute: Event, step: int, clean: int) -> str:
    """The warning for going on from the checkpoint of `step`. `clean` is the last clean check."""
    earlier = "an earlier checkpoint" + (f", from before step {clean}" if clean > 1 else "")
    return (
        f"A dispute over step {dispute.step + 1} was never settled: {dispute.message.rstrip('.')}. "
        f"The checkpoint of step {step} may hold wrong numbers. The safe way is a new run, with "
        f"run.fork_from set to {earlier}"
    )
