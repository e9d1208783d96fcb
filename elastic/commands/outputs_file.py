"""An evaluation's outputs as a file: a table with a row for each sample, or torch's own format."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from elastic.commands.output import csv_rows, require_writable, writing
from elastic.errors import ConfigError, ElasticError
from elastic.util.credentials import without_credentials
from elastic.util.printable import printable

_JSON = (bool, int, float, str, list, tuple, dict, type(None))


def check_path(path: str) -> None:
    if "://" in path or not path.lower().endswith((".csv", ".pt")):
        raise ConfigError(
            f"--output {printable(without_credentials(path))} is not understood. Give a local "
            "file whose name ends in .csv or .pt."
        )
    require_writable(path)


def write_outputs(outputs: dict[str, Any], path: str, raw: bool) -> None:
    # Joining never gives a dict, so these are named sets.
    is_named = any(isinstance(value, dict) for value in outputs.values())
    sets: Mapping[Any, dict[str, Any]] = outputs if is_named else {None: outputs}
    if not any(sets.values()):
        raise ElasticError(
            f"There is nothing to write to {printable(path)}: loss() returned no outputs. Let it "
            "return elastic.Loss(value, outputs={...})."
        )
    if path.lower().endswith(".csv"):
        _write_table(sets, path, raw)
        return
    import torch

    with writing(path), open(path, "wb") as file:
        torch.save(outputs, file)


def _write_table(sets: Mapping[str | None, dict[str, Any]], path: str, raw: bool) -> None:
    for outputs in sets.values():
        if len({len(value) for value in outputs.values()}) > 1:
            lengths = ", ".join(f"{key!r} has {len(value)}" for key, value in outputs.items())
            raise ElasticError(
                f"The outputs make no table, since their lengths differ: {lengths}. Give --output "
                "a name that ends in .pt."
            )
    keys = list(dict.fromkeys(key for outputs in sets.values() for key in outputs))
    with csv_rows(path, raw) as write:
        write(keys if None in sets else ["dataset", *keys])
        for name, outputs in sets.items():
            for row in _rows(outputs):
                cells = [row.get(key) for key in keys]
                write(cells if name is None else [name, *cells])


def _rows(outputs: dict[str, Any]) -> Iterator[dict[str, Any]]:
    for values in zip(*outputs.values(), strict=True):
        yield dict(zip(outputs, map(_cell, values), strict=True))


def _cell(value: Any) -> Any:
    """A number or a text as it is, and anything nested as JSON."""
    value = value if isinstance(value, _JSON) else _plain(value)
    is_nested = isinstance(value, list | tuple | dict)
    return json.dumps(value, default=_plain, ensure_ascii=False) if is_nested else value


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
