"""Column names, matched whatever their letter case and spacing."""

import difflib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

from elastic.errors import DataError


def tidy(name: str) -> str:
    return " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())


def fold(name: str) -> str:
    return re.sub(r"[ _-]+", "_", tidy(name).casefold())


def matches(name: str, names: Iterable[str]) -> list[str]:
    """`name` if it is among `names`, or else all that differ from it only in case and spacing."""
    names = list(names)
    return [name] if name in names else [other for other in names if fold(other) == fold(name)]


def position(name: str, names: Sequence[str], where: str) -> int:
    found = matches(name, names)
    if len(found) == 1:
        return names.index(found[0])
    if found:
        raise DataError(f"{where}: {name!r} could be any of the columns {found}. Spell it exactly.")
    close = difflib.get_close_matches(name, names, n=1)
    shown = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else "")
    hint = f"Did you mean {close[0]!r}?" if close else f"It has {shown or 'none'}."
    raise DataError(f"{where} has no column {name!r}. {hint}")


class Row(dict[str, Any]):
    """A row. `row["label"]` also finds a column that the file calls `Label`."""

    def __missing__(self, name: str) -> Any:
        if isinstance(name, str) and len(found := matches(name, self)) == 1:
            return self[found[0]]
        raise KeyError(name)


class Columns:
    """The table's columns: those asked for, or else those of the first file."""

    def __init__(self, wanted: Sequence[str] | None) -> None:
        self.names = list(wanted or ())
        self._first: str | None = None
        self._chosen = wanted is not None

    def positions(self, names: Sequence[str], where: str) -> list[int]:
        """The index of each of the table's columns among one file's `names`."""
        if not self._chosen and self._first is None:
            self.names = list(names)
            self._first = where
        found = [position(name, names, where) for name in self.names]
        for index in found:
            if names.count(names[index]) > 1:
                raise DataError(f"{where} has two columns called {names[index]!r}. Rename one.")
        extra = sorted(set(range(len(names))) - set(found))
        if extra and not self._chosen:
            raise DataError(
                f"{where} has a column {names[extra[0]]!r} that {self._first} lacks. Name the "
                "shared ones with columns=[...]."
            )
        return found
