"""Samples of whole documents, alone or packed, with a loss on some of their tokens."""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from torch.nn.utils.rnn import pad_sequence

from elastic.data.records import IGNORED


class ScoredSamples:
    """A dataset of the documents `rows` of `table`. With `pack_to`, several share a sample."""

    def __init__(self, table: pa.Table, rows: range, pack_to: int | None) -> None:
        self._table = table.slice(rows.start, len(rows))
        self._columns = [name for name in ("tokens", "scored") if name in table.column_names]
        self._pack_to = pack_to
        lengths = pc.list_value_length(self._table["tokens"]).to_numpy()
        self._packs = packs(lengths, pack_to) if pack_to else None

    @cached_property
    def elastic_fingerprint(self) -> str:
        digest = xxhash.xxh3_128(repr(self._pack_to).encode())
        for name in self._columns:
            for chunk in self._table[name].chunks:
                digest.update(chunk.value_lengths().to_numpy())
                digest.update(chunk.flatten().to_numpy(zero_copy_only=False).tobytes())
        return digest.hexdigest()

    def __len__(self) -> int:
        return len(self._table if self._packs is None else self._packs)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        if self._packs is None:
            return self._document(index)
        documents = [self._document(row) for row in self._packs[index]]
        for document in documents:
            document["position_ids"] = torch.arange(len(document["input_ids"]))
        return {name: torch.cat([each[name] for each in documents]) for name in documents[0]}

    def _document(self, row: int) -> dict[str, torch.Tensor]:
        tokens, *given = (torch.tensor(self._table[name][row].as_py()) for name in self._columns)
        scored = given[0] if given else torch.ones_like(tokens, dtype=torch.bool)
        scored[0] = False  # else the document before it would predict it
        return {"input_ids": tokens, "scored": scored}


def packs(lengths: np.ndarray, room: int) -> list[list[int]]:
    """Groups of indices whose lengths fit into `room`. The longest go first, to the best fit."""
    groups: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []
    for index in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[index])
        if (at := bisect.bisect_left(rooms, length)) == len(rooms):
            groups.append(group := [])
            left = room
        else:
            left = rooms[at]
            group = with_room[left].pop()
            if not with_room[left]:
                del rooms[at]
        group.append(index)
        if not with_room[left - length]:
            bisect.insort(rooms, left - length)
        with_room[left - length].append(group)
    return sorted(map(sorted, groups))  # near the file's order, and not by length


def collate(samples: Sequence[Mapping[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
    batch = {
        name: pad_sequence([sample[name] for sample in samples], batch_first=True)
        for name in ("input_ids", "scored")
    }
    batch["labels"] = batch["input_ids"].where(batch["scored"], IGNORED)
    places = torch.arange(batch["input_ids"].shape[1])
    lengths = [len(sample["input_ids"]) for sample in samples]
    if "position_ids" not in samples[0]:
        return batch | {"attention_mask": (places < torch.tensor(lengths)[:, None]).long()}
    # The padding is one more document.
    positions = [
        torch.cat([sample["position_ids"], places[: len(places) - length]])
        for sample, length in zip(samples, lengths, strict=True)
    ]
    return batch | {"position_ids": torch.stack(positions)}


def scored_logits(model: Any, inputs: Mapping[str, Any], wanted: torch.Tensor) -> torch.Tensor:
    """The logits at the places `wanted`, one to a row. The others are not even computed."""
    with _head_only_at(model, wanted):
        logits = model(**inputs, use_cache=False).logits
    return logits[wanted] if logits.shape[:2] == wanted.shape else logits[0]


@contextlib.contextmanager
def _head_only_at(model: Any, wanted: torch.Tensor) -> Iterator[None]:
    def select(_head: Any, inputs: tuple[Any, ...]) -> Any:
        fits = inputs and inputs[0].shape[:-1] == wanted.shape
        return (inputs[0][wanted][None], *inputs[1:]) if fits else None

    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    # `train.compile` has replaced `forward`, and would compile again for each hook.
    if head is None or "forward" in vars(model):
        yield
        return
    with head.register_forward_pre_hook(select):
        yield
