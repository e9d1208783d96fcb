"""A node's cache of converted tables. One process fills an entry while the others wait."""

import contextlib
import errno
import hashlib
import json
import os
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from filelock import lock_descriptor

from elastic.errors import DataError

STALL_TIMEOUT_S = 900.0
KEEP_UNUSED_S = 30 * 24 * 3600
KEEP_TEMPORARY_S = 3600


def cache_root(kind: str = "tables") -> Path:
    if chosen := os.environ.get("ELASTIC_CACHE_DIR"):
        return Path(chosen).expanduser().absolute() / kind
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(home) / "elastic" / kind


@contextlib.contextmanager
def entry(
    slot: Any, version: Any, fill: Callable[[str, str], None], temporary: bool = False
) -> Iterator[str]:
    """Yields the folder that `fill(folder, scratch)` wrote, locked until the block ends.

    A slot keeps one version. Processes that have mapped a removed version can still read it.
    """
    root = cache_root()
    home = root / (("run-" if temporary else "") + _digest(slot))
    folder = home / _digest(version)
    with _locked(home):
        if not folder.is_dir():
            _remove_unused(root)
            _empty(home)
            try:
                with _disk_errors(root):
                    (home / "draft").mkdir()
                    (home / "scratch").mkdir()
                    fill(str(home / "draft"), str(home / "scratch"))
                    (home / "draft").rename(folder)
            finally:
                shutil.rmtree(home / "draft", ignore_errors=True)
                shutil.rmtree(home / "scratch", ignore_errors=True)
        os.utime(home)
        yield str(folder)


@contextlib.contextmanager
def _locked(home: Path) -> Iterator[None]:
    """Holds a slot's lock, waiting while its holder makes progress. A crash frees the lock."""
    seen = None
    since = time.monotonic()
    while True:
        try:
            home.mkdir(parents=True, exist_ok=True)
            lock = (home / "lock").open("a")
        except OSError as error:
            raise _cannot_write(home.parent, error) from None
        with lock:
            if _try_lock(lock):
                yield
                return
        if (written := _bytes_in(home)) != seen:
            seen = written
            since = time.monotonic()
        elif time.monotonic() - since > STALL_TIMEOUT_S:
            raise DataError(
                f"Another process is converting this data in {home}, but has written nothing for "
                f"{STALL_TIMEOUT_S:g} s. End that process, or set ELASTIC_CACHE_DIR to another "
                "folder."
            )
        time.sleep(0.05)


def _try_lock(lock: IO[str]) -> bool:
    try:
        locked = lock_descriptor(lock.fileno(), blocking=False)
        # The slot may have been removed, with this file, since it was opened.
        return locked and os.path.samestat(os.fstat(lock.fileno()), os.stat(lock.name))
    except FileNotFoundError:
        return False


def _remove_unused(root: Path) -> None:
    for home in root.iterdir():
        keep_s = KEEP_TEMPORARY_S if home.name.startswith("run-") else KEEP_UNUSED_S
        with contextlib.suppress(OSError):
            if time.time() - home.stat().st_mtime > keep_s:
                with (home / "lock").open("r+") as lock:
                    if _try_lock(lock):
                        shutil.rmtree(home)


def _empty(home: Path) -> None:
    for child in home.iterdir():
        if child.is_dir():
            shutil.rmtree(child, ignore_errors=True)


def _bytes_in(home: Path) -> int:
    total = 0
    with contextlib.suppress(OSError):
        for file in home.glob("*/*"):
            total += file.stat().st_size
    return total


@contextlib.contextmanager
def _disk_errors(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            raise _cannot_write(root, error) from None
        raise


def _cannot_write(root: Path, error: OSError) -> DataError:
    return DataError(
        f"Cannot write the table cache in {root}: {error.strerror or error}. Set "
        "ELASTIC_CACHE_DIR to a local folder with room for the data."
    )


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:24]
