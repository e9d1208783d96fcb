"""Reads a date, with or without a time of day, in the spellings that tables have."""

import contextlib
import functools
import re
from collections.abc import Collection
from datetime import date, datetime, time

# 01/02/03 needs an order. All other spellings are read alike under each of them.
_ORDERS = {
    "day first": ("%d %m %Y", "%d %m %y"),
    "month first": ("%m %d %Y", "%m %d %y"),
    "year first": ("%y %m %d",),
}
_UNAMBIGUOUS = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%b %d %y")
_PARTS = re.compile(r"(.{6,40}?)(?:[ T,]+(\d\d?:\d\d.*))?", re.DOTALL)
_VERSION = re.compile(r"\d\.\d+\.\d\d?|\d+\.\d\.\d\d?")
_NUMERIC = re.compile(r"\d\d?([-/. ]+)\d\d?\1\d")


def readings(texts: Collection[str]) -> dict[str, dict[str, datetime]]:
    """For each order that reads the most of `texts`, the dates of those that it reads."""
    found = {
        order: {text: moment for text in texts if (moment := _moment(text, order))}
        for order in _ORDERS
    }
    most = max(map(len, found.values()))
    return {order: moments for order, moments in found.items() if len(moments) == most}


def separators(texts: Collection[str]) -> set[str]:
    """What stands between day and month, in those of `texts` whose reading needs an order."""
    return {match[1] for text in texts if (match := _NUMERIC.match(text))}


def _moment(text: str, order: str) -> datetime | None:
    if not (parts := _PARTS.fullmatch(text)) or not (day := _day(parts[1], order)):
        return None
    clock = _clock(parts[2]) if parts[2] else time()
    return None if clock is None else datetime.combine(day, clock)


@functools.lru_cache(1 << 16)
def _day(text: str, order: str) -> date | None:
    if text.isdigit() and not text.startswith(("19", "20")):  # a code of eight digits
        return None
    with contextlib.suppress(ValueError):
        return date.fromisoformat(text)
    words = re.sub(r"(?<=\d)(st|nd|rd|th)\b|[-/.,年月日]", " ", text).split()
    if len(words) != 3 or _VERSION.fullmatch(text):
        return None
    for form in (*_UNAMBIGUOUS, *_ORDERS[order]):
        with contextlib.suppress(ValueError):
            return datetime.strptime(" ".join(words), form).date()
    return None


def _clock(text: str) -> time | None:
    with contextlib.suppress(ValueError):
        return time.fromisoformat(text if text[2] == ":" else f"0{text}")
    for form in ("%I:%M%p", "%I:%M:%S%p"):
        with contextlib.suppress(ValueError):
            return datetime.strptime("".join(text.split()), form).time()
    return None
