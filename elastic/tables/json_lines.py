"""The reader of JSON Lines. It also takes one array of objects, or objects over several lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa

from elastic.errors import DataError
from elastic.tables.files import File
from elastic.tables.missing import blanked_values
from elastic.tables.names import fold, position, tidy
from elastic.tables.options import AS_FOUND, Options
from elastic.tables.retype import retyped
from elastic.tables.spool import ARROW_ERRORS, BatchSpool, common_schema
from elastic.tables.text import open_text

_BLOCK = 1 << 20
MAX_RECORD = 256 << 20
MAX_COLUMNS = 20_000
_BETWEEN = re.compile(r"[\s,\ufeff\x1a\x1e\x00]*")
_BAD_VALUES = (*ARROW_ERRORS, DataError, OverflowError, UnicodeError, RecursionError)


class JsonReader:
    def __init__(self, options: Options, spool: BatchSpool) -> None:
        self._options = options
        self._spool = spool
        self._schema = pa.schema([])
        self._name_of: dict[str, str] = {}
        """Each spelling of a key that was seen, and the column that it goes to."""
        self._by_fold: dict[str, str] = {}
        self._as_text = {fold(name) for name, kind in options.types.items() if kind == "text"}
        self._wanted = options.columns and {fold(name) for name in options.columns}

    def add(self, file: File, path: str) -> None:
        with open_text(path, file.name, self._options) as text:
            for lines, records in _chunks(text, file.name):
                cells: dict[str, list[Any]] = {}
                for index, record in enumerate(records):
                    for key, value in (file.partitions | record).items():
                        name = self._name_of.get(key) or self._new_key(key, record)
                        if name not in cells:
                            cells[name] = [None] * len(records)
                        elif cells[name][index] is not None:
                            raise DataError(
                                f"{file.name}, line {lines[index]}: two keys here both spell the "
                                f"column {name!r}. Keep one."
                            )
                        cells[name][index] = value
                    if len(self._by_fold) > MAX_COLUMNS:
                        raise DataError(
                            f"{file.name}, line {lines[index]}: more than {MAX_COLUMNS:,} "
                            "different keys. A line should be a row, with column names as its keys."
                        )
                columns = {
                    name: self._column(name, values, lines, file.name)
                    for name, values in cells.items()
                    if not self._wanted or fold(name) in self._wanted
                }
                # A batch needs a column to have a length.
                self._spool.add(pa.record_batch(columns or {"": pa.nulls(len(records))}))

    def finish(self, where: str) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
        seen = list(dict.fromkeys(self._name_of.values()))
        if not seen:
            return pa.schema([]), iter(())
        names = list(self._options.columns or seen)
        stored = pa.schema([self._schema.field(seen[position(n, seen, where)]) for n in names])
        return retyped(self._spool, stored, names, self._options, where)

    def _new_key(self, key: str, record: dict[str, Any]) -> str:
        name = self._by_fold.setdefault(fold(key), tidy(key))
        # Keys of one object that differ only in case, such as x and X, are two columns.
        if any(other != key and self._name_of.get(other) == name for other in record):
            name = tidy(key)
        self._name_of[key] = name
        return name

    def _column(self, name: str, values: list[Any], lines: list[int], where: str) -> pa.Array:
        values = blanked_values(values, self._options.missing)
        if fold(name) in self._as_text:
            values = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
        try:
            array, self._schema = self._typed(name, values)
            return array
        except _BAD_VALUES:
            pass
        good = 0
        bad = len(values)
        while bad - good > 1:
            middle = (good + bad) // 2
            try:
                self._typed(name, values[:middle])
                good = middle
            except _BAD_VALUES:
                bad = middle
        try:
            pa.array(values[good : good + 1])
            problem = "has another type than the values before it"
            before = next((i for i in range(good) if values[i] is not None), None)
            if before is not None:
                problem += f", such as {ascii(values[before])[:60]} on line {lines[before]}"
        except _BAD_VALUES as error:
            problem = f"does not fit a column ({error})"
        raise DataError(
            f"{where}, line {lines[good]}: {name!r} is {ascii(values[good])[:60]}, which "
            f"{problem}. Give the column one type, with null for no value, or pass "
            f'missing=[...] or types={{"{name}": "text"}}.'
        )

    def _typed(self, name: str, values: list[Any]) -> tuple[pa.Array, pa.Schema]:
        kinds = set(map(type, values)) - {type(None)}
        if bool in kinds and len(kinds) > 1:
            raise DataError("Arrow would turn true into 1.0")
        array = pa.array(values)
        return array, common_schema(self._schema, pa.schema([(name, array.type)]), name)


def numbered_objects(path: str, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """A file's objects as they are written, each with the line that it starts on."""
    with open_text(path, name, AS_FOUND) as text:
        for lines, records in _chunks(text, name):
            yield from zip(lines, records, strict=True)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        twice = next(key for key, last in zip(keys, [*found, None], strict=False) if key != last)
        raise ValueError(f"the key {twice!r} is given twice")
    return found


def _chunks(text: TextIO, name: str) -> Iterator[tuple[list[int], list[dict[str, Any]]]]:
    """The objects of each block of text, and the lines that they start on."""
    decoder = json.JSONDecoder(object_pairs_hook=_object)
    buffer = ""
    line = 1
    in_array = ended = False
    while not ended:
        more = text.read(max(_BLOCK, len(buffer)))
        buffer += more
        ended = not more
        lines: list[int] = []
        records: list[dict[str, Any]] = []
        at = counted = 0
        while (at := _BETWEEN.match(buffer, at).end()) < len(buffer):  # type: ignore[union-attr]
            line += buffer.count("\n", counted, at)
            counted = at
            if buffer[at] == ("]" if in_array else "["):
                in_array = not in_array
                at += 1
                continue
            if buffer[at] != "{":
                raise DataError(
                    f"{name}, line {line}: a row must be a JSON object such as "
                    f'{{"text": "..."}}, but this starts with {buffer[at : at + 20]!r}.'
                )
            try:
                record, at = decoder.raw_decode(buffer, at)
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(buffer) - 16 or error.msg.startswith("Unterminated")
                if cut_off and not ended and len(buffer) - at < MAX_RECORD:
                    break
                raise DataError(f"{name}, line {line}: {_explain(error, at)}") from None
            except (ValueError, RecursionError) as error:
                raise DataError(f"{name}, line {line}: cannot read this row: {error}.") from None
            lines.append(line)
            records.append(record)
        line += buffer.count("\n", counted, at)
        buffer = buffer[at:]
        if records:
            yield lines, records
    if in_array:
        raise DataError(f"{name}, line {line}: the array never closes. Is the file cut short?")


def _explain(error: json.JSONDecodeError, start: int) -> str:
    near = error.doc[max(start, error.pos - 20) : error.pos + 20]
    return (
        f"the row that starts here is not valid JSON: {error.msg.removesuffix(' at')} near "
        f"{near!r}. Mend or remove it."
    )
