"""Writes the reference of config keys from the schema."""

import inspect
import json
import re
from typing import Any, get_type_hints

from elastic.config.check import range_of
from elastic.config.schema import Config

_HEAD = """<!-- Generated: python -m elastic.config.reference > docs/config.md -->
# Config keys

[Writing a config](config-files.md) has the file format, overrides, rules and limits."""


def reference() -> str:
    lines = [_HEAD]
    for name, kind in get_type_hints(Config).items():
        about = _meaning(Config, name) if name == "task" else kind.__doc__
        lines += ["", f"## `{name}`", "", about]
        if name != "task":
            lines += ["", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
            lines += [_row(kind, k, t, _meaning(kind, k)) for k, t in get_type_hints(kind).items()]
    return "\n".join(lines)


def _row(section: Any, key: str, hint: Any, meaning: str) -> str:
    kind = inspect.formatannotation(hint).replace("'", "`")
    kind = re.sub(r"Optional\[(.*)\]", r"\1", kind)
    kind = re.sub(r"Literal\[(.*?)\]+|Union\[| \| None", r"\1", kind)
    kind = f"{kind.replace(' | ', ', ')}, {range_of(section, key)}".rstrip(", ")
    default = f"`{json.dumps(getattr(section(), key))}`".replace('"', "")
    return f"| `{key}` | {kind} | {default.replace('`???`', 'required')} | {meaning} |"


def _meaning(section: type, key: str) -> str:
    """The docstring of a field, which Python keeps only in the source."""
    return " ".join(inspect.getsource(section).split(f"\n    {key}: ")[1].split('"""')[1].split())


if __name__ == "__main__":
    print(reference())
