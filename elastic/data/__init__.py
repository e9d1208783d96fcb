"""Sampling and loading micro-batches. Also the public home of `read_table` and `Table`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from elastic.tables.read import read_table
    from elastic.tables.table import Table

__all__ = ["Table", "read_table"]

_HOMES = {"Table": "table", "read_table": "read"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"elastic.tables.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'elastic.data' has no attribute {name!r}")
