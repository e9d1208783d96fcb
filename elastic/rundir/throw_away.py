"""The folder of an evaluation alone or a profile, which lies beside the runs while that lasts."""

import contextlib
import json
import re
import uuid
from dataclasses import asdict
from pathlib import Path
from typing import Literal

from elastic.rundir.files import STORAGE_ERRORS
from elastic.rundir.storage import Folder
from elastic.util.processes import ProcessId

WEIGHTS = "weights"
"""The subfolder with the copy of what is evaluated."""
_OWNER = "owner.json"
_NAME = re.compile(r"\.(evaluation|profile)-[0-9a-f]{12}")


def new_name(kind: Literal["evaluation", "profile"] = "evaluation") -> str:
    """No `run.name` has a leading dot."""
    return f".{kind}-{uuid.uuid4().hex[:12]}"


def missing_parents(folder: Folder) -> list[Path]:
    """The local folders that `create` would make on its way, innermost first."""
    return [each for each in Path(folder.path).parents if folder.local and not each.exists()]


def create(folder: Folder) -> None:
    """Also removes those beside it whose process was killed, as far as this machine can tell."""
    folder.write(_OWNER, json.dumps(asdict(ProcessId.own())).encode())
    home = folder.parent
    for name in filter(_NAME.fullmatch, home.names()):
        with contextlib.suppress(*STORAGE_ERRORS, ValueError, TypeError):
            if ProcessId(**json.loads((home / name).read(_OWNER))).is_running() is False:
                home.delete(name)


def remove(folder: Folder) -> str:
    """Returns a warning if that fails."""
    try:
        folder.parent.delete(folder.name)
    except STORAGE_ERRORS as error:
        return f"Cannot remove {folder}, which is of no further use: {error}"
    return ""
