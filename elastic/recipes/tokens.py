"""Documents as samples of token ids: tokenized once on each node, then memory-mapped."""

import itertools
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import xxhash
from filelock import lock_descriptor

from elastic import DataError
from elastic.recipes.documents import pieces

_SCHEMA = pa.schema([("tokens", pa.list_(pa.int32()))])


class TokenSamples:
    """A dataset of the samples `rows` of `tokens`, each a tensor of token ids."""

    def __init__(self, tokens: pa.ChunkedArray, rows: range) -> None:
        self._tokens = tokens
        self._rows = rows

    @cached_property
    def elastic_fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for chunk in self._tokens.slice(self._rows.start, len(self._rows)).chunks:
            digest.update(chunk.value_lengths().to_numpy())
            digest.update(chunk.flatten().to_numpy())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(self._tokens[self._rows[index]].values.to_numpy(), dtype=torch.long)


def tokenized(path: str, field: str, tokenizer: Any, context: int) -> pa.ChunkedArray:
    """The samples of the documents at `path`, from this node's cache, which is filled if needed."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    rules = backend.to_str() if backend else sorted(tokenizer.get_vocab().items())
    settings = repr((path, field, context, _marks(tokenizer), rules))
    folder = _cache_folder() / xxhash.xxh3_128_hexdigest(settings.encode())
    file = folder / f"{_fingerprint(pieces(path, field))}.arrow"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            # Held only while a live worker tokenizes; faults.startup_timeout_s bounds the wait.
            lock_descriptor(lock.fileno())
            if not file.exists():
                for outdated in folder.glob("*.arrow"):
                    outdated.unlink()
                _write(file, _samples(pieces(path, field), tokenizer, context))
            return pa.ipc.open_file(pa.memory_map(str(file))).read_all()["tokens"]
    except OSError as error:
        raise DataError(
            f"Cannot keep the tokens of {path} in {folder.parent}: {error}. "
            "Set ELASTIC_CACHE_DIR to a local folder with room for them."
        ) from None


def _cache_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.environ.get("ELASTIC_CACHE_DIR") or f"{home}/elastic", "tokens").expanduser()


def _fingerprint(texts: Iterator[tuple[str, bool]]) -> str:
    """A hash of the text: reading is far quicker than tokenizing, and mtimes can mislead."""
    digest = xxhash.xxh3_128()
    for text, ends in texts:
        digest.update(text.encode() + (b"\xff" if ends else b""))
    return digest.hexdigest()


def _marks(tokenizer: Any) -> tuple[list[int], list[int]]:
    """The token ids that go before a document, and those that go after it."""
    first = tokenizer.bos_token_id
    last = tokenizer.eos_token_id
    begins = tokenizer("a")["input_ids"][:1] == [first]
    return [first] if begins else [], [] if last is None else [last]


def _samples(
    texts: Iterator[tuple[str, bool]], tokenizer: Any, context: int
) -> Iterator[list[int]]:
    """Cuts each document into samples. Neighbours share a token, so each is predicted once."""
    before, after = _marks(tokenizer)
    rest = list(before)
    while group := list(itertools.islice(texts, 32)):
        encoded = tokenizer([text for text, _ in group], add_special_tokens=False, verbose=False)
        for ids, (_, ends) in zip(encoded["input_ids"], group, strict=True):
            rest += ids + after if ends else ids
            starts = range(0, len(rest) - (1 if ends else context - 1), context - 1)
            yield from (rest[start : start + context] for start in starts)
            rest = list(before) if ends else rest[len(starts) * (context - 1) :]


def _write(file: Path, samples: Iterator[list[int]]) -> None:
    draft = file.with_name("draft")
    try:
        with draft.open("wb") as sink:
            with pa.ipc.new_file(sink, _SCHEMA) as writer:
                while batch := list(itertools.islice(samples, 1024)):
                    writer.write_batch(pa.record_batch([batch], schema=_SCHEMA))
            sink.flush()
            os.fsync(sink.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
