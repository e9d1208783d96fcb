"""The text files under a path, and windows of their bytes."""

import bisect
import itertools
import os
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path

import torch
import xxhash

from elastic import DataError
from elastic.util.text import marked_encoding

_BLOCK = 1 << 16
_HASHED_BLOCKS = 4096


def text_files(path: str, also: Callable[[Path], object] = lambda file: False) -> list[Path]:
    """A file, or a folder's text files in name order, without hidden files and run folders."""
    root = Path(path)
    try:
        if root.is_dir():
            files = [file for file in _walk(root) if _is_text(file) or also(file)]
        elif _is_text(root) or also(root):
            files = [root]
        else:
            raise DataError(f"{path} is not plain text. If it is compressed, unpack it first.")
        files = [file for file in files if file.stat().st_size]
    except FileNotFoundError as error:
        raise DataError(
            f"{error.filename} does not exist. Set `path` to a text file or a folder of them, "
            "at a place that every worker can read."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot read {error.filename}: {error.strerror}.") from None
    if not files:
        raise DataError(f"{path} holds no text. Set `path` to a text file or a folder of them.")
    return files


def _walk(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield entry
        # A run's own folder grows while it trains, and a link may lead in a circle.
        elif entry.is_dir() and not entry.is_symlink() and not (entry / "run.json").exists():
            yield from _walk(entry)


def _is_text(file: Path) -> bool:
    with file.open("rb") as stream:
        head = stream.read(4096)
    return b"\0" not in head or marked_encoding(head) in ("utf-16", "utf-32")


class Bytes:
    """Files laid end to end, and read on demand, so that memory does not grow with them."""

    def __init__(self, files: list[Path]) -> None:
        self._files = files
        self._starts = [0, *itertools.accumulate(map(os.path.getsize, files))]

    def __len__(self) -> int:
        return self._starts[-1]

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the text. Of a huge one it takes evenly spaced blocks, to keep joins quick."""
        digest = xxhash.xxh3_128()
        stride = max(_BLOCK, len(self) // _HASHED_BLOCKS)
        for start in range(0, len(self), stride):
            digest.update(self.read(start, min(_BLOCK, len(self) - start)))
        return digest.hexdigest()

    def read(self, start: int, size: int) -> bytearray:
        data = bytearray()
        index = bisect.bisect_right(self._starts, start) - 1
        while len(data) < size:
            at = start + len(data)
            wanted = min(size - len(data), self._starts[index + 1] - at)
            with self._files[index].open("rb", buffering=0) as stream:
                stream.seek(at - self._starts[index])
                part = stream.read(wanted)
            if len(part) < wanted:
                raise DataError(f"{self._files[index]} shrank during the run. Train on a copy.")
            data += part
            index += 1
        return data


class ByteWindows:
    """Sample i is `context` + 1 bytes. Neighbours share one, so each byte is predicted once."""

    def __init__(self, text: Bytes, context: int, windows: range) -> None:
        self._text = text
        self._context = context
        self._windows = windows

    @property
    def elastic_fingerprint(self) -> str:
        return self._text.fingerprint

    def __len__(self) -> int:
        return len(self._windows)

    def __getitem__(self, index: int) -> torch.Tensor:
        data = self._text.read(self._windows[index] * self._context, self._context + 1)
        return torch.frombuffer(data, dtype=torch.uint8).long()
