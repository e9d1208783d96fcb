"""The arguments of `read_table`, checked."""

import codecs
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from elastic.errors import DataError
from elastic.tables.dialect import Dialect
from elastic.tables.names import position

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
    quotes: bool | None
    numbers_in_text: bool
    like: Dialect

    def __post_init__(self) -> None:
        _require("columns", self.columns, _is_names(self.columns), "a list of different names")
        _require("names", self.names, _is_names(self.names), "a list of different names")
        _require("format", self.format, self.format in FORMATS, f"one of {FORMATS}")
        for kind in self.types.values():
            _require("a type", kind, isinstance(kind, str) and kind in TYPES, f"in {tuple(TYPES)}")
        for given in (self, self.like):
            _require("encoding", given.encoding, _is_encoding(given.encoding), "a codec's name")
            sign = given.delimiter
            one = isinstance(sign, str) and len(sign) == 1
            _require("delimiter", sign, one and sign not in list('"\r\n'), "one sign")
            _require("decimal", given.decimal, given.decimal in (".", ","), "'.' or ','")
            _require("quotes", given.quotes, isinstance(given.quotes, bool), "True or False")
        flag = self.numbers_in_text
        _require("numbers_in_text", flag, isinstance(flag, bool), "True or False")
        for name, least in (("header_line", 1), ("footer_rows", 0)):
            value = getattr(self, name)
            _require(name, value, type(value) is int and value >= least, f"{least} or more")

    def types_of(self, names: Sequence[str], where: str) -> dict[str, str]:
        """`types`, under the table's own spelling of the names."""
        return {names[position(name, names, where)]: kind for name, kind in self.types.items()}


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


AS_FOUND = Options(
    columns=None,
    format=None,
    types={},
    encoding=None,
    delimiter=None,
    decimal=None,
    missing=(),
    header_line=None,
    names=None,
    footer_rows=None,
    quotes=None,
    numbers_in_text=False,
    like=Dialect(),
)
"""No keyword is given."""
