"""Starting a command again under a run's hash seed, for commands that compute in this process."""

import contextlib
import json
import os
import sys

from elastic.errors import ElasticError
from elastic.rundir import checkpoints
from elastic.rundir.storage import Folder
from elastic.util.hash_seed import VARIABLE, own_hash_seed, wanted_hash_seed


def restart_with_hash_seed(recorded: int | None = None) -> None:
    """Replace this process by the same command under the hash seed that workers would get.

    `recorded` is a manifest's `hash_seed`. Call it early, before importing torch or a Task. It
    returns if the seed is right, or if starting again could do harm: in a program that only calls
    `elastic.cli.main`, or under a debugger.
    """
    seed = wanted_hash_seed(recorded) or 0
    if own_hash_seed() == seed or sys.flags.ignore_environment or sys.gettrace():
        return
    main = getattr(sys.modules["__main__"], "__spec__", None)
    is_ours = os.path.basename(sys.argv[0]) == "elastic" or (
        main is not None and main.name == "elastic.__main__"
    )
    if is_ours and os.environ.get(VARIABLE) != str(seed):
        sys.stdout.flush()
        sys.stderr.flush()
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, {**os.environ, VARIABLE: str(seed)})


def recorded_hash_seed(location: str | Folder) -> int | None:
    """The seed in a checkpoint's manifest, or in a run's newest. Whoever loads it verifies it."""
    with contextlib.suppress(OSError, ValueError, AttributeError, ElasticError):
        folder = location if isinstance(location, Folder) else Folder.at(location)
        saved = folder / "checkpoints"
        for each in [folder, *(saved / str(name) for name in reversed(checkpoints.names(saved)))]:
            if each.exists(checkpoints.MANIFEST):
                return json.loads(each.read(checkpoints.MANIFEST)).get("hash_seed")
    return None
