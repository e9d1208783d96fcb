"""Decides a text column's type from all of its cells, and converts them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from elastic.errors import DataError
from elastic.tables.missing import blanked
from elastic.tables.options import Options
from elastic.tables.spool import ARROW_ERRORS

# Missing in a column of numbers or booleans. In text, NA may well be Namibia.
_MARKER_WORDS = ["na", "n/a", "n.a.", "#n/a", "nan", "-nan", "null", "none", "<na>", "\\n"]
_MARKERS = pa.array([*_MARKER_WORDS, "?", "-", "--", ".", "\u2013", "\u2014"])
_GROUP = "[ '\xa0\u202f\u2009\u2019]"
_SIGN = "[-+\u2212]?"


def _number(point: str, comma: str) -> str:
    whole = rf"(\d+|[1-9]\d?\d?({comma}\d\d\d)+|[1-9]\d?\d?({_GROUP}\d\d\d)+)"
    return rf"(?i)^{_SIGN}(({whole}({point}\d*)?|{point}\d+)(e[-+]?\d+)?|inf|infinity)$"


_NUMBER = {".": _number(r"\.", ","), ",": _number(",", r"\.")}
_FRACTION = {".": r"[.eEiI]", ",": r"[,eEiI]"}
_CURRENCY = "([$€£¥₹]|USD|EUR|GBP|CHF)"
# Cells that are meant as numbers: with units, in another script, or a spreadsheet's errors.
_DECORATED = (
    rf"^(?:[-+(]?{_CURRENCY}{_GROUP}?[-(]?[\d.,]+\)?"
    rf"|{_SIGN}([\d.,]|{_GROUP})*\d{_GROUP}?(%|{_CURRENCY})"
    r"|[-+]?[^\P{Nd}0-9][\p{Nd}.,\x{66b}\x{66c}]*"
    r"|#[¡¿]?[\p{Lu}/0_]+[!?]|#N/?[VDB]|#{3,}|Err:\d{3}|-?1\.#(INF|IND|QNAN)0*"
    r"""|\(\d[\d.,]*\)|\d[\d.,]*-|'-?\d[\d.,]*|="-?\d[\d.,]*"|\d\d?(,\d\d)+,\d\d\d(\.\d+)?)$"""
)
# In a column with this share of numbers, other cells are more likely typos than text.
_MOSTLY = 0.8


@dataclass(frozen=True)
class Cell:
    place: str
    text: str


@dataclass
class Evidence:
    """What one column's cells show about its type. `first` keeps the first cell of each kind."""

    name: str
    unit: str = "line"
    filled: int = 0
    numbers: int = 0
    first: dict[str, Cell] = field(default_factory=dict)

    def add(self, written: pa.Array, lines: pa.Array, file: str) -> None:
        def note(kind: str, mask: pa.Array) -> None:
            if kind not in self.first and (at := pc.index(mask, True).as_py()) >= 0:
                place = f"{file}, {self.unit} {lines[at].as_py()}"
                self.first[kind] = Cell(place, written[at].as_py())

        def like(pattern: str) -> pa.Array:
            return pc.match_substring_regex(cells, pattern)

        cells = _normalized(written)
        count = len(cells) - cells.null_count
        self.filled += count
        if "not bool" not in self.first:
            note("not bool", pc.invert(like("(?i)^(true|false)$")))
        dot = like(_NUMBER["."])
        # The decimal comma need not be tried once the point is proven.
        settled = "not ," in self.first and (pc.sum(dot).as_py() or 0) == count
        comma = dot if settled else like(_NUMBER[","])
        number = pc.or_(dot, comma)
        self.numbers += pc.sum(number).as_py() or 0
        note("word", pc.invert(number))
        if not settled:
            note("not .", pc.and_not(comma, dot))
            note("not ,", pc.and_not(dot, comma))
            note("with .", pc.and_(number, pc.match_substring(cells, ".")))
            note("with ,", pc.and_(number, pc.match_substring(cells, ",")))
        if "word" in self.first:
            decorated = pc.and_not(like(_DECORATED), number)
            self.numbers += pc.sum(decorated).as_py() or 0
        if settled and "with ." in self.first:
            # Floats with a point: nothing below can change that.
            return
        for decimal, pattern in _FRACTION.items():
            if f"fraction {decimal}" not in self.first:
                note(f"fraction {decimal}", like(pattern))
        # Postcodes and long ids lose digits as numbers. 64 bits end at 9.22e18.
        note("code", like(r"^(0\d+|[-+]?(\d{20,}|9[3-9]\d{17}|92[2-9]\d{16}))$"))

    @property
    def proven_decimal(self) -> str | None:
        """The decimal sign, if these numbers can be read in one way only."""
        possible = [sign for sign in ".," if f"not {sign}" not in self.first]
        return possible[0] if len(possible) == 1 and "word" not in self.first else None

    def kind(self, asked: str | None) -> str:
        """The column's type: the one `asked` for, or else text, bool or number."""
        if asked == "bool" and "not bool" in self.first:
            raise self._error("not bool", "is not true or false", "Mend it")
        word = self.first.get("word")
        mostly = not asked and self.filled and self.numbers >= _MOSTLY * self.filled
        if word and (mostly or asked in ("int", "float")):
            raise self._error(
                "word",
                "is not a plain number, in a column of numbers",
                f"Mend it, pass missing=[{word.text!r}] if it stands for no value, or "
                f'types={{"{self.name}": "text"}} if the column is text',
            )
        if asked:
            return asked
        if self.filled and "not bool" not in self.first:
            return "bool"
        is_code = "code" in self.first and not {"with .", "with ,"} & self.first.keys()
        return "text" if word or is_code else "number"

    def decimal(self, asked: str | None, elsewhere: set[str], usual: str | None) -> str:
        """The decimal sign. Other columns prove `elsewhere`, and the delimiter suggests `usual`."""
        advice = f'Pass decimal="." or decimal=",", or types={{"{self.name}": "text"}}'
        if asked:
            if f"not {asked}" in self.first:
                raise self._error(f"not {asked}", f"is no number with decimal={asked!r}", "Mend it")
            return asked
        if "not ." in self.first and "not ," in self.first:
            other = self.first["not ,"]
            problem = f"has a decimal comma, but {other.text!r} ({other.place}) has a point"
            raise self._error("not .", problem, "Write them in one way")
        if self.proven_decimal == "," and "." in elsewhere:
            raise self._error("not .", "has a decimal comma, but other columns have points", advice)
        if self.proven_decimal:
            return self.proven_decimal
        signs = [sign for sign in ".," if f"with {sign}" in self.first]
        if not signs:
            return "."
        if len(elsewhere) == 1 and (signs == [*elsewhere] or signs == [","]):
            return next(iter(elsewhere))
        if signs == [usual] and "," not in elsewhere:
            return signs[0]
        raise self._error(f"with {signs[0]}", "could be a fraction or thousands", advice)

    def number_kind(self, kind: str, decimal: str) -> str:
        has_fraction = f"fraction {decimal}" in self.first
        if kind == "int" and has_fraction:
            raise self._error(f"fraction {decimal}", "is not a whole number", 'Use "float"')
        return "float" if kind == "float" or has_fraction or not self.filled else "int"

    def _error(self, kind: str, problem: str, advice: str) -> DataError:
        cell = self.first[kind]
        return DataError(
            f"{cell.place}: {cell.text[:60]!r} in the column {self.name!r} {problem}. {advice}."
        )


class Readings:
    """The types of a table's text columns, decided together because they share a decimal sign."""

    def __init__(
        self,
        evidence: list[Evidence],
        asked: Mapping[str, str],
        options: Options,
        delimiter: str | None,
        where: str,
    ) -> None:
        self._missing = options.missing
        self._where = where
        self.kinds = {column.name: column.kind(asked.get(column.name)) for column in evidence}
        numbers = [column for column in evidence if self.kinds[column.name] not in ("text", "bool")]
        proven = {sign for column in numbers if (sign := column.proven_decimal)}
        earlier = options.like.decimal_beside(delimiter)
        refuted = any(f"not {earlier}" in column.first for column in numbers)
        given = options.decimal or (None if refuted else earlier)
        usual = None if delimiter == ";" else "."
        self._decimals = {column.name: column.decimal(given, proven, usual) for column in numbers}
        for column in numbers:
            name = column.name
            self.kinds[name] = column.number_kind(self.kinds[name], self._decimals[name])
        self.decimal = given or (proven.pop() if len(proven) == 1 else None)

    def convert(self, name: str, cells: pa.Array) -> pa.Array:
        if self.kinds[name] == "text":
            return cells
        decimal = self._decimals.get(name, ".")
        try:
            return blanked(_convert(cells, self.kinds[name], decimal), self._missing, decimal)
        except ARROW_ERRORS as error:
            raise DataError(f'{self._where}: {error}. Read that column as "float".') from None


def is_marker(cell: str) -> bool:
    return cell.strip().lower() in _MARKERS.to_pylist()


def _convert(cells: pa.Array, kind: str, decimal: str) -> pa.Array:
    cells = _normalized(cells)
    if kind == "bool":
        return pc.equal(pc.ascii_lower(cells), "true")
    target = pa.int64() if kind == "int" else pa.float64()
    if decimal == ".":
        try:
            return cells.cast(target)
        except pa.ArrowInvalid:
            pass
    thousands = "." if decimal == "," else ","
    cells = pc.replace_substring_regex(cells, rf"^\+|{_GROUP}|[{thousands}]", "")
    return pc.replace_substring(pc.replace_substring(cells, ",", "."), "\u2212", "-").cast(target)


def _normalized(cells: pa.Array) -> pa.Array:
    """`cells` with full-width forms as ASCII, and with markers as nulls."""
    if pc.string_is_ascii(cells).false_count:
        # Only those cells: NFKC would also make 102 of 10².
        wide = pc.match_substring_regex(cells, r"^[ -~\x{2212}\x{ff01}-\x{ff5e}]*$")
        cells = pc.if_else(wide, pc.utf8_normalize(cells, "NFKC"), cells)
    return pc.if_else(pc.is_in(pc.ascii_lower(cells), _MARKERS), None, cells)
