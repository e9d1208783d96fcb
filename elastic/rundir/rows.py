"""History rows as Arrow tables, which are sorted by step and may have holes.

Arrays are made from buffers here, since pyarrow imports pandas to convert any Python or NumPy
value. That would cost the coordinator memory, and delay a run's first step.

A column has one type. Where a metric is a number at some steps and text at others, the numbers keep
its name, and the text goes into `NAME_text`. That column's metadata says whose it is.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from elastic.protocol.records import EVALUATION_MARKS, HAS_EVALUATION, storable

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
_FIXED = COLUMNS | {HAS_EVALUATION: pa.bool_()}
_DTYPES = {pa.int64(): "int64", pa.float64(): "float64", pa.bool_(): "bool"}
_TEXT_OF = b"text_of"

_Content = tuple[str, bool]
"""What a column holds: the values of which key of a row, and whether those that are text."""


def typed(table: pa.Table) -> pa.Table:
    """`table`, as read from a file, with the history's types. Raises if they do not fit."""
    return table.cast(pa.schema([f.with_type(_type(*_content(f))) for f in table.schema]))


def table_of(rows: Sequence[dict[str, Any]]) -> pa.Table:
    values: dict[_Content, list[Any]] = {(key, False): [None] * len(rows) for key in COLUMNS}
    for index, row in enumerate(rows):
        for key, value in row.items():
            if value is not None:
                content = (storable(key), isinstance(value, str))
                if content not in values:
                    values[content] = [None] * len(rows)
                values[content][index] = value
    columns = [_array(column, _type(*content)) for content, column in values.items()]
    return pa.Table.from_arrays(columns, schema=pa.schema(_fields(values).values()))


def rows_of(table: pa.Table) -> list[dict[str, Any]]:
    """The rows as `table_of` got them: under their own keys, and without the metrics they lack."""
    keys = {field.name: _content(field)[0] for field in table.schema}
    return [
        {keys[name]: value for name, value in row.items() if value is not None or name in COLUMNS}
        for row in table.to_pylist()
    ]


def joined(tables: Sequence[pa.Table]) -> pa.Table:
    fields = _fields(_content(field) for table in tables for field in table.schema)
    renamed = [
        pa.Table.from_arrays(t.columns, schema=pa.schema([fields[_content(f)] for f in t.schema]))
        for t in tables
    ]
    return pa.concat_tables(renamed, promote_options="default")


def evaluated(table: pa.Table) -> pa.Table:
    """The rows of which `is_evaluated` holds."""
    import pyarrow.compute as pc  # on first use, off a run's start

    marks = [table[name].is_valid() for name in EVALUATION_MARKS if name in table.column_names]
    return table.filter(reduce(pc.or_, marks)) if marks else table.slice(0, 0)


def evaluation_columns(table: pa.Table) -> list[str]:
    """Those that evaluations gave. A training metric may be named alike, but shows in any row."""
    scored = evaluated(table)
    return [
        name
        for name in table.column_names
        if name.startswith("eval_") or name == HAS_EVALUATION
        if len(table) - table[name].null_count == len(scored) - scored[name].null_count
    ]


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


def _content(field: pa.Field) -> _Content:
    key = (field.metadata or {}).get(_TEXT_OF, b"").decode() or field.name
    return key, field.type in (pa.string(), pa.large_string()) and key not in _FIXED


def _type(key: str, is_text: bool) -> pa.DataType:
    return pa.string() if is_text else _FIXED.get(key, pa.float64())


def _fields(contents: Iterable[_Content]) -> dict[_Content, pa.Field]:
    fields = {each: pa.field(each[0], _type(*each)) for each in dict.fromkeys(contents)}
    taken = {key for key, _ in fields}
    for key, is_text in fields:
        if is_text and (key, False) in fields:
            name = key
            while name in taken:
                name += "_text"
            taken.add(name)
            fields[key, True] = pa.field(name, pa.string(), metadata={_TEXT_OF: key})
    return fields


def _array(values: list[Any], kind: pa.DataType) -> pa.Array:
    valid = np.packbits(np.array([v is not None for v in values], bool), bitorder="little")
    if kind == pa.string():
        texts = [storable(v or "").encode() for v in values]
        offsets = np.array([0, *accumulate(map(len, texts))], "int32")
        buffers = [pa.py_buffer(each) for each in (valid, offsets, b"".join(texts))]
        return pa.Array.from_buffers(kind, len(values), buffers)
    data = np.array([0 if v is None else v for v in values], _DTYPES[kind])
    if kind == pa.bool_():
        data = np.packbits(data, bitorder="little")
    return pa.Array.from_buffers(kind, len(values), [pa.py_buffer(valid), pa.py_buffer(data)])
