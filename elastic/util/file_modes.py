"""The mode that a new file should have, for libraries that write theirs with 600."""

import contextlib
import os
import shutil
import uuid


def give_default_mode(path: str | os.PathLike[str]) -> None:
    """Give the file the mode of one that `open` creates beside it.

    Asking for the umask would mean setting it, for all threads.
    """
    probe = os.path.join(os.path.dirname(path), f".mode.{uuid.uuid4().hex[:8]}")
    with contextlib.suppress(OSError), open(probe, "x"):  # some mounts have no modes
        try:
            shutil.copymode(probe, path)
        finally:
            os.unlink(probe)
