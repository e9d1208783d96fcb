"""CSV cells that neither a spreadsheet nor a terminal takes for a command."""

import re

from elastic.util.printable import printable

# Where the separator is a semicolon, a spreadsheet also starts a cell after one, or on a new line.
_CELL_BREAK = re.compile(r"(;|\r?\n)")
_FORMULA = re.compile(r"""[\s"\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20]""")
_NUMBER = re.compile(
    r"(?i)\s*[-+]"
    r"((\d+([.,' \xa0\u2009\u202f\u2019]\d{3})*([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?%?|inf|infinity|)\s*"
)
"""A signed number with either decimal sign, or the lone dash that stands for a missing one."""


def inert(cell: str) -> str:
    """`cell` with `'` before a formula and its control characters escaped, but for line breaks."""
    parts = _CELL_BREAK.split(cell)
    parts[::2] = [
        "'" * bool(_FORMULA.match(part) and not _NUMBER.fullmatch(part)) + printable(part)
        for part in parts[::2]
    ]
    return "".join(parts)
