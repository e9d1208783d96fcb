"""Writing one worker's part of a checkpoint, in the background, from a copy."""

import contextlib
import json
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from elastic.comm.mesh import Mesh
from elastic.protocol.phases import PhaseTracker
from elastic.rundir.checkpoints import checksum
from elastic.rundir.storage import Folder
from elastic.state.host_copy import copy_tensors
from elastic.state.pinned import HostBlock
from elastic.state.snapshot import MODEL, Piece, Snapshot
from elastic.state.tensor_files import write_file
from elastic.util import descriptors

Files = dict[str, dict[str, Any]]
"""Each file's size and checksum."""
Done = Callable[[Files, str, float], None]
"""Called on the saver's thread with the files, the failure if any, and how long training stood
still."""


class Saver:
    """Writes one checkpoint at a time, and keeps the copy's memory for the next.

    Even the copy is made in the background, while the next step computes its gradient. Its memory
    is pinned only after the first write, so that no step waits for that.
    """

    def __init__(
        self,
        device: torch.device,
        before_copy: Callable[[], object] = lambda: None,
        before_write: Callable[[], object] = lambda: None,
    ) -> None:
        self._before_write = before_write
        self._before_copy = before_copy
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._copies: dict[str, torch.Tensor] = {}
        self._idle = threading.Event()
        self._copied = threading.Event()
        self._idle.set()
        self._copied.set()
        self._pause_s = 0.0

    def wait(self, timeout_s: float) -> bool:
        """Wait for the write under way, if any. False if it outlasts the timeout."""
        return self._idle.wait(timeout_s)

    def wait_for_copy(self, phases: PhaseTracker) -> float:
        """Call it before weights or optimizer state change. Returns the seconds waited."""
        if self._copied.is_set():
            return 0.0
        phases.enter("update")  # should the copy hang, this worker is to blame
        began = time.perf_counter()
        self._copied.wait()
        waited_s = time.perf_counter() - began
        self._pause_s += waited_s
        return waited_s

    def start(
        self,
        snapshot: Snapshot,
        left_out: dict[str, float],
        folder: Folder,
        mesh: Mesh,
        done: Done,
        last: bool = False,
    ) -> None:
        """Begin to write, once `wait` has returned True. No checkpoint follows the `last`."""
        began = time.perf_counter()
        dropped = {MODEL + key for key in left_out}
        pieces = {key: p for key, p in snapshot.pieces.items() if p.owned and key not in dropped}
        sources = [p.tensor if p.steady else p.tensor.clone() for p in pieces.values()]
        block = self._make_room(pieces)
        copies = {key: replace(p, tensor=self._copies[key]) for key, p in pieces.items()}
        copy = Snapshot(snapshot.tree | {"left_out": left_out}, copies)
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(mesh.device))

        def work() -> None:
            try:
                try:
                    self._before_copy()
                    copy_tensors([piece.tensor for piece in copies.values()], sources, self._stream)
                finally:
                    sources.clear()  # the model may be dropped while storage is slow
                    self._copied.set()
                self._before_write()
                files = _write(copy, folder, mesh)
                failure = ""
            except Exception as error:
                files = {}
                failure = str(error) or repr(error)
                if descriptors.ran_out(error):
                    failure += f", since {descriptors.shortage().rstrip('.')}"
            try:
                done(files, failure, self._pause_s)
                if self._stream and not last:
                    with contextlib.suppress(RuntimeError):  # later copies are then just slower
                        block.pin()
            finally:
                self._idle.set()

        self._idle.clear()
        self._copied.clear()
        self._pause_s = time.perf_counter() - began
        threading.Thread(target=work, name="elastic-saver", daemon=True).start()

    def _make_room(self, pieces: dict[str, Piece]) -> HostBlock:
        """Reserve address space for each tensor that has no copy of its shape and dtype yet."""
        lacking = {
            key: torch.empty(live.shape, dtype=live.dtype, device="meta")
            for key, live in ((key, piece.tensor) for key, piece in pieces.items())
            if (copy := self._copies.get(key)) is None
            or (copy.shape, copy.dtype) != (live.shape, live.dtype)
        }
        block = HostBlock(list(lacking.values()))
        self._copies.update(zip(lacking, block.tensors, strict=True))
        return block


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
    metadata = {"parts": json.dumps(parts)} if parts else {}
    write_file({key: piece.tensor for key, piece in pieces.items()}, path, metadata)


def _write_json(tree: dict[str, Any], path: str) -> None:
    with open(path, "w") as file:
        json.dump(tree, file)
