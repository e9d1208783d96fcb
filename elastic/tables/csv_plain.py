"""The fast path through a large CSV file: Arrow's parser, for as long as the lines are regular.

Arrow cannot name a line and lets stray quotes pass, so it gets only lines on which it must agree
with Python's csv module. That takes over at the first other line, and always for the last block.
"""

from collections.abc import Iterator
from typing import TextIO

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from elastic.tables.csv_layout import Layout

_BLOCK = 2 << 20


def plain_blocks(text: TextIO, layout: Layout, first_line: int) -> Iterator[pa.RecordBatch]:
    """Text cells of consecutive lines from `first_line` on, one row a line."""
    if layout.delimiter not in ",;\t|" or layout.quotes is False or not all(layout.names[1:]):
        return
    text.seek(0)
    for _ in range(first_line - 1):
        text.readline()
    held = None
    while (block := _parse(text.read(_BLOCK) + text.readline(), layout)) is not None:
        if held is not None:
            yield held
        held = block


def _parse(block: str, layout: Layout) -> pa.RecordBatch | None:
    if len(block) < _BLOCK:
        return None
    data = block.encode()
    odd = r"\n\x00\x1a\x{feff}"
    cell = f'([^"{layout.delimiter}{odd}]*|"([^"{odd}]|"")*")'
    regular = rf"\A({cell}([{layout.delimiter}]{cell})*\n)*\z"
    if not pc.match_substring_regex(block, regular).as_py():
        return None
    names = [str(index) for index in range(len(layout.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data)),
            pyarrow.csv.ParseOptions(delimiter=layout.delimiter, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    batch = pa.concat_batches(table.to_batches())
    # A row that is blank, or repeats the header, has to be left out.
    suspects = batch
    for index, name in enumerate(layout.cells):
        cells = pc.utf8_trim_whitespace(suspects.column(index))
        suspects = suspects.filter(pc.is_in(cells, pa.array(["", name.strip()])))
        if not suspects.num_rows:
            return batch
    return None
