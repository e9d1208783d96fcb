"""Sampling and loading micro-batches, and the public kinds of data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic.data.mixture import Mixture
    from elastic.data.packed import Packed
    from elastic.data.planned import Planned
    from elastic.data.shards import Shards
    from elastic.tables.read import read_table
    from elastic.tables.table import Table

__all__ = ["Mixture", "Packed", "Planned", "Shards", "Table", "read_table"]

_HOMES = {
    "Mixture": "data.mixture",
    "Packed": "data.packed",
    "Planned": "data.planned",
    "Shards": "data.shards",
    "Table": "tables.table",
    "read_table": "tables.read",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"elastic.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'elastic.data' has no attribute {name!r}")
