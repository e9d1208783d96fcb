"""Streamed or mixed text as packed samples, to train on and to evaluate."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from elastic.data import Mixture, Packed
from elastic.recipes.readers import Holdout, Reader, open_reader, passage_of
from elastic.recipes.sources import TextSource

Encode = Callable[[str, bool, bool], Sequence[int]]
"""The tokens of a text, given whether it begins its document and whether it ends it."""


class Corpus:
    """Opens its sources once, on first use: a worker calls `Task.dataset()` several times."""

    def __init__(
        self, sources: TextSource | dict[str, TextSource], encode: Encode, holdout: Holdout
    ) -> None:
        self._is_mixture = isinstance(sources, dict)
        self._sources = sources if isinstance(sources, dict) else {"": sources}
        self._encode = encode
        self._holdout = holdout
        self._readers: dict[str, Reader] = {}

    def training(self) -> Packed | Mixture:
        """Each source is packed by itself, so that a share of samples is a share of tokens."""
        packed = {
            name: Packed(
                self._reader(name).training(),
                self._holdout.sample_tokens,
                tokenize=partial(self._tokens, source),
            )
            for name, source in self._sources.items()
        }
        weights = {name: source.weight for name, source in self._sources.items()}
        return Mixture(packed, weights) if self._is_mixture else packed[""]

    def held_out(self) -> Packed | None:
        if not self._holdout.fraction:
            return None
        readers = {name: self._reader(name) for name in self._sources}
        return Packed(partial(self._held_out_documents, readers), self._holdout.sample_tokens)

    def _held_out_documents(self, readers: dict[str, Reader]) -> Iterator[Sequence[int]]:
        """From each source, up to its share of the tokens that an evaluation may have."""
        tokens = self._holdout.most_samples * self._holdout.sample_tokens
        total = sum(source.weight for source in self._sources.values())
        for name, source in self._sources.items():
            room = int(tokens * source.weight / total)
            for record in readers[name].held_out():
                yield (document := self._tokens(source, record)[:room])
                if not (room := room - len(document)):
                    break

    def _reader(self, name: str) -> Reader:
        if name not in self._readers:
            self._readers[name] = open_reader(self._sources[name], self._holdout)
        return self._readers[name]

    def _tokens(self, source: TextSource, record: Any) -> Sequence[int]:
        passage = passage_of(record, source)
        return self._encode(*passage) if passage.text else []
