"""Chat files as a table of documents, tokenized once on each node."""

import contextlib
import itertools
import json
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from elastic import DataError
from elastic.data.host import Host, current_host
from elastic.recipes import chat_rows
from elastic.recipes.chat_formats import FIELDS, UnusableRow, chat_of
from elastic.recipes.chat_template import ChatEncoder
from elastic.recipes.documents import pieces
from elastic.recipes.sources import TextSource
from elastic.recipes.tokens import cached, rules_of
from elastic.util.printable import printable

# `row` counts through all files. `cut` is the row's place, if `context` has cut an answer off.
_SCHEMA = pa.schema(
    [
        ("tokens", pa.list_(pa.int32())),
        ("scored", pa.list_(pa.bool_())),
        ("row", pa.int64()),
        ("cut", pa.string()),
    ]
)
# Raise this when the same rows would give other documents, so that caches are made anew.
_RULES_VERSION = 2
_SAMPLED_ROWS = 100
_MOST_NAMED = 30
NOT_STREAMED = "Chats cannot be streamed or mixed: give one plain path, such as a folder."


def holds_chats(path: str, text_field: str) -> bool:
    """For a path that has failed as text: whether its rows are chats instead."""
    if text_field not in ("text", "messages", "conversations"):
        return False
    rows: list[dict[str, Any]] = []
    try:
        for _, row in itertools.islice(chat_rows.rows(chat_rows.files_at(path)[0]), _SAMPLED_ROWS):
            rows.append(row)
    except DataError as error:
        if not rows:  # a missing `text` would hide the cause; with rows, their reader names it
            raise error from None
    has_text = any(isinstance(row.get(text_field), str) for row in rows)
    return not has_text and any(row.keys() & FIELDS for row in rows)


def warn_of_unused_chats(path: str) -> None:
    """For a path whose `text` is trained on. Only local JSON is cheap to look into."""
    with contextlib.suppress(DataError, UnusableRow):
        files = list(filter(chat_rows.is_local_json, chat_rows.files_at(path)[0]))
        for place, row in itertools.islice(chat_rows.rows(files), 1):
            chat_of(row)
            _warn(
                f"{place} is a chat, but the file has a field `text`, and only that is trained "
                "on. For the chats, set text_field to null"
            )


def refuse_chats_among(sources: TextSource | dict[str, TextSource]) -> None:
    """Streams cut documents, which would part an answer from its prompt."""
    for source in sources.values() if isinstance(sources, dict) else [sources]:
        if not source.stream and chat_rows.is_local_json(source.path):
            try:
                next(pieces(source.path, source.text_field), None)
            except DataError:
                if holds_chats(source.path, source.text_field):
                    raise DataError(f"{source} holds chats. {NOT_STREAMED}") from None


def row_starts(table: pa.Table) -> Sequence[int]:
    """Where each chat's documents begin, so that all are held out or none. Text has one each."""
    if "row" not in table.column_names:
        return range(len(table))
    return np.unique(table["row"].to_numpy(), return_index=True)[1].tolist()


def tokenized_chats(
    path: str, tokenizer: Any, context: int, assistant_only: bool, stops: Collection[int]
) -> pa.Table:
    tables, others = chat_rows.files_at(path)
    if not tables:
        raise DataError(f"{path} has no chats. Those are rows of a .jsonl, .json or .parquet file.")
    if others:
        more = f", nor are {len(others) - 1:,} more files" if len(others) > 1 else ""
        _warn(f"{others[0]} is not trained on beside the chats{more}. It is no table of chats")
    digest = xxhash.xxh3_128()
    for row in chat_rows.rows(tables):
        digest.update(ascii(row).encode())
    template = (tokenizer.chat_template, tokenizer.special_tokens_map, sorted(stops))
    settings = (path, context, assistant_only, template, rules_of(tokenizer))
    documents = _documents(tables, ChatEncoder(tokenizer, assistant_only, stops), context)
    table = cached(path, settings, f"{digest.hexdigest()}-{_RULES_VERSION}", _SCHEMA, documents)
    if cut := pc.drop_null(table["cut"]):
        _warn(
            f"context ({context} tokens) cuts off the end of {len(cut):,} of {len(table):,} "
            f"chats, first that of {cut[0]}. Raise it to train on all of their answers"
        )
    return table


def _documents(tables: list[str], encode: ChatEncoder, context: int) -> Iterator[tuple[Any, ...]]:
    too_long: list[tuple[str, int]] = []
    unusable: list[str] = []
    for number, (place, row) in enumerate(chat_rows.rows(tables)):
        try:
            _check_characters(row)
            documents = encode(chat_of(row))
            # A document's first token is never predicted.
            documents = [each for each in documents if any(each.scored[1:])]
            if not documents:
                raise UnusableRow("it has no token to train on")
        except UnusableRow as error:
            unusable.append(printable(f"{place}: {error}."))
            if len(unusable) == _MOST_NAMED:
                unusable.append("Later rows were not looked at.")
                break
            continue
        fitting = [each for each in documents if any(each.scored[1:context])]
        cut = place if any(any(each.scored[context:]) for each in documents) else None
        if not fitting:
            too_long.append((place, len(documents[0].tokens)))
        for tokens, scored in fitting:
            yield tokens[:context], scored[:context], number, cut
            cut = None
    if unusable:
        raise DataError("\n".join(unusable))
    if too_long:
        others = f", as in {len(too_long) - 1:,} more rows" if len(too_long) > 1 else ""
        raise DataError(
            f"{too_long[0][0]}: the prompt leaves no room for the answer in {context} tokens"
            f"{others}. Raise context to {max(length for _, length in too_long)}, or remove such "
            "rows."
        )


def _check_characters(row: dict[str, Any]) -> None:
    """JSON can spell half of a character, which no tokenizer takes."""
    try:
        json.dumps(row, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise UnusableRow(f"it has half of a character, {half}") from None


def _warn(message: str) -> None:
    (current_host.get() or Host()).warn(f"CausalLM: {message}")
