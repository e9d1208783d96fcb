"""Writing one object of a store, in bounded memory, so that no reader ever sees a part of it.

pyarrow cannot abort an upload: closing a stream, or just dropping it, puts whatever was written so
far in the object's place. So a stream that breaks off is kept open for good.
"""

import contextlib
import ctypes
from collections.abc import Callable, Iterable
from functools import partial

from pyarrow import NativeFile, fs

from elastic.rundir.retries import Backoff

IN_FLIGHT = 80 << 20
"""The most that an upload queues: a part of 10 MiB for each of pyarrow's eight threads."""

_unfinished: list[NativeFile] = []
"""Streams under way, and those that broke off and must never be closed."""
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_unfinished))  # not even as the interpreter exits


def upload(filesystem: fs.FileSystem, path: str, blocks: Callable[[], Iterable[bytes]]) -> None:
    """Make `blocks()` the object's content. Each attempt calls it anew."""
    backoff = Backoff()
    if filesystem.type_name in ("s3", "gcs"):
        backoff.run(lambda: _upload_whole(filesystem, path, blocks(), backoff.progressed))
    else:
        backoff.run(lambda: _upload_plainly(filesystem, path, blocks()))


def _upload_whole(
    filesystem: fs.FileSystem, path: str, blocks: Iterable[bytes], progressed: Callable[[], None]
) -> None:
    opening = map(partial(filesystem.open_output_stream, compression=None), [path])
    opened: list[NativeFile] = []
    try:
        opened.extend(opening)  # with an assignment, a signal's exception could drop the stream
    finally:
        _unfinished.extend(opened)
    (sink,) = opened
    try:
        queued = 0
        for block in blocks:
            sink.write(block)
            queued += len(block)
            if queued >= IN_FLIGHT:
                if filesystem.type_name == "s3":  # GCS queues nothing, and its flush hides errors
                    _await_parts(sink)
                queued = 0
                progressed()
        sink.close()
    finally:
        if sink.closed:
            _unfinished.remove(sink)


def _await_parts(sink: NativeFile) -> None:
    try:
        sink.flush()
    except OSError:
        with contextlib.suppress(OSError):
            sink.close()  # once a part has failed, this frees the stream and completes nothing
        raise


def _upload_plainly(filesystem: fs.FileSystem, path: str, blocks: Iterable[bytes]) -> None:
    with filesystem.open_output_stream(path, compression=None) as sink:
        for block in blocks:
            sink.write(block)
