"""What a run's folder says about `faults.verify_every_steps`."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import yaml

from elastic.events import Event
from elastic.protocol.disputes import LOOK_BACK_CHECKS
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import content

VERIFIED = "verified"
"""The column of a step whose check was clean. Without the setting, a Task may use the name."""


@dataclass(frozen=True)
class Dispute:
    event: Event
    verdicts: tuple[Event, ...] = ()
    """Empty while it is unsettled."""
    rollback: Event | None = None
    """The one that undid the steps that may have been spoiled."""


class CorrectionWatch:
    """Tells the rollback that a verdict causes from one whose steps repeat with the same bits.

    That is the first one after a verdict, if no step lies between. A verdict without a culprit can
    cause one too, when the workers were lost before they could settle the dispute.
    """

    def __init__(self) -> None:
        self._verdict: Event | None = None

    def is_correction(self, event: Event) -> bool:
        """Call it with every event, in order."""
        verdict = self._verdict
        if event.kind == "verdict":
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


def check_interval(config: str | bytes) -> int | None:
    """`faults.verify_every_steps` in the text of a config.yaml. 0 if a variable gives it."""
    try:
        every = yaml.safe_load(config)["faults"]["verify_every_steps"]
    except (yaml.YAMLError, KeyError, TypeError):
        return None
    return every if isinstance(every, int | None) else 0


def last_trusted_step(run: Folder, dispute: Event) -> int:
    """How far back a verdict on this dispute could have gone. 0 if that is not known."""
    every = check_interval(content(run, "config.yaml") or b"")
    return max(0, dispute.step - LOOK_BACK_CHECKS * every) if every else 0


def doubt(dispute: Event, step: int, trusted: int) -> str:
    """The warning for going on from the checkpoint of `step`."""
    way = f", with run.fork_from set to a checkpoint of step {trusted} at the latest"
    return (
        f"A dispute was never settled: {dispute.message.rstrip('.')}. The checkpoint of step "
        f"{step} may hold wrong numbers. The safe way is a new run{way if trusted else ''}"
    )
