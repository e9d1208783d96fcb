"""Which columns of Parquet files are read, and whether the files agree on them."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa

from elastic.data.shards import extensions
from elastic.data.shards.files import ShardFile
from elastic.data.shards.index import Columns, FileIndex
from elastic.errors import DataError

_KINDS = {
    "u?int": "integer",
    "halffloat|float|double": "float",
    "(large_)?string": "string",
    "(large_|fixed_size_)?binary": "binary",
    "(large_|fixed_size_)?list": "list",
    "timestamp.*tz=": "timestamp with a zone",
}
"""Types that give the same Python values, by the start of their names."""


def chosen(file: ShardFile, schema: pa.Schema, columns: Columns) -> list[pa.Field]:
    names = schema.names
    for column in columns or names:
        if column not in names:
            problem = f"{file.name} has no column {column!r}, only {names}."
            if folder := re.search(f"/({re.escape(column)}=[^/]*)/", file.path):
                problem += (
                    f" Shards makes no column of the folder {folder[1]}. Write the files with that "
                    "column in them, or make a Mixture with a Shards for each folder."
                )
            raise DataError(problem)
        if names.count(column) > 1:
            raise DataError(f"{file.name} has two columns called {column!r}.")
        try:
            extensions.decoder(schema.field(column))
        except ValueError as error:
            raise DataError(
                f"{file.name}: the column {column!r} holds {error}, or leave it out of `columns`."
            ) from None
    return [schema.field(column) for column in columns or names]


def kinds(field: pa.Field, path: str) -> Iterator[tuple[str, str]]:
    """What the field and each of its parts holds. One with only nulls goes with anything."""
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if extensions.is_tensor(field):
        yield path, "tensor"
    elif not pa.types.is_null(kind):
        known = (name for start, name in _KINDS.items() if re.match(start, str(kind)))
        yield path, next(known, re.split("[^a-z]", str(kind))[0])
        for child in map(kind.field, range(kind.num_fields)):
            yield from kinds(
                child, path + (f"[{child.name!r}]" if pa.types.is_struct(kind) else "[]")
            )


def check_agreement(indexed: Sequence[tuple[ShardFile, FileIndex]]) -> None:
    first, first_index = indexed[0]
    seen: dict[str, tuple[str, ShardFile]] = {}
    for file, index in indexed:
        if set(index.columns) != set(first_index.columns):
            raise DataError(
                f"{file.name} has the columns {index.columns}, but {first.name} has "
                f"{first_index.columns}. Name those that all files have in `columns`."
            )
        for path, kind in index.kinds:
            expected, other = seen.setdefault(path, (kind, file))
            if kind != expected:
                raise DataError(
                    f"{file.name}: the column {path} holds {kind}, but in {other.name} "
                    f"{expected}. Write the files with one schema, or leave it out of `columns`."
                )
