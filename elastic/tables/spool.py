"""Record batches kept on disk until all are read, since any may change a column's type."""

import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from elastic.errors import DataError

ARROW_ERRORS = (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError)


class BatchSpool:
    def __init__(self, scratch: str) -> None:
        self._path = os.path.join(scratch, "spool")
        self._count = 0

    def add(self, batch: pa.RecordBatch) -> None:
        # A stream for each batch, as each may have another schema.
        with open(self._path, "ab") as file, pa.ipc.new_stream(file, batch.schema) as writer:
            writer.write_batch(batch)
        self._count += 1

    def batches(self) -> Iterator[pa.RecordBatch]:
        if self._count:
            with pa.OSFile(self._path) as file:
                for _ in range(self._count):
                    yield from pa.ipc.open_stream(file)

    def batches_as(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for batch in self.batches():
            yield conform(batch, schema, "The data")


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def common_schema(one: pa.Schema, other: pa.Schema, where: str) -> pa.Schema:
    """A schema that holds the values of both, such as floats for integers and floats."""
    other = pa.schema([(field.name, _storable(field.type)) for field in other])
    try:
        return pa.unify_schemas([one, other], promote_options="permissive")
    except ARROW_ERRORS as error:
        raise DataError(f"{where}: a column changes its type ({error}). Give it one.") from None


def conform(batch: pa.RecordBatch, schema: pa.Schema, where: str) -> pa.RecordBatch:
    columns = []
    for field in schema:
        index = batch.schema.get_field_index(field.name)
        column = batch.column(index) if index >= 0 else pa.nulls(batch.num_rows, field.type)
        try:
            columns.append(column if column.type == field.type else column.cast(field.type))
        except ARROW_ERRORS as error:
            raise DataError(
                f"{where}: the column {field.name!r} cannot be read as {field.type} ({error})."
            ) from None
    return pa.RecordBatch.from_arrays(columns, schema=schema)


def _storable(kind: Any) -> Any:
    """`kind` without dictionaries and views: an Arrow file allows one dictionary a column."""
    if pa.types.is_dictionary(kind):
        return _storable(kind.value_type)
    if pa.types.is_string_view(kind):
        return pa.large_string()
    if pa.types.is_binary_view(kind):
        return pa.large_binary()
    if pa.types.is_list(kind):
        return pa.list_(_storable(kind.value_type))
    if pa.types.is_large_list(kind):
        return pa.large_list(_storable(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, _storable(field.type)) for field in kind])
    return kind
