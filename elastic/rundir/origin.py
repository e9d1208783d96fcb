"""`fork.json`: the checkpoint that a fork came from."""

import contextlib
import json
from dataclasses import asdict, dataclass

from elastic.errors import CheckpointError
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import content
from elastic.util.credentials import without_credentials

FORMAT = 1
FILE = "fork.json"


@dataclass(frozen=True)
class Origin:
    """Where a fork came from."""

    spellings: list[str]
    """The values of `run.fork_from` that mean this origin."""
    checkpoint: str
    step: int
    has_history: bool
    draft: bool = True
    history_from: int = 1
    """The first step of the history that it took, if it took one."""

    def is_meant_by(self, source: str) -> bool:
        return any(each in self.spellings for each in spellings(source))

    def describe(self) -> str:
        lacks = "" if self.has_history else ", without a history: none lies beside that checkpoint"
        return f"Forked from {self.checkpoint} at step {self.step}{lacks}"

    def encode(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()


def spellings(source: str) -> list[str]:
    return [without_credentials(source), str(Folder.at(source))]


def read_origin(run: Folder) -> Origin | None:
    """None if the run has no `fork.json`, or a damaged one."""
    try:
        stored = json.loads(content(run, FILE) or b"")
        if stored.pop("format") > FORMAT:
            raise CheckpointError(f"{run / FILE} is of a later release. Upgrade elastic-trainer.")
        # Without its default: a draft may be cleared, so only the file's own word makes one.
        origin = Origin(draft=stored.pop("draft"), **stored)
    except (ValueError, KeyError, TypeError, AttributeError):
        return None
    kinds = [type(value) for value in vars(origin).values()]
    return origin if kinds == [list, str, int, bool, bool, int] else None


def first_step(run: Folder) -> int:
    """Where the run's history is meant to begin."""
    with contextlib.suppress(OSError):  # it only words a warning
        if origin := read_origin(run):
            return origin.history_from if origin.has_history else origin.step + 1
    return 1
