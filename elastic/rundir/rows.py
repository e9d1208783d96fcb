"""History rows as Arrow tables, which are sorted by step and may have holes.

Arrays are made from buffers here, since pyarrow imports pandas to convert any Python or NumPy
value. That would cost the coordinator memory, and delay a run's first step.
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

COLUMNS = {
    "step": pa.int64(),
    "epoch": pa.int64(),
    "loss": pa.float64(),
    "grad_norm": pa.float64(),
    "lr": pa.float64(),
    "skipped": pa.bool_(),
    "workers": pa.int64(),
    "time": pa.float64(),
}
_DTYPES = {pa.int64(): "int64", pa.float64(): "float64", pa.bool_(): "bool"}


def schema_of(names: Sequence[str]) -> pa.Schema:
    return pa.schema([(name, COLUMNS.get(name, pa.float64())) for name in names])


def table_of(rows: Sequence[dict[str, Any]]) -> pa.Table:
    schema = schema_of(list(dict.fromkeys([*COLUMNS, *(name for row in rows for name in row)])))
    columns = [_array([row.get(field.name) for row in rows], field.type) for field in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def in_order(table: pa.Table) -> pa.Table:
    """`table` sorted by step, with only the last row of each."""
    own = steps(table)
    if (np.diff(own) > 0).all():
        return table
    _, from_the_end = np.unique(own[::-1], return_index=True)
    return table.take(_array((len(own) - 1 - from_the_end).tolist(), pa.int64()))


def steps(table: pa.Table) -> np.ndarray:
    if not table:
        return np.zeros(0, "int64")
    column = table["step"].combine_chunks()
    return np.frombuffer(column.buffers()[1], "int64", len(column), 8 * column.offset)


def last_step(table: pa.Table) -> int:
    return int(table["step"][-1].as_py()) if table else 0


def between(table: pa.Table, after: int, up_to: int) -> pa.Table:
    """The rows with `after` < step <= `up_to`."""
    start, end = (bisect_right(table["step"], s, key=lambda x: x.as_py()) for s in (after, up_to))
    return table.slice(start, max(0, end - start))


def holes(table: pa.Table, after: int) -> list[range]:
    """The steps that are missing between step `after` and the last row."""
    own = steps(table)
    own = np.concatenate([[after], own[own > after]])
    return [range(own[at] + 1, own[at + 1]) for at in np.flatnonzero(np.diff(own) > 1)]


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    valid = np.packbits(np.array([v is not None for v in values], bool), bitorder="little")
    data = np.array([0 if v is None else v for v in values], _DTYPES[kind])
    if kind == pa.bool_():
        data = np.packbits(data, bitorder="little")
    return pa.Array.from_buffers(kind, len(values), [pa.py_buffer(valid), pa.py_buffer(data)])
