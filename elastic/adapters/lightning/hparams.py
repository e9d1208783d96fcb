"""What `save_hyperparameters()` has kept, as settings for config.yaml and the trackers."""

import contextlib
import os
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from types import SimpleNamespace
from typing import Any

_PLAIN = str | int | float | os.PathLike | None
_DEEPEST = 4


def settings_of(prefix: str, value: Any, depth: int = 0) -> dict[str, Any]:
    """The plain values, each under a name of its own, so that a secret hides no other."""
    if isinstance(value, _PLAIN):
        return {prefix: value}
    if isinstance(value, list | tuple) and all(isinstance(each, _PLAIN) for each in value):
        return {prefix: list(value)}
    if isinstance(value, Namespace | SimpleNamespace):
        value = vars(value)
    elif is_dataclass(value) and not isinstance(value, type):
        value = {each.name: getattr(value, each.name, None) for each in fields(value)}
    found: dict[str, Any] = {}
    for key in value if isinstance(value, Mapping) and depth < _DEEPEST else ():
        with contextlib.suppress(Exception):  # OmegaConf raises for a value that it cannot resolve
            found |= settings_of(f"{prefix}_{key}", value[key], depth + 1)
    return found
