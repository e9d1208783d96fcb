"""Matches a new table's cells with a Tabular run's categories: a date by its value."""

import re
from collections.abc import Mapping
from typing import Any

from elastic import DataError
from elastic.data import Table
from elastic.recipes import dates
from elastic.recipes.tabular_columns import category, cells
from elastic.recipes.tabular_model import Encoding


class CategoryMatcher:
    """Spells the dates of `table` as the training file did, and warns of what matches nothing."""

    def __init__(self, table: Table, encoding: Encoding, file: str) -> None:
        self.warnings: list[str] = []
        self._spellings: dict[str, dict[str, str | None]] = {}
        for name, known in zip(encoding.categorical, encoding.categories, strict=True):
            if known:
                self._match(name, _values(table, name), known, f"{file}, column {name!r}")

    def respelt(self, row: Mapping[str, Any]) -> dict[str, Any]:
        changed = {
            name: spellings.get(category(row[name]) or "", row[name])
            for name, spellings in self._spellings.items()
        }
        return {**row, **changed}

    def _match(self, name: str, values: list[str], known: list[str], where: str) -> None:
        spellings: dict[str, str | None] = {}
        # Cells such as "never" or 0000-00-00 may stand among dates.
        trained = list(next(iter(dates.readings(known).values())))
        if 2 * len(trained) >= len(known):
            kept = set(known).difference(trained)
            given = [value for value in values if value not in kept and re.search(r"\d", value)]
            spellings = self._spellings[name] = _date_spellings(given, trained, where)
            if unread := [value for value in given if value not in spellings]:
                problem = (
                    f"{where}: {unread[0]!r} cannot be read as a date. Write dates as the "
                    f"training file did, such as {trained[0]!r}."
                )
                if not spellings:
                    raise DataError(problem)
                self.warnings.append(f"{problem} It counts as missing.")
        if values and set(known).isdisjoint(spellings.get(value, value) for value in values):
            self.warnings.append(
                f"{where}: no value is known from training, so all count as missing. It has "
                f"{values[0][:60]!r}, and the training file had values such as {known[0][:60]!r}."
            )


def _values(table: Table, name: str) -> list[str]:
    """A column's different values, in the order of their first rows."""
    keys = (category(value) for piece in cells(table, name) for value in piece.unique().to_pylist())
    return list(dict.fromkeys(filter(None, keys)))


def _date_spellings(given: list[str], trained: list[str], where: str) -> dict[str, str | None]:
    """For each date in `given`, the same date in `trained`, or None if it is new."""
    now = dates.readings(given)
    then = dates.readings(trained)
    # Dates that are punctuated as in training have its order, unless the file rules that out.
    alike = dates.separators(given) <= dates.separators(trained)
    shared = [(order, order) for order in now if order in then] if alike else []
    exact = set(trained) if shared else set()
    answers = []
    for order, earlier in shared or [(order, earlier) for order in now for earlier in then]:
        keys = {moment: key for key, moment in then[earlier].items()}
        answers.append(
            {text: text if text in exact else keys.get(at) for text, at in now[order].items()}
        )
    for text in given:
        if len({answer.get(text) for answer in answers}) > 1:
            raise DataError(
                f"{where}: {text!r} cannot be matched with the training file's dates, such as "
                f"{trained[0]!r}: either the day or the month may come first. Write dates as the "
                "training file did."
            )
    return answers[0]
