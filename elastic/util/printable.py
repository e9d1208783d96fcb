"""Users' text, made safe to show: the history holds any characters, and at any length."""

import re

# Control characters, and the marks that reorder or break a line.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_LAYOUT = re.compile(r"(\t|\r?\n)")


def printable(text: str) -> str:
    """`text` as one line, with control characters escaped so that a terminal cannot obey them."""
    return _UNSAFE.sub(lambda found: ascii(found[0])[1:-1], text)


def excerpt(text: str, most: int) -> str:
    """The first `most` characters, `printable` but for tabs and lines, and a note of any cut."""
    parts = _LAYOUT.split(text[:most])
    parts[::2] = map(printable, parts[::2])
    if len(text) > most:
        parts.append(f"\n[{most:,} of {len(text):,} characters. The history has them all.]")
    return "".join(parts)
