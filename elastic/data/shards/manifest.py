"""The frozen list of a dataset's files and blocks."""

from collections.abc import Sequence

import numpy as np

from elastic.data.host import Host
from elastic.data.shards.files import list_files
from elastic.data.shards.index import Block, Columns, digest
from elastic.data.shards.indexing import Indexer
from elastic.data.shards.schema import check_agreement
from elastic.errors import DataError


class Manifest:
    """Blocks are numbered in file order. They are kept in arrays, which forks do not copy."""

    def __init__(self, locations: Sequence[str], columns: Columns, host: Host) -> None:
        self.files = list_files(locations)
        self.format = self.files[0].format
        self.indexer = Indexer(self.files, columns, host)
        indexes = self.indexer.indexes()
        filled = [pair for pair in zip(self.files, indexes, strict=True) if pair[1].blocks]
        if not filled:
            others = f", nor do {len(self.files) - 1} more files" if len(self.files) > 1 else ""
            raise DataError(f"{self.files[0].name} holds no samples{others}.")
        check_agreement(filled)
        self.columns = tuple(filled[0][1].columns) or columns
        self.footers = [(index.footer_size, index.content) for index in indexes]
        # The order follows from where blocks end, and equal records can be cut in other places.
        parts = [(i.content, i.probe, [block.rows for block in i.blocks]) for _, i in filled]
        self.content = digest(self.format, self.columns, parts)
        self._blocks = np.array([block for each in indexes for block in each.blocks], np.uint64)
        self._file_of = np.repeat(np.arange(len(indexes)), [len(each.blocks) for each in indexes])
        self.bounds = np.concatenate([[0], np.cumsum(self._field("rows"))])
        """Each block's first row, and then the number of rows."""
        self.sizes = self._field("size")

    def block(self, number: int) -> tuple[int, Block]:
        """The number of its file, and the block."""
        return int(self._file_of[number]), Block(*self._blocks[number].tolist())

    def _field(self, name: str) -> np.ndarray:
        return self._blocks[:, Block._fields.index(name)].astype(np.int64)
