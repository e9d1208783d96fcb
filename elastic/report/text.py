"""Numbers and users' text, fit for people to read."""

import re

# Control characters, and the marks that reorder or break a line.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` as one line, with control characters escaped so that a terminal cannot obey them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def duration(seconds: float) -> str:
    if seconds < 59.5:
        return f"{seconds:.2f} s" if 0 < seconds < 1 else f"{seconds:.3g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours} h {minutes:02d} min" if hours else f"{minutes} min {rest:02d} s"


def number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def count(things: int, noun: str) -> str:
    return f"{things:,} {noun}" + "s" * (things != 1)
