"""A run's history as TensorBoard event files, which a rollback or a resume can truncate.

TensorBoard's own package supplies the messages and their framing, since tensorboardX and torch's
writer both import torch. Its file writers can neither truncate nor write through pyarrow.
"""

import html
import io
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from elastic.protocol.records import HAS_EVALUATION
from elastic.rundir.rows import between, rows_of
from elastic.rundir.storage import Folder
from elastic.rundir.upkeep import Warnings, content, sizes
from elastic.util.printable import excerpt

# Object stores cannot append, so there the newest part is written again as it grows.
PART_BYTES = 1 << 20
CATCH_UP_ROWS = 10_000
"""A flush takes at most this many rows from the history, so that no checkpoint waits long."""
MOST_CHARACTERS = 100_000
"""Of one text. TensorBoard takes a record's checksum in pure Python, while checkpoints wait."""
# Markdown leaves a <pre> alone, but for code fences and tabs.
_AS_ENTITIES = {ord(character): f"&#{ord(character)};" for character in "`~\t"}
_PART = re.compile(r"events\.out\.tfevents\.(\d+)\.from-step-(\d+)")


class TensorBoardLog:
    """Writes history rows to numbered event files ("parts"), each named by its first step.

    `rows` returns the history, from which steps that the files lack are written again. Only the
    run folder's writer thread uses it. A flush that failed can be repeated.
    """

    def __init__(self, run: Folder, rows: Callable[[], pa.Table] | None = None) -> None:
        self._folder = run / "tensorboard"
        self._rows = rows
        self._warnings = Warnings()
        self._pending: list[tuple[int, bytes]] = []
        self._cut: int | None = None
        self._reached = 0
        """The last step that the files are meant to hold."""
        self._written = 0
        """The last step that they do hold."""
        self._sizes: dict[str, int] = {}
        self._serial = 0
        self._name = ""
        self._part = b""

    def take_warnings(self) -> list[str]:
        """What has been found wrong with the files since the last call."""
        return self._warnings.take()

    def add(self, rows: list[dict[str, Any]]) -> None:
        if rows:
            if not self._name:
                self._cut_at(rows[0]["step"] - 1)  # an earlier writer may have got further
            self._pending += map(_encoded, rows)
            self._reached = rows[-1]["step"]

    def truncate(self, step: int) -> None:
        """Drops the rows after `step`: pending ones now, and stored ones at the next flush."""
        self._pending = [row for row in self._pending if row[0] <= step]
        self._reached = step
        self._cut_at(step)

    def flush(self) -> None:
        self._flush(CATCH_UP_ROWS)

    def close(self) -> None:
        self._flush(None)

    def _flush(self, most_rows: int | None) -> None:
        if not self._name and self._cut is None:
            return
        listed = {name: size for name, size in sizes(self._folder).items() if _PART.fullmatch(name)}
        self._notice_losses(listed)
        if self._cut is not None:
            self._restart(self._cut, listed)
            self._cut = None
        due = self._pending[0][0] - 1 if self._pending else self._reached
        if self._rows and self._written < due:
            missing = between(self._rows(), self._written, due)
            for batch in missing.slice(0, most_rows).to_batches(CATCH_UP_ROWS):
                self._write([_encoded(row) for row in rows_of(batch)])
            if most_rows is not None and len(missing) > most_rows:
                return
        self._write(self._pending)

    def _cut_at(self, step: int) -> None:
        self._cut = step if self._cut is None else min(step, self._cut)

    def _notice_losses(self, listed: dict[str, int]) -> None:
        lost = [name for name, size in self._sizes.items() if listed.get(name, 0) < size]
        lost += [name for name, size in listed.items() if size == 0]
        if lost:
            listed.update(dict.fromkeys(lost, 0))  # an open TensorBoard waits for its file
            first = min(map(_first_step, lost))
            then = "are written again from the history" if self._rows else "may be missing"
            self._warnings.add(
                f"{self._folder / min(lost)} was deleted or cut short. The scalars from step "
                f"{first} on {then}."
            )
            self._cut_at(first - 1 if self._rows else self._reached)
        if self._rows and not self._name:  # the first part may have gone between two runs
            begins = min(map(_first_step, listed), default=1)
            if between(self._rows(), 0, begins - 1):
                self._cut_at(0)

    def _restart(self, step: int, listed: dict[str, int]) -> None:
        """Cuts the stored parts at `step`. Each keeps its head, so a reader keeps its place."""
        self._sizes = {}
        self._written = 0
        for name in sorted(listed, reverse=True):
            self._serial = max(self._serial, int(name.split(".")[3]) + 1)
            if self._written and listed[name]:
                continue
            data = content(self._folder, name) or b""
            records = list(_records_up_to(data, step))
            kept = b"".join(record for _, record in records) or _head()
            listed[name] = len(kept)
            if kept != data:
                self._folder.write(name, kept)
            self._written = max([self._written, *(row_step for row_step, _ in records)])
        self._sizes = listed
        # A reader that has seen the removed rows drops them at the new part's restart mark.
        after = self._written if self._rows else step
        self._begin(min([after + 1, *(each for each, _ in self._pending[:1])]))

    def _begin(self, step: int) -> None:
        name = f"events.out.tfevents.{self._serial:010d}.from-step-{step}"
        restart = _record(wall_time=time.time(), step=step, session_log={"status": "START"})
        part = _head() + restart
        self._folder.write(name, part)
        self._serial += 1
        self._name = name
        self._part = part
        self._sizes[name] = len(self._part)

    def _write(self, rows: list[tuple[int, bytes]]) -> None:
        """Takes rows off the list as they are stored."""
        while rows:
            if len(self._part) >= PART_BYTES:
                self._begin(rows[0][0])
            room = PART_BYTES - len(self._part)
            records = []
            for _, record in rows:
                records.append(record)
                if (room := room - len(record)) <= 0:
                    break
            self._append(b"".join(records))
            self._written = rows[len(records) - 1][0]
            del rows[: len(records)]

    def _append(self, records: bytes) -> None:
        if self._folder.local:
            # In place, since TensorBoard keeps the file open. By offset, to overwrite a failed try.
            with open(os.path.join(self._folder.path, self._name), "r+b") as file:
                file.seek(len(self._part))
                file.write(records)
        else:
            self._folder.write(self._name, self._part + records)
        self._part += records
        self._sizes[self._name] = len(self._part)


def copy_up_to(source: Folder, run: Folder, step: int) -> None:
    """Give `run` the event files of the run `source` that begin by `step`, still to be cut."""
    folder = source / "tensorboard"
    for name in sizes(folder):
        if _PART.fullmatch(name) and _first_step(name) <= step and (data := content(folder, name)):
            (run / "tensorboard").write(name, data)


def _first_step(name: str) -> int:
    return int(name.rpartition("-")[2])


def _encoded(row: dict[str, Any]) -> tuple[int, bytes]:
    values = [
        # A tag must be valid UTF-8, which a lone surrogate is not.
        _value(name.encode(errors="replace"), value)
        for name, value in row.items()
        if value is not None and name not in ("step", "time", HAS_EVALUATION)
    ]
    return row["step"], _record(wall_time=row["time"], step=row["step"], summary={"value": values})


def _value(tag: bytes, value: float | str) -> dict[str, Any]:
    if not isinstance(value, str):
        return {"tag": tag, "simple_value": float(value)}
    # The text plugin renders HTML, with Markdown or without. This shows literally in both.
    literal = html.escape(excerpt(value, MOST_CHARACTERS), quote=False).translate(_AS_ENTITIES)
    block = f"<pre><code>{literal}</code></pre>"
    return {
        "tag": tag + b"/text_summary",  # a tag has one plugin, and the metric may be a number too
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {"dtype": "DT_STRING", "string_val": [block.encode()]},
    }


def _records_up_to(data: bytes, step: int) -> Iterator[tuple[int, bytes]]:
    """The records of an event file up to `step`, or up to one that a crash tore.

    Each comes with its step if it is a row, and else with 0.
    """
    from tensorboard.compat.proto.event_pb2 import Event

    at = 0
    while at + 12 <= len(data):
        end = at + 16 + int.from_bytes(data[at : at + 8], "little")
        payload = data[at + 12 : end - 4]
        if data[at:end] != _framed(payload) or (event := Event.FromString(payload)).step > step:
            return
        yield event.step if event.HasField("summary") else 0, data[at:end]
        at = end


def _head() -> bytes:
    return _record(wall_time=time.time(), file_version="brain.Event:2")


def _record(**fields: Any) -> bytes:
    from tensorboard.compat.proto.event_pb2 import Event  # on first use, off a run's start

    return _framed(Event(**fields).SerializeToString())


def _framed(payload: bytes) -> bytes:
    """`payload` as a TFRecord."""
    from tensorboard.summary.writer.record_writer import RecordWriter

    record = io.BytesIO()
    RecordWriter(record).write(payload)
    return record.getvalue()
