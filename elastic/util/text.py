"""Bytes to text by charset_normalizer, held to the Unicode encodings and Windows-1252."""

import codecs
import logging
import math
from typing import BinaryIO

from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

logger = logging.getLogger(__name__)
_MARKED = {"utf_8": "utf-8-sig", "utf_16": "utf-16", "utf_32": "utf-32"}
_WIDE = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# The library scores a sample of this size as a whole, and a longer one in excerpts.
_SAMPLE_BYTES = 2048


def decode(data: bytes, name: str = "A file") -> str:
    """`data` as text, less its byte-order mark. Raises UnicodeError if no encoding fits.

    Other code pages can pass for Windows-1252, so that reading comes with a warning about `name`.
    """
    encoding = _encoding(data)
    if encoding == "cp1252":
        logger.warning("%s is read as Windows-1252. If it is not, save it as UTF-8.", name)
    return data.decode(encoding)


def encoding_of(file: BinaryIO) -> str:
    """The codec for a file of any size, judged by its first block that is not ASCII.

    Reads from the current position. Raises UnicodeError if no encoding fits that block.
    Later blocks are not checked.
    """
    head = block = file.read(_SAMPLE_BYTES)
    while block and block.isascii():
        block = file.read(_SAMPLE_BYTES)
    sample = bytearray(block or head)
    # A cut after two ASCII bytes, at a multiple of four, splits no character in any encoding.
    while not sample[-2:].isascii() and (more := file.read(4)):
        sample += more
    return _encoding(bytes(sample))


def marked_encoding(head: bytes) -> str | None:
    """The codec that a byte-order mark at the start of `head` names, if there is one."""
    name, _ = identify_sig_or_bom(head)
    return _MARKED.get(name or "")


def _encoding(data: bytes) -> str:
    if marked := marked_encoding(data):
        return marked
    # Almost any bytes are valid UTF-16, so it competes only where its zero bytes show.
    rivals = _WIDE if data.count(0) > len(data) // 8 else ["cp1252"]
    # Any finite threshold drops valid text that is short or repetitive, such as a column of "été".
    matches = from_bytes(
        data, cp_isolation=["utf_8", *rivals], threshold=math.inf, preemptive_behaviour=False
    )
    best = min(matches, key=lambda match: match.encoding == "cp1252", default=None)
    if best is None:
        raise UnicodeError("the bytes are neither Unicode nor Western Windows text")
    return codecs.lookup(best.encoding).name
