"""Updates the tables of settings in a page: `python -m elastic.config.reference docs/config.md`."""

import inspect
import json
import re
import sys
from pathlib import Path
from typing import Any, get_type_hints

from elastic.config.check import range_of
from elastic.config.schema import Config


def reference(page: str) -> str:
    """`page`, with the part between its two comments written anew from the schema."""
    head, start, _, end, tail = re.split(r"(<!-- .* -->)", page)
    lines = [head + start]
    for name, kind in get_type_hints(Config).items():
        about = _meaning(Config, name) if name == "task" else kind.__doc__
        lines += ["", f"## `{name}`", "", about]
        if name != "task":
            lines += ["", "| Key | Type | Default | Meaning |", "|---|---|---|---|"]
            lines += [_row(kind, k, t, _meaning(kind, k)) for k, t in get_type_hints(kind).items()]
    return "\n".join([*lines, "", end + tail])


def _row(section: Any, key: str, hint: Any, meaning: str) -> str:
    kind = inspect.formatannotation(hint).replace("'", "`")
    kind = re.sub(r"Optional\[(\w+)\]|Literal\[(.*?)\]+|Union\[| \| None", r"\1\2", kind)
    kind = f"{kind.replace(' | ', ', ')}, {range_of(section, key)}".rstrip(", ")
    default = f"`{json.dumps(getattr(section(), key))}`".replace('"', "")
    return f"| `{key}` | {kind} | {default.replace('`???`', 'required')} | {meaning} |"


def _meaning(section: type, key: str) -> str:
    """The docstring of a field, which Python keeps only in the source."""
    return " ".join(inspect.getsource(section).split(f"\n    {key}: ")[1].split('"""')[1].split())


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(reference(Path(sys.argv[1]).read_text()))
