"""The reader of Parquet and Arrow files."""

from collections.abc import Iterator
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from elastic.errors import DataError
from elastic.tables.files import File
from elastic.tables.names import Columns, tidy
from elastic.tables.options import Options
from elastic.tables.retype import retyped
from elastic.tables.spool import BatchSpool, common_schema

_ROWS_BYTES = 8 << 20
_NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class ColumnarReader:
    def __init__(self, options: Options, spool: BatchSpool) -> None:
        self._options = options
        self._spool = spool
        self._columns = Columns(options.columns)
        self._schema = pa.schema([])

    def add(self, file: File, path: str) -> None:
        try:
            with pa.OSFile(path) as source:
                self._add(file, source)
        except (pa.ArrowException, OSError) as error:
            if getattr(error, "errno", None):
                raise
            raise DataError(
                f"{file.name} is damaged, cut short, or not Parquet or Arrow: {error}"
            ) from None

    def finish(self, where: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        return retyped(self._spool, self._schema, self._schema.names, self._options, where)

    def _add(self, file: File, source: pa.NativeFile) -> None:
        magic = source.read(6)
        source.seek(0)
        if magic.startswith(b"PAR1"):
            parquet = pq.ParquetFile(source, buffer_size=1 << 20, pre_buffer=False)
            schema = parquet.schema_arrow
        else:
            ipc = pa.ipc.open_file(source) if magic == b"ARROW1" else pa.ipc.open_stream(source)
            schema = ipc.schema
        own = [name for name in schema.names if not name.startswith("__index_level_")]
        if not own:
            return
        names = own + [key for key in file.partitions if key not in own]
        at = self._columns.positions([tidy(name) for name in names], file.name)
        wanted = [names[index] for index in at]
        if magic.startswith(b"PAR1"):
            stored = [name for name in wanted if name in own] or own[:1]
            batches = parquet.iter_batches(_rows(parquet), columns=stored, use_threads=False)
        elif magic == b"ARROW1":
            batches = (ipc.get_batch(number) for number in range(ipc.num_record_batches))
        else:
            batches = ipc
        for batch in batches:
            if batch.num_rows:
                batch = self._chosen(batch, wanted, file)
                self._schema = common_schema(self._schema, batch.schema, file.name)
                self._spool.add(batch)
        if not self._schema.names:
            self._schema = pa.schema([(name, pa.null()) for name in self._columns.names])

    def _chosen(self, batch: pa.RecordBatch, wanted: list[str], file: File) -> pa.RecordBatch:
        columns = [
            batch.column(name)
            if name in batch.schema.names
            else pa.repeat(_partition_value(file.partitions[name]), batch.num_rows)
            for name in wanted
        ]
        return pa.RecordBatch.from_arrays(columns, self._columns.names)


def _rows(parquet: pq.ParquetFile) -> int:
    """How many rows to read at once, so that long rows take no more memory than short ones."""
    about = parquet.metadata
    size = sum(about.row_group(n).total_byte_size for n in range(about.num_row_groups))
    row_bytes = max(size // max(about.num_rows, 1), 8 * about.num_columns)
    return min(65_536, max(1, _ROWS_BYTES // row_bytes))


def _partition_value(text: str) -> pa.Scalar:
    return pa.scalar(None if text == _NO_PARTITION else unquote(text), pa.string())
