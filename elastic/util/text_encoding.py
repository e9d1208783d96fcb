"""How a text file was saved. Shared by configs and tables."""

import codecs
import re

_BOMS = [
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
]

# What other code pages turn into when they are read as Windows-1252.
_NOT_WESTERN = re.compile(
    "[\ufffd\x80-\x9f]"  # bytes that it leaves unassigned
    "|[À-ÿ]{4}|(?<![A-Za-zÀ-ÿ])[À-ÿ]{3}(?![A-Za-zÀ-ÿ])"  # Cyrillic, Greek
    "|[^\x00-\x7f]{5}|[\u0192\u201a\u02c6\u02dc\u2020\u2021\u00a4\u00a6\u00a8\u00ac\u00af\u00b8]"
    "|[a-z][ŽŠŒŸ]"  # Mac Roman
    "|[A-Za-z][¡-¬®-³¶¹-¿\u201e\u2030][a-z]|[¹³¼¾][a-z]"  # Central European, DOS
    "|[Â-ß][\xa1-\xbf]|â€"  # UTF-8 in the same file
)


def declared_encoding(head: bytes) -> str | None:
    """The encoding that a byte-order mark, or the zero bytes of UTF-16, give away."""
    for mark, name in _BOMS:
        if head.startswith(mark):
            return name
    sample = head[:4096]
    even, odd = sample[0::2].count(0), sample[1::2].count(0)
    if max(even, odd) > len(sample) // 8 and min(even, odd) <= max(even, odd) // 8:
        return "utf-16-be" if even > odd else "utf-16-le"
    return None


def not_western(text: str) -> int | None:
    """Where text that was decoded as Windows-1252 shows that it is something else."""
    found = None if text.isascii() else _NOT_WESTERN.search(text)
    return found.start() if found else None
