"""Writing one worker's part of a checkpoint, in the background, from a copy."""

import json
import threading
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from safetensors.torch import save_file

from elastic.comm.mesh import Mesh
from elastic.state.catalog import checksum
from elastic.state.snapshot import MODEL, Piece, Snapshot
from elastic.storage import Folder

Files = dict[str, dict[str, Any]]
"""Each file's size and checksum."""


def is_excluded(key: str, patterns: Sequence[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


class Saver:
    """Writes one checkpoint at a time, and keeps the copy's memory for the next."""

    def __init__(self, exclude: Sequence[str]) -> None:
        self._exclude = exclude
        self._copies: dict[str, torch.Tensor] = {}
        self._idle = threading.Event()
        self._idle.set()

    def wait(self, timeout_s: float) -> bool:
        return self._idle.wait(timeout_s)

    def copy(self, snapshot: Snapshot) -> Snapshot:
        """The only part of a save that training waits for."""
        pieces, device = {}, None
        for key, piece in snapshot.pieces.items():
            dropped = key.startswith(MODEL) and is_excluded(key[len(MODEL) :], self._exclude)
            if dropped or not piece.owned:
                continue
            live, copy = piece.tensor, self._copies.get(key)
            if copy is None or (copy.shape, copy.dtype) != (live.shape, live.dtype):
                copy = torch.empty(live.shape, dtype=live.dtype, pin_memory=live.is_cuda)
                self._copies[key] = copy
            pieces[key] = Piece(
                copy.copy_(live, non_blocking=True), piece.shape, piece.offset, True
            )
            device = live.device if live.is_cuda else device
        if device:
            torch.cuda.current_stream(device).synchronize()
        return Snapshot(snapshot.tree, pieces)

    def start(
        self, copy: Snapshot, folder: Folder, mesh: Mesh, done: Callable[[Files, str], None]
    ) -> None:
        """`done(files, "")`, or `done({}, reason)`, is called from another thread."""

        def work() -> None:
            try:
                done(_write(copy, folder, mesh), "")
            except Exception as error:
                done({}, str(error) or repr(error))
            finally:
                self._idle.set()

        self._idle.clear()
        threading.Thread(target=work, name="elastic-saver", daemon=True).start()


def _write(copy: Snapshot, folder: Folder, mesh: Mesh) -> Files:
    suffix = f"-{mesh.position:05d}-of-{mesh.size:05d}" if mesh.size > 1 else ""
    weights = {k[len(MODEL) :]: p for k, p in copy.pieces.items() if k.startswith(MODEL)}
    others = {key: piece for key, piece in copy.pieces.items() if not key.startswith(MODEL)}
    writers: dict[str, Callable[[str], object]] = {
        f"model{suffix}.safetensors": partial(_write_tensors, weights),
        f"training{suffix}.safetensors": partial(_write_tensors, others),
    }
    if mesh.position == 0:
        writers["state.json"] = partial(_write_json, copy.tree)
    files = {}
    for name, write in writers.items():
        with folder.writing(name) as path:
            write(path)
            with open(path, "rb") as file:
                files[name] = checksum(iter(partial(file.read, 1 << 20), b""))
    return files


def _write_tensors(pieces: dict[str, Piece], path: str) -> None:
    parts = {
        key: {"shape": piece.shape, "offset": piece.offset}
        for key, piece in pieces.items()
        if piece.tensor.shape != piece.shape
    }
    metadata = {"format": "pt"} | ({"parts": json.dumps(parts)} if parts else {})
    save_file({key: piece.tensor for key, piece in pieces.items()}, path, metadata)


def _write_json(tree: dict[str, Any], path: str) -> None:
    with open(path, "w") as file:
        json.dump(tree, file)
