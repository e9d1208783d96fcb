"""`run.fork_from`: filling a new run's folder from another run's checkpoint.

The folder ends up as if its own run had stopped at that step, so all else is an ordinary resume.
`fork.json` is written first and the checkpoint's manifest last. Until a worker's build has been
found to fit, the fork is a draft, which gives way to a config with another source, or with none.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pyarrow as pa

from elastic.errors import CheckpointError, ConfigError
from elastic.protocol.records import CheckpointId
from elastic.rundir import checkpoints, tensorboard
from elastic.rundir.disputes import doubt, last_trusted_step, unsettled
from elastic.rundir.history import History, read_events, read_history
from elastic.rundir.origin import FILE, Origin, read_origin, spellings
from elastic.rundir.rows import between
from elastic.rundir.settings import SettingsLog, read_spans
from elastic.rundir.storage import Folder, is_uri
from elastic.rundir.upkeep import Warnings, WatchedFile, size
from elastic.util.credentials import without_credentials

_TRIES = 3
"""A live source may prune its checkpoint during the copy, and then has a newer one."""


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
        self._best = run / "best" / "checkpoints"
        self._warnings = Warnings()
        self._file = WatchedFile(run, FILE, self._warnings)
        self.origin = self._stored = read_origin(run)
        self._damaged = self.origin is None and run.exists(FILE)
        if self.origin:
            self._file.size = size(run, FILE)
        elif self._damaged:
            # It stays in place, since it alone tells the next resume that the run is a fork.
            self._warnings.add(
                f"{run / FILE} is damaged, so run.fork_from cannot be checked against it. To end "
                "this warning, delete that file and remove run.fork_from."
            )

    def take_warnings(self) -> list[str]:
        """What has been found wrong with the file since the last call."""
        return self._warnings.take()

    def prepare(self, source: str | None, warn: Callable[[str], None]) -> None:
        """Make the folder a fork of `source`, unless it is one. None asks for no fork."""
        resumable = bool(finished(self._run / "checkpoints"))
        if self._damaged:
            if source and not resumable:
                raise CheckpointError(
                    f"{self._run / FILE} is damaged, and the run has no finished checkpoint of its "
                    "own. Nothing was deleted. Choose another run.name, or delete that file to "
                    "make the fork again."
                )
            return
        if self.origin and self.origin.draft and self._is_more_than_a_copy(self.origin):
            self.keep()
        origin = self.origin
        if resumable and origin and source and origin.is_meant_by(source):
            return
        if origin and origin.draft:
            if not source:
                self._clear()
        elif source and (resumable or finished(self._best)):
            what = f"a fork of {origin.checkpoint}" if origin else "a run that is no fork"
            raise ConfigError(
                f"run.fork_from is {without_credentials(source)}, but {self._run} already holds "
                f"{what}. Choose another run.name for the new fork, or remove run.fork_from to "
                "resume that run."
            )
        elif source:
            self._require_nothing_saved(source)
        if source:
            self._fork(source, warn)

    def keep(self) -> None:
        """The run fits its source: from the next `flush` on, it is no draft."""
        if self.origin and self.origin.draft:
            self.origin = replace(self.origin, draft=False)

    def flush(self) -> None:
        if self._file.is_lost():
            self._stored = None
        if self.origin and self.origin != self._stored:
            self._file.write(self.origin.encode())
            self._stored = self.origin

    def _is_more_than_a_copy(self, draft: Origin) -> bool:
        """Whether a draft may hold weights that exist nowhere else."""
        saved = self._run / "checkpoints"
        # The run has trained if the write that ends the draft failed, or an old file came back.
        later = [n for n in checkpoints.names(saved) if n.step != draft.step]
        later += [n for n in checkpoints.names(self._best) if n.step > draft.step]
        # A URI is stored without its credentials, so only a path can be looked up.
        if later or is_uri(draft.checkpoint):
            return bool(later)
        source = Folder.at(draft.checkpoint)
        return bool(finished(saved)) and not source.exists(checkpoints.MANIFEST)

    def _require_nothing_saved(self, source: str) -> None:
        homes = (self._run / "checkpoints", self._best)
        found = [str(home / name) for home in homes for name in home.names()]
        saves = [event.step for event in self._history.events if event.kind == "checkpoint"]
        if found:
            what = f"holds files that may be weights, with no manifest: {', '.join(found[-5:])}"
        elif saves:
            what = f"holds a run that saved step {saves[-1]}, whose checkpoints are gone"
        else:
            return
        raise CheckpointError(
            f"run.fork_from is {without_credentials(source)}, but {self._run} {what}. Nothing was "
            "deleted. Choose another run.name for the fork, or move that run's folder away."
        )

    def _fork(self, source: str, warn: Callable[[str], None]) -> None:
        for tries_left in reversed(range(_TRIES)):
            try:
                checkpoint, manifest = _find(source, warn)
                self._clear()
                self._copy(source, checkpoint, manifest["step"])
                return _warn_of_dispute(checkpoint, manifest["step"], warn)
            except (OSError, pa.ArrowException, checkpoints.Damaged) as error:
                if not tries_left:
                    problem = f"Cannot fork {source} into {self._run} (run.fork_from): {error}"
                    raise CheckpointError(without_credentials(problem)) from None

    def _copy(self, source: str, checkpoint: Folder, step: int) -> None:
        home = _run_around(checkpoint)
        rows = between(read_history(home), 0, step) if home else None
        self.origin = Origin(
            spellings=list(dict.fromkeys([*spellings(source), str(checkpoint)])),
            checkpoint=str(checkpoint),
            step=step,
            has_history=bool(rows),
            history_from=rows["step"][0].as_py() if rows else 1,
        )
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
        reached = [name for name in finished(home / "best" / "checkpoints") if name.step <= step]
        for name in reached[-1:]:
            kept, target = (r / "best" / "checkpoints" / str(name) for r in (home, self._run))
            if kept.exists("score.json"):
                target.write("score.json", kept.read("score.json"))
                _copy_checkpoint(kept, target)

    def _clear(self) -> None:
        """Remove what a draft, or a run that never saved, has left. Its events stay."""
        for saved in (self._run / "checkpoints", self._best):
            for name in checkpoints.names(saved):
                (saved / str(name)).delete(checkpoints.MANIFEST)
        for each in ("checkpoints", "best", "tensorboard", "config.yaml"):
            self._run.delete(each)
        self._history.start_over()
        self._history.flush()
        self._settings.spans = []
        self._settings.flush()
        self._file.size = None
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


def _warn_of_dispute(checkpoint: Folder, step: int, warn: Callable[[str], None]) -> None:
    home = _run_around(checkpoint)
    if home and (dispute := unsettled(read_events(home))):
        trusted = last_trusted_step(home, dispute)
        if step > trusted:
            warn(doubt(dispute, step, trusted))


def _run_around(checkpoint: Folder) -> Folder | None:
    """The folder of the run that wrote the checkpoint, unless it was moved out of it."""
    home = checkpoint.parent.parent
    if home.name == "best" and not home.exists("history"):
        home = home.parent
    return home if checkpoint.parent.name == "checkpoints" and home.exists("history") else None
