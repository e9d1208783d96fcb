"""Gives the columns of JSON, Parquet and Arrow the types that were asked for."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from elastic.tables.csv_types import Evidence, Readings
from elastic.tables.dialect import Dialect, noted
from elastic.tables.missing import blanked
from elastic.tables.options import TYPES, Options
from elastic.tables.spool import BatchSpool, conform, is_text


def retyped(
    spool: BatchSpool, stored: pa.Schema, names: list[str], options: Options, where: str
) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """The `stored` columns under `names`. Text becomes numbers by the rules of CSV."""
    asked = options.types_of(names, where)
    unasked = None if options.numbers_in_text else "text"
    evidence = [
        Evidence(name, unit="row")
        for name, kind in zip(names, stored.types, strict=True)
        if is_text(kind) and asked.get(name, unasked) != "text"
    ]

    def spooled() -> Iterator[pa.RecordBatch]:
        for batch in spool.batches_as(stored):
            columns = [blanked(column, options.missing) for column in batch.columns]
            yield pa.RecordBatch.from_arrays(columns, names)

    start = 1
    for batch in spooled() if evidence else ():
        rows = pa.array(np.arange(start, start := start + batch.num_rows))
        for column in evidence:
            column.add(_cells(batch[column.name]), rows, where)
    readings = Readings(evidence, asked, options, None, where)
    parsed = {name: kind for name, kind in readings.kinds.items() if kind != "text"}
    kinds = asked | parsed
    schema = pa.schema(
        (name, TYPES[kinds[name]] if name in kinds else kind)
        for name, kind in zip(names, stored.types, strict=True)
    )

    def batches() -> Iterator[pa.RecordBatch]:
        for batch in spooled():
            columns = [
                readings.convert(name, _cells(batch[name])) if name in parsed else batch[name]
                for name in names
            ]
            yield conform(pa.RecordBatch.from_arrays(columns, names), schema, where)

    dialect = Dialect(decimal=readings.decimal, encoding=options.encoding)
    return noted(schema, dialect, list(parsed)), batches()


def _cells(column: pa.Array) -> pa.Array:
    cells = pc.utf8_trim_whitespace(column)
    return pc.if_else(pc.equal(cells, ""), None, cells)
