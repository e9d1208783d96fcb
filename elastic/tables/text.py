"""Opens a text file in the encoding that it was saved in."""

import codecs
import re
from collections.abc import Iterator
from typing import TextIO

from elastic.errors import DataError
from elastic.util.text_encoding import declared_encoding, not_western

_BLOCK = 1 << 20
_BINARY = re.compile(rb"[\x01-\x08\x0e-\x19]")


def open_text(path: str, name: str, encoding: str | None, likely: str | None) -> TextIO:
    """The whole file is checked first, so that reading it cannot fail half-way.

    `likely` is the code page to try if the file is not Unicode.
    """
    with open(path, "rb") as file:
        head = file.read(4096)
    stated = encoding or declared_encoding(head)
    if not stated and len(_BINARY.findall(head)) > max(2, len(head) // 100):
        raise DataError(f"{name} is not text, Parquet or Arrow. Save it as CSV or one of those.")
    encoding = stated or "utf-8"
    if (line := _first_bad_line(path, encoding, guessed=False)) is not None:
        if stated:
            raise DataError(
                f"{name}, line {line}: this is not {stated} text. Save the file as UTF-8, or pass "
                "its encoding=."
            )
        # Nearly any bytes decode as UTF-16, which would have shown itself above.
        if likely and "a".encode(likely) == b"a" and not _first_bad_line(path, likely, False):
            return open(path, encoding=likely, newline=None)
        encoding = "cp1252"
        if _first_bad_line(path, encoding, guessed=True) is not None:
            raise DataError(
                f"{name}, line {line}: this is not UTF-8, and the file does not read as Western "
                "Windows text either. Save it as UTF-8, or pass its encoding, such as "
                'encoding="cp1251".'
            )
    return open(path, encoding=encoding, newline=None)


def _first_bad_line(path: str, encoding: str, guessed: bool) -> int | None:
    line = 1
    try:
        for text in _decoded(path, encoding):
            if guessed and (at := not_western(text)) is not None:
                return line + text.count("\n", 0, at)
            line += text.count("\n")
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None


def _decoded(path: str, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    with open(path, "rb") as file:
        while block := file.read(_BLOCK):
            yield decoder.decode(block)
    yield decoder.decode(b"", final=True)
