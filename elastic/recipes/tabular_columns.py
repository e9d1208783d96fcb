"""What the Tabular recipe learns about a table before it trains: kinds, categories, scales."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from elastic import DataError
from elastic.data import Table

MAX_CLASSES = 10_000
_MOST_INTEGER_CLASSES = 20
_MOST_COUNTED = 200_000
_TIME = re.compile(r"(\d{4}-\d\d-\d\d)[T ](\d\d:\d\d:\d\d)(?:(\.\d*[1-9])0*|\.0+)?(Z|[-+][\d:]+)?")


@dataclass(frozen=True)
class Scale:
    mean: float
    spread: float
    has_gaps: bool


def cells(table: Table, name: str, rows: np.ndarray | None = None) -> Iterator[pa.Array]:
    """A column in pieces; only the rows that the mask `rows` marks."""
    start = 0
    for batch in table.batches():
        column = batch.column(name)
        yield column if rows is None else column.filter(rows[start : start + len(column)])
        start += len(column)


def is_numeric(table: Table, name: str) -> bool:
    kind = table.schema.field(name).type
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        raise DataError(
            f"Tabular: the column {name!r} holds {kind}, not numbers or categories. Flatten it "
            f"into columns, or leave it out with ignore=[{name!r}]."
        )
    return any(
        check(kind)
        for check in (
            pa.types.is_integer,
            pa.types.is_floating,
            pa.types.is_decimal,
            pa.types.is_null,
        )
    )


def category_type(table: Table, name: str) -> str | None:
    """The type to read this column as in a later file, so that its categories are spelt alike."""
    kind = table.schema.field(name).type
    if kind in (pa.string(), pa.large_string()):
        return "text"
    return "float" if pa.types.is_floating(kind) else None


def numbers(piece: pa.Array) -> np.ndarray:
    return piece.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)


def has_value(table: Table, name: str, numeric: bool) -> np.ndarray:
    pieces = [
        np.isfinite(numbers(piece))
        if numeric
        else np.array([category(value) is not None for value in piece.to_pylist()])
        for piece in cells(table, name)
    ]
    return np.concatenate(pieces) if pieces else np.zeros(0, bool)


def scale(table: Table, name: str, rows: np.ndarray) -> Scale:
    """The mean and standard deviation of a column's finite values, and whether it has others."""
    count = 0
    mean = squares = 0.0
    has_gaps = False
    for piece in cells(table, name, rows):
        values = numbers(piece)
        values = values[np.isfinite(values)]
        has_gaps |= len(values) < len(piece)
        if len(values):
            # Merged piece by piece: a plain sum of squares loses a small spread of large numbers.
            shift = values.mean() - mean
            total = count + len(values)
            squares += values.var() * len(values) + shift**2 * count * len(values) / total
            mean += shift * len(values) / total
            count = total
    spread = (squares / max(count, 1)) ** 0.5
    return Scale(float(mean), float(spread) if spread > 1e-12 * abs(mean) else 1.0, has_gaps)


def category(value: Any) -> str | None:
    """One spelling for a value, whichever format it came in: 3, 3.0 and "3" are one category."""
    if value is None or value != value:
        return None
    text = (f"{value.normalize():f}" if isinstance(value, Decimal) else str(value)).strip()
    if time := _TIME.fullmatch(text):
        day, clock, fraction, zone = time.groups("")
        zone = zone.replace(":", "").replace("Z", "+0000")
        return f"{day} {clock}{fraction}{zone}".removesuffix(" 00:00:00")
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(r"^(-?\d+)\.0*$", r"\1", text) or None


def _counts(table: Table, name: str, rows: np.ndarray) -> Counter[str]:
    counts: Counter[str] = Counter()
    for piece in cells(table, name, rows):
        for item in pc.value_counts(piece).to_pylist():
            if (key := category(item["values"])) is not None:
                counts[key] += item["counts"]
        if len(counts) > _MOST_COUNTED:
            counts = Counter(dict(counts.most_common(_MOST_COUNTED // 2)))
    return counts


def categories(table: Table, name: str, rows: np.ndarray, limit: int) -> list[str]:
    """A column's `limit` commonest values, without those that occur once, such as ids."""
    counts = _counts(table, name, rows)
    common = sorted((key for key in counts if counts[key] > 1), key=lambda k: (-counts[k], k))
    return sorted(common[:limit])


def looks_like_classes(table: Table, name: str, rows: np.ndarray) -> bool:
    seen: set[float] = set()
    for piece in cells(table, name, rows):
        seen.update(np.unique(numbers(piece))[: _MOST_INTEGER_CLASSES + 1].tolist())
        if len(seen) > _MOST_INTEGER_CLASSES:
            return False
    return all(value.is_integer() for value in seen)


def all_whole(table: Table, name: str, rows: np.ndarray) -> bool:
    return not any((numbers(piece) % 1).any() for piece in cells(table, name, rows))


def classes(table: Table, name: str, rows: np.ndarray) -> list[str]:
    found = sorted(_counts(table, name, rows))
    if not 2 <= len(found) <= MAX_CLASSES:
        raise DataError(
            f"Tabular: the target {name!r} has {len(found):,} different values, and classification "
            f"needs 2 to {MAX_CLASSES:,}. Is it the right column?"
        )
    return found


def listed(value: str | Sequence[Any]) -> list[str]:
    """One name or several, as a list of strings: YAML reads a column called 2024 as a number."""
    return [str(item) for item in (value if isinstance(value, list | tuple) else [value])]
