"""Which values must not be written down, and where a loaded config's values came from."""

import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from elastic.config.schema import Config
from elastic.config.tree import KeyPath, Leaf
from elastic.util.credentials import without_credentials

Origins = dict[KeyPath, Leaf]

_ORIGINS = "_elastic_origins"
_SECRET_WORD = re.compile(
    r"(^|_)(password|passwd|passphrase|pwd|secrets?|credentials?|apikey|authorization)(_|$)"
    r"|(^|_)(api|access|private|account|auth|license|signing|encryption|wandb|openai)_keys?(_|$)"
    r"|(token|password|secret|(^|_)(auth|pass|cookie|dsn|connection_string))$"
)
# A tokenizer's special tokens are settings, not secrets.
_VOCABULARY = re.compile(
    r"(^|_)(pad|eos|bos|unk|sep|cls|mask|start|end|stop|special|image|per|first|last)_token$"
)
# A short value such as "1" turns up inside other text by chance.
_SHORTEST_TRACED = 8


def is_secret(config: Config, key: str, value: Any) -> bool:
    """Whether `value`, under this name, holds anything that `dump_config` would not write."""
    from_env = [
        item
        for leaf in origins_of(config).values()
        if leaf.written
        for _, item in _scalars("", leaf.value)
        if item not in (None, "")
    ]
    for name, item in _scalars(key, value):
        if has_secret_name(name, item):
            return True
        if isinstance(item, str) and without_credentials(item) != item:
            return True
        for known in from_env:
            if type(known) is type(item) and known == item:
                return True
            traced = isinstance(known, str) and len(known) >= _SHORTEST_TRACED
            if traced and isinstance(item, str) and known in item:
                return True
    return False


def has_secret_name(key: str, value: Any) -> bool:
    """Whether any part of the dotted `key` marks this value as a secret."""
    if value is None or isinstance(value, bool):
        return False
    for part in key.split("."):
        name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[- ]", "_", part).lower()
        if _SECRET_WORD.search(name) and not _VOCABULARY.search(name):
            return True
    return False


def remember_origins(config: Config, origins: Origins) -> None:
    # On every section too, so that they outlive a `dataclasses.replace` of some.
    for holder in _holders(config):
        vars(holder)[_ORIGINS] = origins


def origins_of(config: Any) -> Origins:
    """The leaves that came from the environment, or that must not be resolved a second time."""
    found: Origins = {}
    for holder in _holders(config):
        found |= vars(holder).get(_ORIGINS, {})
    return found


def _holders(config: Any) -> list[Any]:
    return [part for part in (config, *vars(config).values()) if dataclasses.is_dataclass(part)]


def _scalars(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if depth > 32:
        return
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from _scalars(f"{key}.{name}", item, depth + 1)
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _scalars(key, item, depth + 1)
    else:
        yield key, os.fsdecode(value) if isinstance(value, os.PathLike) else value
