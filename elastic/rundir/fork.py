"""`run.fork_from`: filling a new run's folder from another run's checkpoint.

The folder ends up as if its own run had stopped at that step, so all else is an ordinary resume.
`fork.json` is written first and the checkpoint's manifest last. Until a worker's build has been
found to fit, the fork is a draft, which gives way to a config with another source, or with none.
"""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from elastic.errors import CheckpointError, ConfigError
from elastic.protocol.records import CheckpointId
from elastic.rundir import checkpoints, tensorboard
from elastic.rundir.history import History, read_history
from elastic.rundir.settings import SettingsLog, read_spans
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials

FORMAT = 1
FILE = "fork.json"
_TRIES = 3
"""A live source may prune its checkpoint during the copy, and then has a newer one."""


@dataclass(frozen=True)
class Origin:
    """Where a fork came from."""

    spellings: list[str]
    """The values of `run.fork_from` that mean this origin."""
    checkpoint: str
    step: int
    has_history: bool
    draft: bool = True

    def is_meant_by(self, source: str) -> bool:
        return any(each in self.spellings for each in _spellings(source))

    def describe(self) -> str:
        lacks = "" if self.has_history else ", without a history: none lies beside that checkpoint"
        return f"Forked from {self.checkpoint} at step {self.step}{lacks}"


def require_other_run(run: Folder, source: str | None) -> None:
    """Call it before the run's folder is touched, since a source is never changed."""
    if source and f"{Folder.at(source).path}/".startswith(f"{run.path}/"):
        raise ConfigError(
            f"run.fork_from lies in this run's own folder, {run}. A fork is a new run: give it "
            "another run.name."
        )


class Fork:
    """A run's `fork.json`, if it has one. Only the thread of `RunWriter` uses it."""

    def __init__(self, run: Folder, history: History, settings: SettingsLog) -> None:
        self._run = run
        self._history = history
        self._settings = settings
        self.origin = self._stored = _read_origin(run)

    def prepare(self, source: str | None, warn: Callable[[str], None]) -> None:
        """Make the folder a fork of `source`, unless it is one. None asks for no fork."""
        origin = self.origin
        resumable = bool(finished(self._run / "checkpoints"))
        if resumable and origin and source and origin.is_meant_by(source):
            return
        if origin and origin.draft:
            if not source:
                self._clear()
        elif source and (resumable or finished(self._run / "best" / "checkpoints")):
            what = f"a fork of {origin.checkpoint}" if origin else "a run that is no fork"
            raise ConfigError(
                f"run.fork_from is {without_credentials(source)}, but {self._run} already holds "
                f"{what}. Choose another run.name for the new fork, or remove run.fork_from to "
                "resume that run."
            )
        if source:
            self._fork(source, warn)

    def keep(self) -> None:
        """The run fits its source: from the next `flush` on, it is no draft."""
        if self.origin and self.origin.draft:
            self.origin = replace(self.origin, draft=False)

    def flush(self) -> None:
        if self.origin and self.origin != self._stored:
            content = {"format": FORMAT, **asdict(self.origin)}
            self._run.write(FILE, json.dumps(content, indent=1).encode())
            self._stored = self.origin

    def _fork(self, source: str, warn: Callable[[str], None]) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                checkpoint, manifest = _find(source, warn)
                self._clear()
                return self._copy(source, checkpoint, manifest["step"])
            except (OSError, pa.ArrowException, checkpoints.Damaged) as error:
                if not tries_left:
                    problem = f"Cannot fork {source} into {self._run} (run.fork_from): {error}"
                    raise CheckpointError(without_credentials(problem)) from None

    def _copy(self, source: str, checkpoint: Folder, step: int) -> None:
        home = _run_around(checkpoint)
        rows = read_history(home).filter(pc.field("step") <= step) if home else None
        spellings = [*_spellings(source), str(checkpoint)]
        self.origin = Origin(list(dict.fromkeys(spellings)), str(checkpoint), step, bool(rows))
        self.flush()
        if home:
            self._settings.spans = [each for each in read_spans(home) if each.first_step <= step]
            self._settings.flush()
            self._history.start_over(rows)
            self._history.flush()
            tensorboard.copy_up_to(home, self._run, step)
            self._copy_best(home, step)
        name = CheckpointId(generation=1, number=1, step=step)
        _copy_checkpoint(checkpoint, self._run / "checkpoints" / str(name))

    def _copy_best(self, home: Folder, step: int) -> None:
        """The source's `KeepBest` checkpoint, if it belongs to the history that the fork takes."""
        for name in finished(home / "best" / "checkpoints")[-1:]:
            if name.step <= step:
                kept, target = (r / "best" / "checkpoints" / str(name) for r in (home, self._run))
                target.write("score.json", kept.read("score.json"))
                _copy_checkpoint(kept, target)

    def _clear(self) -> None:
        """Remove what a draft, or a run that never saved, has left. Its events stay."""
        for saved in (self._run / "checkpoints", self._run / "best" / "checkpoints"):
            for name in checkpoints.names(saved):
                (saved / str(name)).delete(checkpoints.MANIFEST)
        for each in ("checkpoints", "best", "tensorboard", "config.yaml"):
            self._run.delete(each)
        self._history.start_over()
        self._history.flush()
        self._settings.spans = []
        self._settings.flush()
        self._run.delete(FILE)
        self.origin = self._stored = None


def finished(saved: Folder) -> list[CheckpointId]:
    """The checkpoints in this folder that have a manifest, oldest first."""
    names = checkpoints.names(saved)
    return [name for name in names if (saved / str(name)).exists(checkpoints.MANIFEST)]


def _copy_checkpoint(checkpoint: Folder, target: Folder) -> None:
    manifest = checkpoint.read(checkpoints.MANIFEST)
    for name, expected in json.loads(manifest)["files"].items():
        if checkpoints.checksum(target.copying(name, checkpoint)) != expected:
            raise checkpoints.Damaged(f"{checkpoint}: {name} does not match its checksum.")
    target.write(checkpoints.MANIFEST, manifest)


def _spellings(source: str) -> list[str]:
    return [without_credentials(source), str(Folder.at(source))]


def _read_origin(run: Folder) -> Origin | None:
    if not run.exists(FILE):
        return None
    try:
        content = json.loads(run.read(FILE))
        if content.pop("format") > FORMAT:
            raise CheckpointError(f"{run / FILE} is of a later release. Upgrade elastic-trainer.")
        return Origin(**content)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(
            f"{run / FILE} is damaged ({error!r}). To resume the run, delete that file and remove "
            "run.fork_from."
        ) from None


def _find(source: str, warn: Callable[[str], None]) -> tuple[Folder, dict[str, Any]]:
    """The whole checkpoint that `source` means, and its manifest."""
    folder = Folder.at(source)
    if folder.exists(checkpoints.MANIFEST):
        return folder, checkpoints.verify(folder)
    saved = folder / "checkpoints"
    found = checkpoints.newest_whole(
        saved, lambda _, problem: warn(f"{problem} Trying the checkpoint before it")
    )
    if found:
        return saved / str(found[0]), found[1]
    beside = folder if folder.name == "checkpoints" else folder.parent
    kept = finished(beside)
    advice = f"{beside} has: {', '.join(map(str, kept[-10:]))}."
    raise ConfigError(
        f"run.fork_from: {folder} is no checkpoint, and no run's folder that has one. "
        + (advice if kept else "To start from weights alone, use run.init_from.")
    )


def _run_around(checkpoint: Folder) -> Folder | None:
    """The folder of the run that wrote the checkpoint, unless it was moved out of it."""
    home = checkpoint.parent.parent
    if home.name == "best" and not home.exists("history"):
        home = home.parent
    return home if checkpoint.parent.name == "checkpoints" and home.exists("history") else None
