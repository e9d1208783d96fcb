"""Turns the cells that `missing=` names into nulls: text by spelling, numbers by value."""

import contextlib
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from elastic.tables.spool import is_text


def blanked(column: pa.Array, missing: Sequence[str], decimal: str = ".") -> pa.Array:
    if not missing:
        return column
    if is_text(column.type):
        found = pc.is_in(pc.utf8_trim_whitespace(column), pa.array(missing, column.type))
    elif pa.types.is_integer(column.type):
        found = _among(column, [int(n) for n in _numbers(missing, decimal) if _is_whole(n)])
    elif pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        # In the column's own precision: -99.9 is another number as a float32.
        values = column if column.type == pa.float32() else column.cast(pa.float64(), safe=False)
        found = _among(values, [float(n) for n in _numbers(missing, decimal)])
    else:
        return column
    return pc.if_else(found, pa.scalar(None, column.type), column)


def blanked_values(values: list[Any], missing: Sequence[str]) -> list[Any]:
    """`blanked` for JSON values, before their column is typed: "n/a" may be among numbers."""
    if not missing:
        return values
    numbers = {int(n) if _is_whole(n) else float(n) for n in _numbers(missing, ".")}
    values = [None if type(v) is str and v.strip() in missing else v for v in values]
    return [None if type(v) in (int, float) and v in numbers else v for v in values]


def _numbers(missing: Sequence[str], decimal: str) -> list[Decimal]:
    numbers = []
    for cell in missing:
        with contextlib.suppress(ArithmeticError):
            numbers.append(Decimal(cell.replace(decimal, ".")))
    return [number for number in numbers if not number.is_snan()]


def _is_whole(number: Decimal) -> bool:
    return number.is_finite() and number.adjusted() < 20 and number == int(number)


def _among(column: pa.Array, numbers: Sequence[float]) -> pa.Array:
    fitting = []
    for number in numbers:
        with contextlib.suppress(pa.ArrowInvalid, OverflowError):
            fitting.append(pa.scalar(number, column.type))
    return pc.is_in(column, pa.array(fitting, column.type))
