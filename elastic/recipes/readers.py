"""The three ways to read a source of text, each with the part of it that is held out."""

import copy
import math
from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from itertools import islice
from typing import Any, NamedTuple, Protocol
from urllib.parse import unquote

import xxhash

import elastic.data
from elastic import ConfigError, DataError
from elastic.recipes import language
from elastic.recipes.documents import pieces
from elastic.recipes.sources import HUB_DATASET, TextSource
from elastic.util.credentials import without_credentials

_COUNTED_ROWS = 10_000
"""A Hub dataset has no length, so `eval_fraction` is of its first rows, up to so many."""
_CHARACTERS_A_TOKEN = 4


class Passage(NamedTuple):
    """A document, or a part of a long one."""

    text: str
    begins: bool = True
    ends: bool = True


class Holdout(NamedTuple):
    fraction: float
    most_samples: int
    sample_tokens: int


class Reader(Protocol):
    def training(self) -> Any:
        """The records to train on, as `Packed` takes them. An iterable is new and unread."""

    def held_out(self) -> Iterable[Any]:
        """The other records."""


def open_reader(source: TextSource, holdout: Holdout) -> Reader:
    if not source.stream:
        return _Whole(source, holdout)
    kind = _Hub if HUB_DATASET.fullmatch(source.path) else _Sharded
    return kind(source, holdout)


def passage_of(record: Passage | Mapping[str, Any], source: TextSource) -> Passage:
    if isinstance(record, Passage):
        return record
    text = record[source.text_field]
    if isinstance(text, bytes):  # as a tar's member is
        try:
            text = text.decode()
        except UnicodeDecodeError:
            raise DataError(f"{source}: a row's {source.text_field!r} is not UTF-8.") from None
    if not isinstance(text, str | None):
        raise DataError(
            f"{source}: a row's {source.text_field!r} holds a {type(text).__name__}, not text. "
            "Set `text_field` to the field that holds each document as one string."
        )
    return Passage(text or "")


class _Sharded:
    """Files that `Shards` reads. The last rows are held out."""

    def __init__(self, source: TextSource, holdout: Holdout) -> None:
        self._shards = elastic.data.Shards(source.path, columns=[source.text_field])
        self._kept = len(self._shards) - _rows_held_out(source, len(self._shards), holdout)

    def training(self) -> Any:
        return self._shards[: self._kept]

    def held_out(self) -> Iterator[Any]:
        return (self._shards[row] for row in range(self._kept, len(self._shards)))


class _Hub:
    """A dataset that Hugging Face's library streams. The first rows are held out."""

    def __init__(self, source: TextSource, holdout: Holdout) -> None:
        dataset = _load_dataset(source)
        columns = dataset.column_names or list(next(iter(copy.deepcopy(dataset)), ()))
        if source.text_field not in columns:
            raise DataError(
                f"{source} has no field {source.text_field!r}. Set `text_field` to one of "
                f"{columns[:20]}."
            )
        self._dataset = dataset.select_columns([source.text_field])
        self._held_out: list[Any] = []
        if holdout.fraction:
            enough = min(math.ceil(holdout.most_samples / holdout.fraction), _COUNTED_ROWS)
            rows = islice(copy.deepcopy(self._dataset), max(2, enough))
            first = list(islice(rows, holdout.most_samples))
            count = len(first) + sum(1 for _ in rows)
            self._held_out = first[: _rows_held_out(source, count, holdout)]

    def training(self) -> Any:
        # A deep copy, since what `skip` returns shares its place in the files with the original.
        dataset = copy.deepcopy(self._dataset)
        return dataset.skip(len(self._held_out)) if self._held_out else dataset

    def held_out(self) -> list[Any]:
        return self._held_out


def _load_dataset(source: TextSource) -> Any:
    if find_spec("datasets") is None:
        raise ConfigError(f"{source} needs datasets. Install elastic-trainer with its `hf` extra.")
    import datasets

    parts = HUB_DATASET.fullmatch(source.path)
    assert parts
    try:
        return datasets.load_dataset(
            parts["name"],
            source.subset,
            split=source.split or "train",
            revision=parts["revision"] and unquote(parts["revision"]),
            streaming=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise DataError(
            f"Cannot stream {source}: {without_credentials(str(error))}\nCheck its name, `subset` "
            "and `split`. A private or gated dataset needs HF_TOKEN on every node."
        ) from None


def _rows_held_out(source: TextSource, rows: int, holdout: Holdout) -> int:
    if rows < (2 if holdout.fraction else 1):
        raise DataError(
            f"{source} has {rows} rows: too few to train on and to hold one out. Add rows, or set "
            "`eval_fraction` to 0."
        )
    return len(language.split(rows, holdout.fraction, holdout.most_samples)[1])


class _Whole:
    """Text files or tables, kept in memory. The end of the text is held out."""

    def __init__(self, source: TextSource, holdout: Holdout) -> None:
        passages = []
        begins = True
        for text, ends in pieces(source.path, source.text_field):
            passages.append(Passage(text, begins, ends))
            begins = ends
        size = sum(len(passage.text) for passage in passages)
        if size < 2:
            raise DataError(f"{source} holds no text to train on.")
        most = holdout.most_samples * holdout.sample_tokens * _CHARACTERS_A_TOKEN
        wanted = len(language.split(size, holdout.fraction, most)[1])
        self._held_out: list[Passage] = []
        while wanted and len(passages[-1].text) <= wanted:
            self._held_out.append(passages.pop())
            wanted -= len(self._held_out[-1].text)
        if wanted and not self._held_out:  # the last document is too long to give up whole
            text, begins, ends = passages.pop()
            passages.append(Passage(text[:-wanted], begins, False))
            self._held_out.append(Passage(text[-wanted:], False, ends))
        self._held_out.reverse()
        self._training = _Passages(passages)

    def training(self) -> Any:
        return self._training

    def held_out(self) -> list[Passage]:
        return self._held_out


class _Passages(list[Passage]):
    def __init__(self, passages: list[Passage]) -> None:
        super().__init__(passages)
        digest = xxhash.xxh3_128()
        for text, _, ends in passages:
            digest.update(text.encode() + (b"\xff" if ends else b"\xfe"))
        self.elastic_fingerprint = digest.hexdigest()
