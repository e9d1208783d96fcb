"""Writes the config reference: `python -m elastic.config.reference > docs/config.md`."""

import ast
import dataclasses
import inspect
import itertools
import json
from collections.abc import Iterator
from typing import Any, get_type_hints

from omegaconf import MISSING

from elastic.config import interpolate, tree
from elastic.config.check import RANGES
from elastic.config.schema import Config

_HEAD = """\
# Configuration

<!-- Generated: python -m elastic.config.reference > docs/config.md -->

A config is a YAML file, a dict, a `DictConfig` or an `elastic.Config`. It is checked before Ray
starts, and an error names the key and its file and line.

```yaml
task:
  _target_: elastic.recipes.TextGPT
  path: ${oc.env:HOME}/books
train:
  steps: 1e3
  global_batch_size: 32
  micro_batch_size: 8
scaling:
  max_workers: 4
```

Overrides follow the file: `elastic train run.yaml train.steps=500 'checkpoint.exclude=[trunk.*]'`.
`key=null` clears a key. In Python, `elastic.config.load_config(source, overrides)` does the same.
"""

_TAIL = f"""\
## Rules between keys

- Exactly one of `train.steps` and `train.epochs` is given.
- `micro_batch_size` is at most `global_batch_size`. If it does not divide it, a step's last
  micro-batch is short. The number of micro-batches is a multiple of `mesh.shard`.
- `min_workers` and `max_workers` are multiples of `mesh.shard` x `mesh.tensor`.
- `resources_per_worker` holds neither `CPU` nor `GPU`, which have keys of their own, nor
  `object_store_memory`.
- `run.name` is one folder's name: no `/ \\ ? # %`, no leading dot, at most 200 bytes.

## How values are read

Outside `task`, the key's type decides: `steps: 1e3` is 1000, `name: 1.10` is the text `1.10`,
`seed: 010` is 10, and `shuffle: no` is false. Anything else of the wrong type, and NaN, is an
error. `???` marks a value that an override must fill in.

Under `task` there is no schema, so the spelling decides:

| Written | Read as |
|---|---|
| `1e-4`, `0.5`, `.inf` | A float. So is the text `"1e-4"` in a dict, as PyYAML leaves it |
| `12`, `1_000`, `0x1f` | An integer |
| `true`, `false`; `null`, `~`, nothing | A boolean; `None` |
| `yes`, `no`, `on`, `off`, `None`, `010`, `0,5` | An error: each has two readings. Quote text |
| Anything quoted, and all else (`1:30`, `2024-01-31`) | Text |

A file may be UTF-8, UTF-16 or Windows-1252, with or without a byte-order mark, with any line
ending, and indented with spaces or with tabs alone. Anchors, aliases and `<<` work. A key given
twice, a second document, curly quotes, non-breaking spaces around a key and custom tags are errors.

## Interpolation and secrets

OmegaConf's `${{train.steps}}`, `${{.sibling}}`, `${{oc.env:NAME,default}}`, `oc.decode`,
`oc.select` and resolvers that you register are resolved once, in the process that loads the config.
A resolver sees its arguments, not the rest of the config. A variable is text under `task`; for a
number, write `${{oc.decode:${{oc.env:LR}}}}`. `\\${{` is a plain `${{`.

The run's folder keeps the resolved config as `config.yaml`, without secrets:

- A value from the environment is written as its interpolation.
- The value of a key named like a secret (`hf_token`, `password`, `api_key`; not `tokenizer`,
  `max_tokens` or `pad_token`) is written as `<redacted>`.
- URIs lose their `user:password@` and the values of signature and token parameters.

## Limits

| What | At most |
|---|---|
| A file's size | {tree.MAX_BYTES >> 20} MiB |
| Levels of nesting | {tree.MAX_DEPTH} |
| Values, as aliases or interpolations expand | {tree.MAX_VALUES:,} |
| Characters in them | {tree.MAX_CHARACTERS:,} |
| Keys and references that one interpolation passes through | {interpolate.MAX_CHAIN} |
| Resolver calls | {interpolate.MAX_CALLS:,}, of {interpolate.MAX_CALL_LENGTH:,} characters each |
"""


def reference() -> str:
    parts = [_HEAD]
    for section, kind in get_type_hints(Config).items():
        if dataclasses.is_dataclass(kind):
            about = [
                inspect.getdoc(kind),
                "",
                "| Key | Type | Default | Meaning |",
                "|---" * 4 + "|",
            ]
            about += _rows(section, kind)
        else:
            about = [_declared(Config)[section][1]]
        parts.append("\n".join([f"## `{section}`", "", *map(str, about), ""]))
    return "\n".join([*parts, _TAIL])


def _rows(section: str, kind: Any) -> Iterator[str]:
    declared = _declared(kind)
    for field in dataclasses.fields(kind):
        annotation, meaning = declared[field.name]
        shown = annotation.replace(" | None", "").replace("Literal[", "").replace("']", "'")
        shown = shown.replace(" | ", " or ").replace("'", "`")
        if allowed := RANGES.get(f"{section}.{field.name}"):
            shown += f", {allowed}"
        factory: Any = field.default_factory
        default = factory() if callable(factory) else field.default
        text = default if isinstance(default, str) else json.dumps(default)
        text = "required" if default == MISSING else f"`{text}`"
        yield f"| `{field.name}` | {shown} | {text} | {meaning} |"


def _declared(kind: Any) -> dict[str, tuple[str, str]]:
    """Each field's annotation and docstring. Python keeps the latter only in the source."""
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(first.target): (
            ast.unparse(first.annotation),
            " ".join(ast.literal_eval(second.value).split()),
        )
        for first, second in itertools.pairwise(definition.body)
        if isinstance(first, ast.AnnAssign) and isinstance(second, ast.Expr)
    }


if __name__ == "__main__":
    print(reference(), end="")
