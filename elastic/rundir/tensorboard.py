"""A run's history as TensorBoard event files, which a rollback or a resume can truncate.

tensorboardX supplies the messages and checksums. Its writers are not used, since they can neither
truncate nor write through pyarrow. It imports torch, so it is itself imported on first use.
"""

import os
import re
import struct
import time
from collections.abc import Iterator
from typing import Any

from elastic.rundir.storage import Folder

# Object stores cannot append, so there the newest part is written again as it grows.
PART_BYTES = 1 << 20
_PART = re.compile(r"events\.out\.tfevents\.(\d+)\.from-step-(\d+)")


class TensorBoardLog:
    """Writes history rows to numbered event files ("parts"), each named by its first step.

    Only the run folder's writer thread uses it. A flush that failed can be repeated.
    """

    def __init__(self, run: Folder) -> None:
        self._folder = run / "tensorboard"
        self._pending: list[tuple[int, bytes]] = []
        self._cut: int | None = None
        self._name = ""
        self._part = b""

    def add(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            scalars = [
                # A tag must be valid UTF-8, which a lone surrogate is not.
                {"tag": name.encode(errors="replace"), "simple_value": float(value)}
                for name, value in row.items()
                if value is not None and name not in ("step", "time")
            ]
            record = _record(wall_time=row["time"], step=row["step"], summary={"value": scalars})
            self._pending.append((row["step"], record))

    def truncate(self, step: int) -> None:
        """Drops the rows after `step`: pending ones now, and stored ones at the next flush."""
        self._pending = [row for row in self._pending if row[0] <= step]
        self._cut = step if self._cut is None else min(step, self._cut)

    def flush(self) -> None:
        if self._cut is not None:
            self._remove_after(self._cut)
            # A reader that has seen the removed rows drops them at the new part's restart mark.
            self._begin(min([self._cut + 1, *(step for step, _ in self._pending[:1])]))
            self._cut = None
        while self._pending:
            if not self._name or len(self._part) >= PART_BYTES:
                self._begin(self._pending[0][0])
            room = PART_BYTES - len(self._part)
            records = []
            for _, record in self._pending:
                records.append(record)
                if (room := room - len(record)) <= 0:
                    break
            self._append(b"".join(records))
            del self._pending[: len(records)]

    def close(self) -> None:
        self.flush()

    def _parts(self) -> list[re.Match[str]]:
        return [found for name in self._folder.names() if (found := _PART.fullmatch(name))]

    def _begin(self, step: int) -> None:
        serial = max((int(part[1]) + 1 for part in self._parts()), default=0)
        name = f"events.out.tfevents.{serial:010d}.from-step-{step}"
        version = _record(wall_time=time.time(), file_version="brain.Event:2")
        restart = _record(wall_time=time.time(), step=step, session_log={"status": "START"})
        self._folder.write(name, version + restart)
        self._name = name
        self._part = version + restart

    def _append(self, records: bytes) -> None:
        if self._folder.local:
            # In place, since TensorBoard keeps the file open. By offset, to overwrite a failed try.
            with open(os.path.join(self._folder.path, self._name), "r+b") as file:
                file.seek(len(self._part))
                file.write(records)
        else:
            self._folder.write(self._name, self._part + records)
        self._part += records

    def _remove_after(self, step: int) -> None:
        """Cuts the stored parts at `step`. None is deleted, so that a reader keeps its place."""
        for part in reversed(self._parts()):
            data = self._folder.read(part[0])
            kept = b"".join(_records_up_to(data, step))
            if kept != data:
                self._folder.write(part[0], kept)
            if int(part[2]) <= step:
                break


def copy_up_to(source: Folder, run: Folder, step: int) -> None:
    """Give `run` the event files of the run `source` that begin by `step`, still to be cut."""
    folder = source / "tensorboard"
    for name in folder.names():
        if (part := _PART.fullmatch(name)) and int(part[2]) <= step:
            (run / "tensorboard").write(name, folder.read(name))


def _records_up_to(data: bytes, step: int) -> Iterator[bytes]:
    """The records of an event file up to `step`, or up to one that a crash tore."""
    from tensorboardX.proto.event_pb2 import Event

    at = 0
    while at + 12 <= len(data):
        end = at + 16 + int.from_bytes(data[at : at + 8], "little")
        payload = data[at + 12 : end - 4]
        if data[at:end] != _framed(payload) or Event.FromString(payload).step > step:
            return
        yield data[at:end]
        at = end


def _record(**fields: Any) -> bytes:
    from tensorboardX.proto.event_pb2 import Event

    return _framed(Event(**fields).SerializeToString())


def _framed(payload: bytes) -> bytes:
    """`payload` as a TFRecord. tensorboardX's RecordWriter frames only into a file of its own."""
    from tensorboardX.record_writer import masked_crc32c

    length = struct.pack("<Q", len(payload))
    return b"".join(part + struct.pack("<I", masked_crc32c(part)) for part in (length, payload))
