"""Documents as token ids. Those of a plain path are tokenized once on each node, and mapped."""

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
from elastic.util.credentials import without_credentials

# `own_mark`: the sample holds a start or end token that was in the text already.
_SCHEMA = pa.schema([("tokens", pa.list_(pa.int32())), ("own_mark", pa.bool_())])
# Raise this when the same text would give other samples, so that caches are made anew.
_RULES_VERSION = 2
# Part of a fingerprint, so that the refusal of a checkpoint from before these rules says why.
_OWN_MARKS = " (the text's own start and end tokens are not doubled, as older versions did)"


class TokenSamples:
    """A dataset of the samples `rows` of `samples`, each a tensor of token ids."""

    def __init__(self, samples: pa.Table, rows: range) -> None:
        self._tokens = samples["tokens"]
        self._own_marks = samples["own_mark"]
        self._rows = rows

    @cached_property
    def elastic_fingerprint(self) -> str:
        digest = xxhash.xxh3_128()
        for chunk in self._tokens.slice(self._rows.start, len(self._rows)).chunks:
            digest.update(chunk.value_lengths().to_numpy())
            digest.update(chunk.flatten().to_numpy())
        own = self._own_marks.slice(self._rows.start, len(self._rows))
        return digest.hexdigest() + (_OWN_MARKS if any(c.true_count for c in own.chunks) else "")

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> torch.Tensor:
        return torch.tensor(self._tokens[self._rows[index]].values.to_numpy(), dtype=torch.long)


def tokenized(path: str, field: str, tokenizer: Any, context: int) -> pa.Table:
    """The samples of the documents at `path`, from this node's cache, which is filled if needed."""
    settings = (path, field, context, _marks(tokenizer), rules_of(tokenizer))
    version = f"{_fingerprint(pieces(path, field))}-{_RULES_VERSION}"
    samples = _samples(pieces(path, field), tokenizer, context)
    return cached(path, settings, version, _SCHEMA, samples)


def rules_of(tokenizer: Any) -> Any:
    """What decides a text's tokens, for a cache's key."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return backend.to_str() if backend else sorted(tokenizer.get_vocab().items())


def cached(
    path: str, settings: Any, version: str, schema: pa.Schema, rows: Iterator[tuple[Any, ...]]
) -> pa.Table:
    """This node's table for `settings`. Only if it is not of this `version` are `rows` read."""
    folder = _cache_folder() / xxhash.xxh3_128_hexdigest(repr(settings).encode())
    file = folder / f"{version}.arrow"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            # Held only while a live worker tokenizes; faults.startup_timeout_s bounds the wait.
            lock_descriptor(lock.fileno())
            if not file.exists():
                for outdated in folder.glob("*.arrow"):
                    outdated.unlink()
                _write(file, schema, rows)
            return pa.ipc.open_file(pa.memory_map(str(file))).read_all()
    except OSError as error:
        raise DataError(
            f"Cannot keep the tokens of {without_credentials(path)} in {folder.parent}: {error}. "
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


class Encoder:
    """Tokenizes text so that a document has one start and one end token, its own or added."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._before, self._after = _marks(tokenizer)
        self._first = tokenizer.bos_token if self._before else None
        self._last = tokenizer.eos_token

    def __call__(self, text: str, begins: bool, ends: bool) -> list[int]:
        text = self.trimmed(text, begins, ends)
        ids = self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
        if begins and ids[:1] != self._before:
            ids = self._before + ids
        # Where one token is both marks, that at the start does not close the document.
        is_closed = ids[-1:] == self._after and (len(ids) > 1 or not begins)
        return ids + self._after if ends and not is_closed else ids

    def trimmed(self, text: str, begins: bool, ends: bool) -> str:
        """`text` without the white space outside its document's own marks."""
        if begins and self._first and text.lstrip().startswith(self._first):
            text = text.lstrip()
        if ends and self._last and text.rstrip().endswith(self._last):
            text = text.rstrip()
        return text


def _encoded(texts: Iterator[tuple[str, bool]], tokenizer: Any) -> Iterator[tuple[list[int], bool]]:
    """Each piece's token ids, with no mark added."""
    encoder = Encoder(tokenizer)
    begins = True
    while group := list(itertools.islice(texts, 32)):
        trimmed = []
        for text, ends in group:
            trimmed.append(encoder.trimmed(text, begins, ends))
            begins = ends
        encoded = tokenizer(trimmed, add_special_tokens=False, verbose=False)
        yield from zip(encoded["input_ids"], (ends for _, ends in group), strict=True)


def _samples(
    texts: Iterator[tuple[str, bool]], tokenizer: Any, context: int
) -> Iterator[tuple[list[int], bool]]:
    """Cuts each document into samples. Neighbours share a token, so each is predicted once."""
    before, after = _marks(tokenizer)
    rest: list[int] = []
    begins = True
    own_start = False
    for ids, ends in _encoded(texts, tokenizer):
        if begins:
            own_start = bool(before) and ids[:1] == before
            rest = [] if own_start else list(before)
        rest += ids
        # Where one token is both marks, that at the start does not close the document.
        own_end = ends and rest[-1:] == after and (len(rest) > 1 or not begins)
        if ends and not own_end:
            rest += after
        starts = range(0, len(rest) - (1 if ends else context - 1), context - 1)
        for start in starts:
            yield rest[start : start + context], own_start or (own_end and start == starts[-1])
            own_start = False
        rest = rest[len(starts) * (context - 1) :]
        begins = ends


def _write(file: Path, schema: pa.Schema, samples: Iterator[tuple[Any, ...]]) -> None:
    draft = file.with_name("draft")
    try:
        with draft.open("wb") as sink:
            with pa.ipc.new_file(sink, schema) as writer:
                while batch := list(itertools.islice(samples, 1024)):
                    writer.write_batch(
                        pa.record_batch(list(zip(*batch, strict=True)), schema=schema)
                    )
            sink.flush()
            os.fsync(sink.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
