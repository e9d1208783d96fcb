"""Taking a copy of weights, which the run that wrote them may prune at any moment.

Within one file system the copy is hard links, and within one store the store makes it. It is
verified afterwards, when there is no more hurry.
"""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from elastic.errors import CheckpointError
from elastic.protocol.records import CheckpointId
from elastic.rundir import checkpoints
from elastic.rundir.files import STORAGE_ERRORS
from elastic.rundir.storage import Folder

_TRIES = 20
"""How many checkpoints in a row a live run may prune before one is copied."""


@dataclass(frozen=True)
class Staged:
    origin: Folder
    """The checkpoint or the file that was copied."""
    manifest: dict[str, Any] | None
    """None for a safetensors file."""


class Staging:
    """Copies into `target`. `go_on` is called between files and blocks, and may raise."""

    def __init__(
        self, target: Folder, warn: Callable[[str], None], go_on: Callable[[], None]
    ) -> None:
        self._target = target
        self._warn = warn
        self._go_on = go_on

    def stage(self, source: Folder) -> Staged:
        """`source` is a safetensors file, a checkpoint, or a run's folder."""
        if source.name.endswith(".safetensors") and source.parent.exists(source.name):
            self._copy(source.name, source.parent)
            return Staged(source, None)
        if source.exists(checkpoints.MANIFEST):
            return self._checkpoint(source)
        return self._newest(source)

    def _newest(self, run: Folder) -> Staged:
        saved = run / "checkpoints"
        damaged: dict[CheckpointId, str] = {}
        tries = 0
        while tries < _TRIES + len(damaged):
            tries += 1
            names = checkpoints.names(saved)
            unharmed = (each for each in reversed(names) if each not in damaged)
            name = next(
                (n for n in unharmed if (saved / str(n)).exists(checkpoints.MANIFEST)), None
            )
            if name is None and names == checkpoints.names(saved):
                raise CheckpointError(_nothing_in(run, list(damaged.values())))
            if name is None:
                continue
            try:
                staged = self._checkpoint(saved / str(name))
            except (*STORAGE_ERRORS, checkpoints.Damaged) as error:
                # Pruning takes the manifest first.
                if (saved / str(name)).exists(checkpoints.MANIFEST):
                    if not isinstance(error, checkpoints.Damaged):
                        raise
                    damaged[name] = str(error)
                self._target.parent.delete(self._target.name)
            else:
                for problem in damaged.values():
                    self._warn(f"{problem} An older checkpoint is evaluated")
                return staged
        raise CheckpointError(
            f"{run} pruned {_TRIES} checkpoints in a row before one could be copied. Raise its "
            "checkpoint.keep, or save less often."
        )

    def _checkpoint(self, checkpoint: Folder) -> Staged:
        manifest = checkpoint.read(checkpoints.MANIFEST)
        try:
            listed = set(json.loads(manifest)["files"])
        except (ValueError, KeyError, TypeError):
            listed = set()  # `verify` words it
        for name in listed.intersection(checkpoint.names()):
            self._copy(name, checkpoint)
        self._target.write(checkpoints.MANIFEST, manifest)
        named_as_original = replace(self._target, location=checkpoint.location)
        return Staged(checkpoint, checkpoints.verify(named_as_original))

    def _copy(self, name: str, source: Folder) -> None:
        self._go_on()
        target = self._target
        # A hard link to a relative symbolic link, as in Hugging Face's cache, would lead nowhere.
        is_link = source.local and os.path.islink((source / name).path)
        if source.filesystem.equals(target.filesystem) and not is_link:
            target.copy(name, source)
        else:
            for _ in target.copying(name, source):
                self._go_on()


def _nothing_in(run: Folder, problems: list[str]) -> str:
    if problems:
        return "\n".join([f"No checkpoint of {run} is whole.", *problems])
    return (
        f"There is nothing to evaluate: {run} is no checkpoint, no run folder that has one, and no "
        "safetensors file. Train first, or name another checkpoint."
    )
