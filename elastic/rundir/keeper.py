"""Which of a run's checkpoints count, and which files may go. Nothing else deletes weights."""

import contextlib
import time
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from elastic.errors import CheckpointError
from elastic.protocol.records import CheckpointId
from elastic.protocol.worker import CheckpointPart
from elastic.rundir import best, checkpoints
from elastic.rundir.files import STORAGE_ERRORS
from elastic.rundir.lease import Lease
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import sizes

Found = tuple[CheckpointId, dict[str, Any]]


class CheckpointKeeper:
    """Only the lease's holder may have one, and use it from one thread."""

    def __init__(self, run: Folder, keep: int, warn: Callable[[str], None]) -> None:
        self.newest: CheckpointId | None = None
        """The newest that is known to be whole."""
        self._run = run
        self._folder = run / "checkpoints"
        self._keep = keep
        self._warn = warn
        self.damaged: set[CheckpointId] = set()
        """These are of no use to the run, and stay until a newer one is whole."""

    def find(self) -> Found | None:
        """Verify the newest whole checkpoint. Raises if there was one, and none is left."""

        def on_damage(name: CheckpointId, problem: str) -> None:
            if name not in self.damaged:
                self.damaged.add(name)
                self._warn(f"{problem} Trying the checkpoint before it")

        found = checkpoints.newest_whole(self._folder, on_damage)
        if self.newest and not found:
            raise CheckpointError(
                f"No worker has the run's state, and {self._folder} no longer holds its checkpoint "
                f"of step {self.newest.step}. Put that back, and run again."
            )
        self.newest = found[0] if found else None
        return found

    def discard_after(self, lease: Lease, step: int, may_restart: bool) -> None:
        """Remove the checkpoints after `step`, which may hold wrong numbers."""
        finished = [name for name in checkpoints.names(self._folder) if self._is_finished(name)]
        trusted = [name for name in finished if name.step <= step]
        if not (trusted or may_restart):
            raise CheckpointError(
                f"The steps after {step} may hold wrong numbers, and {self._folder} no longer has "
                "a checkpoint from before them. Put one back, and start a run with run.fork_from."
            )
        self.newest = max(trusted, default=None)
        lease.note_saved(self.newest.step if self.newest else -1)
        lease.renew()
        for name in reversed(finished):
            if name.step > step:
                lease.guarded(partial(self._delete, name))
        lease.guarded(partial(best.drop_after, self._run, self.newest.step if self.newest else 0))

    def require_nothing_lost(self, saved_steps: set[int] | None, history_step: int) -> None:
        """Before a launch, after `find`. `saved_steps` is None if the run has kept no record."""
        names = checkpoints.names(self._folder)
        unfinished = [name for name in names if not self._is_finished(name)]
        if newest := self.newest:
            later = [name for name in unfinished if name > newest and name.step > newest.step]
            if lost := [name for name in later if name.step in (saved_steps or ())]:
                raise CheckpointError(
                    f"{self._folder / str(lost[-1])} was whole once, and has lost its "
                    "manifest.json. Nothing was changed. Put that back, or move the checkpoint "
                    f"away to go on from step {newest.step}."
                )
            return
        kept = self._run / "best" / "checkpoints"
        folders = [kept / str(name) for name in checkpoints.names(kept)]
        if saved_steps == set() and not folders:
            self.damaged.update(unfinished)
            for name in unfinished:
                self._warn(
                    f"The run's first save, of step {name.step}, was cut off, so it starts again. "
                    f"{self._folder / str(name)} stays until a checkpoint is whole"
                )
            return
        folders += [self._folder / str(name) for name in unfinished]
        weights = [str(f) for f in folders if any(n.startswith("model") for n in f.names())]
        found = [f"a history up to step {history_step}"] if saved_steps and history_step else []
        found += [f"weights in {', '.join(weights[-3:])}"] if weights else []
        if found:
            raise CheckpointError(
                f"{self._run} has {' and '.join(found)}, but no checkpoint with a manifest.json in "
                "checkpoints/, so it cannot resume. Nothing was changed. Put the checkpoints back; "
                "or choose another run.name, with run.init_from to start from a model.safetensors; "
                "or delete the run's folder to start again from step 0."
            )

    def commit(
        self,
        lease: Lease,
        parts: list[CheckpointPart],
        content: dict[str, Any],
        trusted: int | None = None,
    ) -> tuple[str, CheckpointId]:
        """Write the manifest, and prune. Returns any failure, and the checkpoint to use.

        With verification, `trusted` is the step to which a verdict may go back.
        """
        name = parts[0].name
        if self.newest and (name.step == self.newest.step or name < self.newest):
            # A step's first save stays, as somebody may hold its path. A late one may be pruned.
            with contextlib.suppress(*STORAGE_ERRORS):
                lease.guarded(partial(self._delete_if_unfinished, name))
            return "", self.newest
        failure = next((part.failure for part in parts if part.failure), "")
        try:
            if not failure:
                lease.renew()
                lease.guarded(partial(self._write_manifest, parts, content))
                lease.note_saved(name.step)
                self.newest = name
        except STORAGE_ERRORS as error:
            failure = str(error)
        try:
            if failure:
                lease.guarded(partial(self._delete, name))  # on a full disk, this makes room again
            elif not parts[0].salvaged:
                lease.guarded(
                    lambda: checkpoints.prune(self._folder, name, self._keep, self.damaged, trusted)
                )
        except STORAGE_ERRORS as error:
            self._warn(f"Cannot remove old checkpoints: {error}")
        return failure, name

    def _write_manifest(self, parts: list[CheckpointPart], content: dict[str, Any]) -> None:
        name = parts[0].name
        folder = self._folder / str(name)
        files = {file: info for part in parts for file, info in part.files.items()}
        present = sizes(folder)
        for file, info in files.items():
            if present.get(file) != info["bytes"]:
                raise FileNotFoundError(f"{folder / file} was written, but is gone or cut short")
        owed = {"owes_evaluation": True} if parts[0].owes_evaluation else {}
        manifest = {"step": name.step, "time": time.time(), "files": files, **content, **owed}
        checkpoints.write_manifest(folder, manifest)

    def sweep(
        self, lease: Lease, before_generation: float, under_way: Collection[CheckpointId] = ()
    ) -> None:
        """Remove the saves of earlier generations that nobody will finish."""
        try:
            for name in checkpoints.names(self._folder):
                is_over = name.generation < before_generation and name not in under_way
                if is_over and name not in self.damaged and not self._is_finished(name):
                    lease.guarded(partial(self._delete, name))
                    if self.newest is None or name > self.newest:  # else its pruning was cut off
                        self._warn(
                            f"The save of step {name.step} was cut off. Its files are removed"
                        )
        except STORAGE_ERRORS as error:
            self._warn(f"Cannot remove an unfinished checkpoint: {error}")

    def _is_finished(self, name: CheckpointId) -> bool:
        return name == self.newest or (self._folder / str(name)).exists(checkpoints.MANIFEST)

    def _delete_if_unfinished(self, name: CheckpointId) -> None:
        if not self._is_finished(name):
            self._delete(name)

    def _delete(self, name: CheckpointId) -> None:
        checkpoints.delete(self._folder, name)
