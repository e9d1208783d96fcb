"""A run's history as TensorBoard scalars.

The few fields that this needs are encoded here, because importing tensorboardX imports torch.
The tests read the files with TensorBoard itself.
"""

import functools
import math
import os
import re
import struct
import time
from collections.abc import Iterator
from typing import Any

import google_crc32c

from elastic.rundir.storage import Folder

# Object stores cannot append, so there the newest part is written again as it grows.
PART_BYTES = 1 << 20
_PART = re.compile(r"events\.out\.tfevents\.(\d+)\.from-step-(\d+)")
_FLOAT32_MAX = 3.4028234e38


class TensorBoardLog:
    """Rows go into numbered parts, each named by its first step. A failed flush can be repeated."""

    def __init__(self, run: Folder) -> None:
        self._folder = run / "tensorboard"
        self._pending: list[tuple[int, bytes]] = []
        self._cut: int | None = None
        self._name = ""
        self._part = b""

    def add(self, rows: list[dict[str, Any]]) -> None:
        for row in rows:
            scalars = b"".join(
                _scalar(name, value)
                for name, value in row.items()
                if value is not None and name not in ("step", "time")
            )
            self._pending.append((row["step"], _event(row["time"], row["step"], 5, scalars)))

    def truncate(self, step: int) -> None:
        """Forget the rows after `step`, from the next flush on."""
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
            room, records = PART_BYTES - len(self._part), []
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
        version = _event(time.time(), 0, 3, b"brain.Event:2")
        restart = _event(time.time(), step, 7, b"\x08\x01")  # SessionLog(status=START)
        self._folder.write(name, version + restart)
        self._name, self._part = name, version + restart

    def _append(self, records: bytes) -> None:
        if self._folder.local:
            # In place, since TensorBoard keeps the file open; by offset, to cover a failed try.
            with open(os.path.join(self._folder.path, self._name), "r+b") as file:
                file.seek(len(self._part))
                file.write(records)
        else:
            self._folder.write(self._name, self._part + records)
        self._part += records

    def _remove_after(self, step: int) -> None:
        """Parts are emptied and not deleted, so that a reader never loses its place."""
        for part in reversed(self._parts()):
            data = self._folder.read(part[0])
            kept = b"".join(_records_up_to(data, step))
            if kept != data:
                self._folder.write(part[0], kept)
            if int(part[2]) <= step:
                break


def _records_up_to(data: bytes, step: int) -> Iterator[bytes]:
    """Ends early at a record that a crash tore."""
    at = 0
    while at + 12 <= len(data):
        end = at + 16 + int.from_bytes(data[at : at + 8], "little")
        payload = data[at + 12 : end - 4]
        if data[at:end] != _framed(payload) or _read_varint(payload[10:20]) > step:
            return
        yield data[at:end]
        at = end


def _event(wall_time: float, step: int, field: int, body: bytes) -> bytes:
    """Event(wall_time, step), with a file_version (field 3), summary (5) or session_log (7)."""
    return _framed(struct.pack("<BdB", 0x09, wall_time, 0x10) + _varint(step) + _field(field, body))


def _scalar(name: str, value: float) -> bytes:
    if abs(value) > _FLOAT32_MAX:
        value = math.copysign(math.inf, value)
    return _scalar_head(name) + struct.pack("<f", value)


@functools.lru_cache(maxsize=4096)
def _scalar_head(name: str) -> bytes:
    """Summary.Value(tag, simple_value), up to the four bytes of the value."""
    return _field(1, _field(1, name.encode(errors="replace")) + b"\x15" + bytes(4))[:-4]


def _field(number: int, body: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(body)) + body


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)


def _read_varint(data: bytes) -> int:
    return data[0] if data[0] < 128 else data[0] & 127 | _read_varint(data[1:]) << 7


def _framed(payload: bytes) -> bytes:
    length = len(payload).to_bytes(8, "little")
    return length + _checksum(length) + payload + _checksum(payload)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, masked as the TFRecord format asks."""
    crc = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
