"""A config as YAML that is safe to keep in the run's folder."""

import dataclasses
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import yaml

from elastic.config.interpolate import escape
from elastic.config.scalars import as_untyped
from elastic.config.schema import Config
from elastic.config.secrets import Origins, has_secret_name, origins_of
from elastic.config.tree import KeyPath, Leaf, dotted
from elastic.util.credentials import without_credentials

REDACTED = "<redacted>"


class _Dumper(yaml.SafeDumper):
    def represent_text(self, text: str) -> yaml.ScalarNode:
        # PyYAML would leave the text 1e-4 unquoted, and it would come back as a number.
        try:
            stays_text = as_untyped(Leaf(text, bare=True)) == text
        except ValueError:
            stays_text = False
        plain = stays_text and text.isascii()
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_config(config: Config) -> str:
    """Every setting, resolved, with no secret. `load_config` reads it back."""
    data = _public(config, (), origins_of(config))
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def _public(value: Any, path: KeyPath, origins: Origins) -> Any:
    origin = origins.get(path)
    if origin and origin.written and origin.value == value:
        # A default, or text around the variable, could be the secret itself.
        only_a_name = re.fullmatch(r"\$\{oc\.env:\s*\w+\s*\}", origin.written)
        if only_a_name or not has_secret_name(dotted(path), value):
            return _without_literal_credentials(origin.written)
        return REDACTED
    if dataclasses.is_dataclass(value) and len(path) < 2:
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {
            key if type(key) is int else str(key): _public(item, (*path, key), origins)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_public(item, (*path, index), origins) for index, item in enumerate(value)]
    if path[0] == "task" and has_secret_name(dotted(path), value):
        return REDACTED
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, str | os.PathLike):
        return escape(without_credentials(str(os.fspath(value))))
    # Any other object's repr may show what it holds.
    return f"<{type(value).__name__}>"


def _without_literal_credentials(written: str) -> str:
    """`s3://${oc.env:ID}:${oc.env:KEY}@bucket` names its credentials, and so may stay whole."""
    variable = r"\$\{oc\.env:\w+\}"
    rest = re.sub(rf"(?<=://)({variable}|[\w.-]*):{variable}@|(?<==){variable}", "", written)
    return written if without_credentials(rest) == rest else without_credentials(written)
