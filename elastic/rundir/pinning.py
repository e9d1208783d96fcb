"""`run.init_from`, verified once by the driver, so that no worker reads it all again."""

from dataclasses import replace

from elastic.config import Config
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder


class _Pinned(str):
    """The location as the user gave it, which also knows the checkpoint that was verified there.

    It keeps that when pickled. As a plain string it is still right, and is verified again.
    """

    checkpoint: str | None
    """The name of a run's checkpoint. None if the location is itself a checkpoint."""


def pin_init_from(config: Config) -> Config:
    """Verify `run.init_from`, and return a config in which it stands for exactly those weights."""
    location = config.run.init_from
    if not location:
        return config
    folder, _ = checkpoints.find_weights(location)
    if location.partition("?")[0].endswith(".safetensors"):  # which has no checksums
        return config
    pinned = _Pinned(location)
    pinned.checkpoint = None if folder.path == Folder.at(location).path else folder.name
    return replace(config, run=replace(config.run, init_from=pinned))


def find_pinned(location: str) -> tuple[Folder, list[str]]:
    """Like `checkpoints.find_weights`, but it trusts the driver's pin."""
    if isinstance(location, _Pinned):
        folder = Folder.at(location)
        if location.checkpoint:
            folder = folder / "checkpoints" / location.checkpoint
        if folder.exists(checkpoints.MANIFEST):  # else the run that it belongs to has pruned it
            return folder, checkpoints.tensor_files(folder, "model")
    return checkpoints.find_weights(location)
