"""The arguments of `read_table`, checked."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from elastic.data.tables.names import position
from elastic.errors import DataError

FORMATS = ("csv", "jsonl", "parquet", "arrow")
TYPES = {"text": pa.string(), "int": pa.int64(), "float": pa.float64(), "bool": pa.bool_()}


@dataclass(frozen=True)
class Options:
    columns: Sequence[str] | None
    format: str | None
    types: Mapping[str, str]
    encoding: str | None
    delimiter: str | None
    decimal: str | None
    missing: Sequence[str]
    header_line: int | None
    names: Sequence[str] | None
    footer_rows: int | None
    quotes: bool

    def __post_init__(self) -> None:
        _require("columns", self.columns, _is_names(self.columns), "a list of different names")
        _require("names", self.names, _is_names(self.names), "a list of different names")
        _require("format", self.format, self.format in FORMATS, f"one of {FORMATS}")
        for kind in self.types.values():
            _require("a type", kind, isinstance(kind, str) and kind in TYPES, f"in {tuple(TYPES)}")
        _require("encoding", self.encoding, _is_encoding(self.encoding), "a codec's name")
        one = isinstance(self.delimiter, str) and len(self.delimiter) == 1
        _require(
            "delimiter", self.delimiter, one and self.delimiter not in list('"\r\n'), "one sign"
        )
        _require("decimal", self.decimal, self.decimal in (".", ","), "'.' or ','")
        _require("quotes", self.quotes, isinstance(self.quotes, bool), "True or False")
        for name, least in (("header_line", 1), ("footer_rows", 0)):
            value = getattr(self, name)
            _require(name, value, type(value) is int and value >= least, f"{least} or more")

    def types_of(self, names: Sequence[str], where: str) -> dict[str, str]:
        """`types`, under the table's own spelling of the names."""
        return {names[position(name, names, where)]: kind for name, kind in self.types.items()}

    def retyped(self, schema: pa.Schema, where: str) -> pa.Schema:
        types = self.types_of(schema.names, where)
        return pa.schema(
            [(f.name, TYPES[types[f.name]] if f.name in types else f.type) for f in schema]
        )


def _require(name: str, value: Any, holds: bool, wanted: str) -> None:
    if value is not None and not holds:
        raise DataError(f"read_table: {name} must be {wanted}, not {value!r}.")


def _is_names(value: Any) -> bool:
    strings = isinstance(value, list) and all(isinstance(name, str) for name in value)
    return strings and 0 < len(value) == len(set(value))


def _is_encoding(name: Any) -> bool:
    try:
        return isinstance(codecs.encode("a", name), bytes)
    except (LookupError, TypeError):
        return False
