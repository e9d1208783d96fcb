"""Keeps secrets out of what a run writes down: its config and its Task's attributes."""

import numbers
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from elastic.config.interpolate import escape
from elastic.config.scalars import Bare, untyped
from elastic.config.schema import Config
from elastic.config.tree import MAX_DEPTH, KeyPath, Resolved, dotted, unfolded
from elastic.util.credentials import without_credentials

_SECRET_WORD = re.compile(
    r"(^|_)(password|passwd|passphrase|pwd|secrets?|credentials?|apikey|authorization)(_|$)"
    r"|(^|_)(api|access|private|account|auth|license|signing|encryption|wandb|openai)_keys?(_|$)"
    r"|(token|password|secret|(^|_)(auth|pass|cookie|dsn|connection_string))$"
)
# Names that only look like a secret's. These are lists of exceptions, so a doubt means a secret.
_TERM = re.compile(
    r"(^|_)(pad|padding|eos|bos|sos|eot|eod|unk|oov|blank|sep|cls|mask|start|end|stop|special"
    r"|image|per|first|last)_token$"
    r"|(^|_)(forward|backward|first|second|final|single|multi|two|low|high|band|per)_pass$"
)
_QUANTITY = re.compile(
    r"(^|_)(n|nb|num|number|max|min|total)_(\w+_)?(token|pass)$"
    r"|^(n|nb|num|number)_\w+s$"
    r"|_(len|length|size|dim|bits|count|weight|rate|ratio|prob|fraction|timeout|ttl)(_s)?$"
)
_LOCATION = re.compile(r"_(file|path|dir|column|field)$")
_SPECIAL_TOKEN = re.compile(r"<[|/]?[A-Za-z_]{1,24}\d{0,3}\|?>|\[/?[A-Z_]{1,24}\]")
_VARIABLE = r"\$\{oc\.env:\w+\}"


def origins_of(config: Config) -> dict[KeyPath, Resolved]:
    """The values that `load_config` took from the environment, or must not resolve again."""
    noted = (getattr(part, "_origins", {}) for part in (config, *vars(config).values()))
    return {path: origin for origins in noted for path, origin in origins.items()}


def has_secret_name(key: str, value: Any) -> bool:
    """Whether any part of the dotted `key` marks this value as a secret."""
    names = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|[- ]", "_", key).lower().split(".")
    names = [_TERM.sub("", name) for name in names if not name.isdecimal()]
    if names and _is_setting(names[-1], value):
        names.pop()
    return not isinstance(value, bool | None) and any(map(_SECRET_WORD.search, names))


def _is_setting(name: str, value: Any) -> bool:
    """Whether name and value together rule out a secret: `n_pass: 3`, `user_token: <|user|>`."""
    text = value if isinstance(value, str) else ""
    # An override on a command line is still text.
    is_number = isinstance(untyped(Bare(text)) if text else value, numbers.Real)
    return bool(
        (is_number and _QUANTITY.search(name))
        or (name.endswith("token") and _SPECIAL_TOKEN.fullmatch(text))
        # Services hand out a key as a JSON file, and people paste its content for its path.
        or (_LOCATION.search(name) and re.fullmatch(r"[\w ~./-]+", str(value)))
    )


def is_secret(config: Config, key: str, value: Any) -> bool:
    """Whether `value`, under this name, holds anything that `dump_config` would not write."""
    from_env = [origin.value for origin in origins_of(config).values() if origin.written]
    known = [item for _, item in _scalars("", from_env) if item not in (None, "")]
    # A short value such as "1" turns up inside other text by chance.
    traced = [item for item in known if isinstance(item, str) and len(item) >= 8]
    return any(
        has_secret_name(name, item)
        or any(type(other) is type(item) and other == item for other in known)
        or (isinstance(item, str) and without_credentials(item) != item)
        or (isinstance(item, str) and any(other in item for other in traced))
        for name, item in _scalars(key, value)
    )


def _scalars(key: str, value: Any, depth: int = 0) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, Mapping | list | tuple | set | frozenset):
        yield key, os.fsdecode(value) if isinstance(value, os.PathLike) else value
    elif depth < MAX_DEPTH:
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _scalars(f"{key}.{name}", item, depth + 1)


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: str, style: str | None = None) -> yaml.ScalarNode:
        # PyYAML would leave the text 1e-4 unquoted, and it would come back as a number.
        plain = not tag.endswith(":str") or (type(untyped(Bare(value))) is str and value.isascii())
        return super().represent_scalar(tag, value, style if plain else '"')


def dump_config(config: Config) -> str:
    """Every setting of `config` as YAML, resolved and with no secret. `load_config` reads it."""
    data = _public(config, (), origins_of(config))
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _public(value: Any, path: KeyPath, origins: dict[KeyPath, Resolved]) -> Any:
    if (origin := origins.get(path)) and (written := origin.written) and origin.value == value:
        # A default, or text around the variable, could be the secret itself.
        only_a_name = re.fullmatch(r"\$\{oc\.env:\s*\w+\s*\}", written)
        if has_secret_name(dotted(path), value) and not only_a_name:
            return "<redacted>"
        # `s3://${oc.env:ID}:${oc.env:KEY}@bucket` only names its credentials, and may stay whole.
        rest = re.sub(rf"(?<=://)({_VARIABLE}|[\w.-]*):{_VARIABLE}@|(?<==){_VARIABLE}", "", written)
        return written if without_credentials(rest) == rest else without_credentials(written)
    if isinstance(value := unfolded(value, path), Mapping):
        items = {key: _public(item, (*path, key), origins) for key, item in value.items()}
        return {key if type(key) is int else str(key): item for key, item in items.items()}
    if isinstance(value, list | tuple):
        return [_public(item, (*path, index), origins) for index, item in enumerate(value)]
    if (path[0] == "task" or path[:2] == ("track", "tags")) and has_secret_name(
        dotted(path), value
    ):
        return "<redacted>"
    if isinstance(value, str | os.PathLike):
        return escape(without_credentials(str(os.fspath(value))))
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    # Any other object's repr may show what it holds.
    return value if isinstance(value, bool | None) else f"<{type(value).__name__}>"
