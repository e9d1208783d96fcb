"""A run's checkpoints as folders: names, manifests, checksums and pruning.

A checkpoint is finished once it has a manifest, and whole if its files also match the manifest's
checksums. This module does not import torch.
"""

import json
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterable
from typing import Any

import xxhash

from elastic.errors import CheckpointError
from elastic.protocol.records import CheckpointId
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials

FORMAT = 2
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)-gen-(\d+)-(\d+)")


class Damaged(CheckpointError):
    """This checkpoint is not whole. An older one may be."""


def names(checkpoints: Folder) -> list[CheckpointId]:
    """The ids of all checkpoints in the folder, whole or not, oldest first."""
    matches = filter(None, map(_NAME.fullmatch, checkpoints.names()))
    return sorted(CheckpointId(int(m[2]), int(m[3]), int(m[1])) for m in matches)


def checksum(blocks: Iterable[bytes]) -> dict[str, Any]:
    hashed = xxhash.xxh3_128()
    size = 0
    for block in blocks:
        hashed.update(block)
        size += len(block)
    return {"bytes": size, "xxh3_128": hashed.hexdigest()}


def write_manifest(checkpoint: Folder, content: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, **content}
    checkpoint.write(
        MANIFEST, json.dumps({**manifest, "checksum": _seal(manifest)}, indent=1).encode()
    )


def _seal(manifest: dict[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(manifest, sort_keys=True).encode())


def verify(checkpoint: Folder) -> dict[str, Any]:
    """Read every file, check it against the manifest, and return that. Raises `Damaged`."""
    try:
        manifest = json.loads(checkpoint.read(MANIFEST))
        sealed = manifest.pop("checksum") == _seal(manifest)
    except (ValueError, KeyError, TypeError, AttributeError, FileNotFoundError):
        sealed = False
    if not sealed:
        raise Damaged(f"{checkpoint}: {MANIFEST} is missing or damaged.")
    if manifest["format"] > FORMAT:
        raise CheckpointError(
            f"{checkpoint} has format {manifest['format']}, and this release reads up to "
            f"{FORMAT}. Upgrade elastic-trainer."
        )
    for name, expected in manifest["files"].items():
        if not checkpoint.exists(name) or checksum(checkpoint.blocks(name)) != expected:
            raise Damaged(f"{checkpoint}: {name} is missing or does not match its checksum.")
    return manifest


def newest_whole(
    checkpoints: Folder, on_damage: Callable[[CheckpointId, str], None]
) -> tuple[CheckpointId, dict[str, Any]] | None:
    """The id and manifest of the newest whole checkpoint. `on_damage` hears of newer ones.

    Returns None only if no checkpoint was ever finished. If all are damaged it raises, so that the
    run does not silently start again.
    """
    problems = []
    for name in reversed(names(checkpoints)):
        if (checkpoints / str(name)).exists(MANIFEST):
            try:
                return name, verify(checkpoints / str(name))
            except Damaged as error:
                problems.append(str(error))
                on_damage(name, str(error))
    if problems:
        raise CheckpointError(
            "No checkpoint is whole. Restore one, or choose another run.name to start again.\n"
            + "\n".join(problems)
        )
    return None


def prune(
    checkpoints: Folder,
    newest: CheckpointId,
    keep: int,
    damaged: Collection[CheckpointId],
    trusted: int | None = None,
) -> None:
    """Delete the checkpoints before `newest`, which is whole, until `keep` remain.

    The ones that remain are finished, not known to be `damaged`, and of different steps.
    Checkpoints after `newest` are left alone. Up to two more remain for `trusted`: the last up to
    that step, and the next, which takes its place as `trusted` rises.
    """
    older = [name for name in reversed(names(checkpoints)) if name <= newest]
    usable: list[CheckpointId] = []
    for name in older:
        earlier = not usable or name.step < usable[-1].step
        if earlier and name not in damaged and (checkpoints / str(name)).exists(MANIFEST):
            usable.append(name)
    kept = usable[:keep]
    if trusted is not None:
        later = sum(name.step > trusted for name in usable)
        kept += usable[max(0, later - 1) : later + 1]
    for name in older:
        if name not in kept:
            delete(checkpoints, name)


def delete(checkpoints: Folder, name: CheckpointId | str) -> None:
    """The manifest goes first, so that a half-deleted checkpoint never looks finished."""
    (checkpoints / str(name)).delete(MANIFEST)
    checkpoints.delete(str(name))


def tensor_files(checkpoint: Folder, kind: str | tuple[str, ...]) -> list[str]:
    listed = json.loads(checkpoint.read(MANIFEST))["files"]
    return [name for name in listed if name.startswith(kind)]


def owes_evaluation(checkpoint: Folder) -> bool:
    """Whether the run failed before it had evaluated the checkpoint's step."""
    return bool(json.loads(checkpoint.read(MANIFEST)).get("owes_evaluation"))


def left_out(checkpoint: Folder) -> dict[str, float]:
    """The magnitude of each weight that `checkpoint.exclude` kept out of the checkpoint."""
    return dict(json.loads(checkpoint.read("state.json")).get("left_out", {}))


def find_weights(location: str | os.PathLike[str]) -> tuple[Folder, list[str]]:
    """The weight files of a run's newest whole checkpoint, a checkpoint, or a safetensors file."""
    location = os.fspath(location)
    path, mark, query = location.partition("?") if "://" in location else (location, "", "")
    if path.endswith(".safetensors"):
        home, name = os.path.split(path)
        folder = Folder.at((home or ".") + mark + query)
        if folder.exists(name):
            return folder, [name]
    elif (folder := Folder.at(location)).exists(MANIFEST):
        verify(folder)
        return folder, tensor_files(folder, "model")
    elif newest := newest_whole(folder / "checkpoints", _warn):
        folder = folder / "checkpoints" / str(newest[0])
        return folder, tensor_files(folder, "model")
    raise CheckpointError(
        f"{without_credentials(location)} is no checkpoint, no run folder that has one, "
        "and no safetensors file."
    )


def _warn(_: CheckpointId, problem: str) -> None:
    warnings.warn(f"{problem} Trying the checkpoint before it.", stacklevel=2)
