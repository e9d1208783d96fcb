"""Token sequences, joined into samples of one length."""

from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from elastic.data.digest import digest
from elastic.data.iterables import Origin
from elastic.data.records import Pieces, resolve
from elastic.data.streams import Cursor, Draw, Indexed, Origins, Stream
from elastic.errors import DataError, TaskError

_GROUP = 32
"""Documents that are fetched and tokenized under one seed."""
_MOST_EMPTY = 100_000
"""Documents in a row without a token. An endless source of those would never give a sample."""


class Packed:
    """Joins the documents of `data` into samples of `length` tokens, and cuts them where needed.

    A document is a sequence of token ids, or a mapping with `input_ids` and perhaps `labels`.
    `tokenize` makes one of each record. A sample has `input_ids`, `labels`, `position_ids` and
    `document_ids`. Only an epoch's last one is padded.
    """

    def __init__(
        self, data: Any, length: int, *, tokenize: Callable[[Any], Any] | None = None
    ) -> None:
        if not isinstance(length, Integral) or isinstance(length, bool) or not 0 < length <= 2**24:
            raise TaskError(f"Packed: length is {length!r}. Give a whole number from 1 to 2**24.")
        if not (tokenize is None or callable(tokenize)):
            raise TaskError(f"Packed: tokenize is a {type(tokenize).__name__}, not a function.")
        self.data: Any = data
        self.length: int = int(length)
        self.tokenize: Callable[[Any], Any] | None = tokenize


class PackedStream:
    """The cursor is that of the documents before the current group, and a place in that group."""

    def __init__(
        self, packed: Packed, documents: Stream, indexed: Sequence[Indexed], origin: Origin
    ) -> None:
        self._packed = packed
        self._stream = documents
        self._indexed = indexed
        self._origin = origin
        self._before: Cursor = {}
        self._group = -1
        self._is_last_group = False
        self._documents: list[tuple[np.ndarray, Origins]] = []
        self._digest = ""
        self._document = 0
        self._token = 0
        self._samples = 0
        self.epoch = 0

    def take(self, count: int) -> list[Draw]:
        draws: list[Draw] = []
        while len(draws) < count and self._has_tokens():
            draws.append(self._next_sample())
        if not self._samples:
            raise DataError(f"{self._origin.name} has nothing to pack: no document has a token.")
        return draws

    def _next_sample(self) -> Draw:
        pieces = []
        origins: Origins = ()
        room = self._packed.length
        while room and self._has_tokens():
            document, own = self._documents[self._document]
            origins += () if self._token else own
            pieces.append(piece := document[:, self._token : self._token + room])
            room -= piece.shape[1]
            self._token += piece.shape[1]
            if self._token == document.shape[1]:
                self._document += 1
                self._token = 0
        self._samples += 1
        return Draw(self._samples - 1, Pieces(pieces, self._packed.length), origins)

    def _has_tokens(self) -> bool:
        for _ in range(_MOST_EMPTY // _GROUP):
            if self._document < len(self._documents) or self._is_last_group:
                return self._document < len(self._documents)
            self._read_group()
        raise DataError(f"{self._origin.name}: {_MOST_EMPTY:,} documents in a row have no token.")

    def _read_group(self) -> None:
        self._group += 1
        self._before = self._stream.cursor()
        draws = self._stream.take(_GROUP)
        self._is_last_group = len(draws) < _GROUP
        with self._origin.reading(self.epoch, self._group):
            documents = [self._tokens(record) for record in resolve(draws, self._indexed)]
        pairs = zip(documents, draws, strict=True)
        self._documents = [(tokens, draw.origins) for tokens, draw in pairs if tokens.size]
        self._digest = digest(documents)
        self._document = 0
        self._token = 0

    def _tokens(self, record: Any) -> np.ndarray:
        """The document's token ids over its labels."""
        document = self._packed.tokenize(record) if self._packed.tokenize else record
        ids = labels = document
        if isinstance(document, Mapping) and "input_ids" in document:
            ids = document["input_ids"]
            labels = ids if document.get("labels") is None else document["labels"]
        tokens = _integers(ids)
        if tokens is None:
            raise DataError(
                f"{self._origin.name}: Packed got {_outline(document)} for a document. It takes a "
                "flat sequence of integers, or a dict with one as input_ids. To pack text, give "
                "Packed(..., tokenize=function)."
            )
        targets = tokens if labels is ids else _integers(labels)
        if targets is None or len(targets) != len(tokens):
            raise DataError(
                f"{self._origin.name}: a document has {len(tokens)} input_ids, and its labels are "
                f"{_outline(labels)}. Packed needs one integer for each token."
            )
        return np.stack([tokens, targets])

    def next_epoch(self) -> None:
        self._stream.next_epoch()
        self.epoch = self._stream.epoch
        self._samples = 0
        self._group = -1
        self._read_group()

    def cursor(self) -> Cursor:
        if self._group < 0:
            self._read_group()
        return {
            "epoch": self.epoch,
            "documents": self._before,
            "group": self._group,
            "digest": self._digest,
            "document": self._document,
            "token": self._token,
            "samples": self._samples,
        }

    def seek(self, cursor: Cursor) -> None:
        if (self.epoch, self._group) != (cursor["epoch"], cursor["group"]):
            self._stream.seek(cursor["documents"])
            self.epoch = cursor["epoch"]
            self._group = cursor["group"] - 1
            self._read_group()
        if self._digest != cursor["digest"]:
            raise DataError(
                f"{self._origin.name} gives other tokens here than the run has packed. Its data or "
                "its tokenizer has changed, or differs between nodes."
            )
        self._document = cursor["document"]
        self._token = cursor["token"]
        self._samples = cursor["samples"]

    def digests(self) -> dict[str, str]:
        return self._stream.digests() | {f"The Packed of {self._origin.name}": self._digest}


def _integers(value: Any) -> np.ndarray | None:
    try:
        array = np.frombuffer(value, np.uint8) if isinstance(value, bytes) else np.asarray(value)
    except (TypeError, ValueError):
        return None
    fits = array.ndim == 1 and (array.dtype.kind in "iu" or not array.size)
    return array.astype(np.int64) if fits else None


def _outline(value: Any) -> str:
    """What a value is, without the user's text."""
    if isinstance(value, Mapping):
        if "input_ids" in value:
            return f"a dict whose input_ids are {_outline(value['input_ids'])}"
        return f"a dict with the keys {list(value)[:10]}"
    if hasattr(value, "dtype") and hasattr(value, "shape"):
        return f"{value.dtype} values of shape {tuple(value.shape)}"
    if isinstance(value, list | tuple) and value:
        return f"a list of {len(value)} {type(value[0]).__name__}s"
    return f"a {type(value).__name__}"
