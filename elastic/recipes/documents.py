"""The documents under a path: each text file is one, and so is each row of a table."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

import elastic.data
from elastic import DataError
from elastic.data import Table
from elastic.recipes.text_files import text_files
from elastic.util.credentials import without_credentials
from elastic.util.text import marked_encoding

PIECE = 1 << 16
_LAST_WORD = re.compile(r"\s\S*\s*\Z")


def is_pattern(path: str) -> bool:
    """Whether `path` is a URI or a glob, which only `read_table` follows."""
    return "://" in path or (not os.path.exists(path) and bool(re.search(r"[*?\[]", path)))


def pieces(path: str, field: str) -> Iterator[tuple[str, bool]]:
    """Yields (text, whether it ends its document). Long files come in pieces, to bound memory."""
    if is_pattern(path):
        yield from _rows(path, field)
        return
    files = text_files(path, also=lambda file: Table.has_table_name(file.name))
    tables = Table.files_among(map(str, files))
    for file in files:
        if str(file) in tables:
            yield from _rows(str(file), field)
        elif not Table.has_table_name(file.name):
            yield from _text(file)


def _rows(path: str, field: str) -> Iterator[tuple[str, bool]]:
    table = elastic.data.read_table(path, columns=[field])
    for start in range(0, len(table), 256):
        rows = table.__getitems__(list(range(start, min(start + 256, len(table)))))
        for number, row in enumerate(rows, start + 1):
            (text,) = row.values()
            if text is not None and not isinstance(text, str):
                raise DataError(
                    f"{without_credentials(path)}, row {number}: {field!r} holds a "
                    f"{type(text).__name__}, not text. Set `text_field` to the field that holds "
                    "each document as one string."
                )
            if text:
                yield text, True


def _text(file: Path) -> Iterator[tuple[str, bool]]:
    with file.open("rb") as raw:
        # No code page is guessed: a model would learn from wrong letters, and nobody would see.
        encoding = marked_encoding(raw.read(4)) or "utf-8"
    # Bytes that are not UTF-8 become lone surrogates, so that their line can be named.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    line = 1
    rest = ""
    with file.open(encoding=encoding, errors=errors) as stream:
        while block := stream.read(PIECE):
            if bad := re.search(r"[\udc80-\udcff]", block):
                line += block.count("\n", 0, bad.start())
                raise DataError(f"{file}, line {line}: this is not UTF-8. Save the file as UTF-8.")
            line += block.count("\n")
            rest += block
            # Cut where a word ends, since tokenizers join spaces to the word that follows.
            last = _LAST_WORD.search(rest, max(0, len(rest) - 256))
            cut = len(rest[: last.start()].rstrip()) if last else 0
            if len(block) == PIECE:
                yield rest[: cut or len(rest)], False
                rest = rest[cut or len(rest) :]
    yield rest, True
