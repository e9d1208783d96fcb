"""Python's hash seed. It decides the order of a set of strings, and is fixed as Python starts."""

import os
import sys
from collections.abc import Mapping

import psutil

VARIABLE = "PYTHONHASHSEED"


def hash_seed_in(variables: Mapping[str, str]) -> int | None:
    """The seed that these variables give a new process. None means a random one."""
    text = variables.get(VARIABLE, "").strip()
    return int(text) if text.isascii() and text.isdigit() and int(text) < 2**32 else None


def own_hash_seed() -> int | None:
    """The seed of this process. None means a random one."""
    if not sys.flags.hash_randomization:
        return 0
    if sys.flags.ignore_environment:
        return None
    try:
        # The variables at the start: scripts often set this one later, to no effect.
        return hash_seed_in(psutil.Process().environ()) or None
    except psutil.Error:
        return None


def wanted_hash_seed(recorded: int | None) -> int | None:
    """The seed that a checkpoint has recorded, or else the user's. With neither, a run takes 0."""
    return hash_seed_in(os.environ) if recorded is None else recorded
