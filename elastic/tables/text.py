"""Opens a table's text file, or refuses it with the line that does not decode."""

import codecs
import itertools
import logging
import re
from typing import TextIO

from elastic.errors import DataError
from elastic.tables.options import Options
from elastic.util.text import encoding_of

logger = logging.getLogger(__name__)
_BLOCK = 1 << 20
_CONTROL = re.compile(rb"[\x01-\x08\x0e-\x19]")
_ADVICE = 'Save it as UTF-8, or pass its encoding, such as encoding="cp1251".'


def detected_encoding(path: str) -> str | None:
    with open(path, "rb") as file:
        try:
            return encoding_of(file)
        except UnicodeError:
            return None


def open_text(path: str, name: str, options: Options) -> TextIO:
    """Opens `path` once all of it is known to decode, so that reading cannot fail half-way."""
    stated = options.encoding
    encoding = stated or detected_encoding(path)
    if not stated and _is_binary(path, encoding):
        raise DataError(f"{name} is not text, Parquet or Arrow. Save it as CSV or one of those.")
    if not stated and encoding in ("cp1252", None):
        # `like=` passes on only a code page: nearly any bytes would decode as UTF-16.
        earlier = options.like.encoding
        if earlier and "a".encode(earlier) == b"a" and not _first_bad_line(path, earlier):
            return open(path, encoding=earlier)
        line = _first_bad_line(path, "utf-8") or 1
        # Accents above that line are UTF-8, so the file is damaged or joins two encodings.
        if encoding is None or not _is_ascii_above(path, line) or _first_bad_line(path, encoding):
            raise DataError(
                f"{name}, line {line}: this is not UTF-8, and the file does not read as Western "
                f"Windows text either. {_ADVICE}"
            )
        logger.warning("%s is read as Windows-1252. Are its letters wrong? %s", name, _ADVICE)
    elif encoding and (bad := _first_bad_line(path, encoding)):
        shown = stated or encoding.removesuffix("-sig").upper()
        raise DataError(f"{name}, line {bad}: this is not {shown} text. {_ADVICE}")
    return open(path, encoding=encoding)


def _is_binary(path: str, encoding: str | None) -> bool:
    with open(path, "rb") as file:
        head = file.read(4096)
    if encoding and encoding.endswith(("-le", "-be")):
        # Arrays of numbers have zero bytes as UTF-16 has, but some decode to NUL.
        return "\0" in head.decode(encoding, "replace").rstrip("\0")
    unmarked = encoding in ("utf-8", "cp1252", None)
    return unmarked and len(_CONTROL.findall(head)) > max(2, len(head) // 100)


def _is_ascii_above(path: str, line: int) -> bool:
    with open(path, "rb") as file:
        return all(map(bytes.isascii, itertools.islice(file, line - 1)))


def _first_bad_line(path: str, encoding: str) -> int | None:
    line = 1
    with open(path, "rb") as file:
        try:
            for text in codecs.iterdecode(iter(lambda: file.read(_BLOCK), b""), encoding):
                line += text.count("\n")
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:
            return line
    return None
