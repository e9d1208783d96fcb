"""An evaluation's outputs as a file: a table with a row for each sample, or torch's own format."""

import contextlib
import json
import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from itertools import count, islice
from typing import Any

from elastic.commands.output import require_writable, row_writer, writing
from elastic.errors import ConfigError, ElasticError
from elastic.rundir.storage import Folder
from elastic.util.credentials import without_credentials
from elastic.util.printable import printable

_JSON = (bool, int, float, str, list, tuple, dict, type(None))
_MOST_PATHS = 1000
"""A longer list or dict on a Task is its data."""


def check_path(path: str) -> None:
    if "://" in path or not path.lower().endswith((".csv", ".pt")):
        raise ConfigError(
            f"--output {printable(without_credentials(path))} is not understood. Give a local "
            "file whose name ends in .csv or .pt."
        )
    require_writable(path)


def check_not_read(path: str, given: Any, depth: int = 3) -> None:
    """Refuse to write over a file that the Task's arguments or attributes name."""
    if isinstance(given, Mapping | list | tuple):
        values = given.values() if isinstance(given, Mapping) else given
        for each in islice(values, _MOST_PATHS if depth else 0):
            check_not_read(path, each, depth - 1)
    elif isinstance(given, str | os.PathLike) and os.path.exists(path):
        named = os.path.expanduser(given)
        if os.path.exists(named) and os.path.samefile(path, named):
            raise ConfigError(
                f"{printable(path)} is a file that the Task names. Give another for the output."
            )


def write_outputs(
    outputs: dict[str, Any], samples: int | dict[str, int], path: str, raw: bool
) -> None:
    sets: Mapping[Any, dict[str, Any]] = outputs if isinstance(samples, dict) else {None: outputs}
    if not any(sets.values()):
        raise ElasticError(
            f"There is nothing to write to {printable(path)}: loss() returned no outputs. Let it "
            "return elastic.Loss(value, outputs={...})."
        )
    if not path.lower().endswith(".csv"):
        _write_tensors(outputs, path)
        return
    for name, each in sets.items():
        lengths = {len(value) for value in each.values()}
        if len(lengths) > 1:
            _write_tensors(outputs, kept := _unused(path))
            shown = ", ".join(f"{key!r} has {len(value)}" for key, value in each.items())
            raise ElasticError(
                f"The outputs make no table, since their lengths differ: {shown}. They are in "
                f"{printable(kept)} instead, for torch.load."
            )
        size = samples[name] if isinstance(samples, dict) else samples
        if lengths - {size}:
            print(
                f"elastic: warning: The outputs have {lengths.pop():,} rows for {size:,} samples, "
                "so a row is not a sample. For that, each value of Loss.outputs must be a tensor, "
                "an array or a list, with one entry for each sample",
                file=sys.stderr,
            )
    _write_table(sets, path, raw)


def _unused(path: str) -> str:
    names = (f"{path}{f'.{number}' if number else ''}.pt" for number in count())
    return next(name for name in names if not os.path.lexists(name))


@contextlib.contextmanager
def _replacing(path: str) -> Iterator[str]:
    """Yields a draft, so that a failed write leaves an earlier file whole."""
    folder, name = os.path.split(os.path.realpath(path))
    with writing(path), Folder.at(folder).writing(name) as draft:
        yield draft
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, draft)


def _write_tensors(outputs: dict[str, Any], path: str) -> None:
    import torch

    with _replacing(path) as draft, open(draft, "wb") as file:
        torch.save(outputs, file)


def _write_table(sets: Mapping[str | None, dict[str, Any]], path: str, raw: bool) -> None:
    keys = list(dict.fromkeys(key for outputs in sets.values() for key in outputs))
    label = next(each for n in count() if (each := "dataset" + "_" * n) not in keys)
    with _replacing(path) as draft, open(draft, "w", encoding="utf-8", newline="") as file:
        write = row_writer(file, raw)
        write(keys if None in sets else [label, *keys])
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
