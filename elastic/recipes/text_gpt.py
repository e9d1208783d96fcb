"""A small byte-level GPT, trained from scratch on any text."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import functional as F
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from elastic import ConfigError, DataError, Loss, Task
from elastic.data.records import IGNORED
from elastic.recipes import arguments, language, sources
from elastic.recipes.corpus import Corpus
from elastic.recipes.gpt import GPT
from elastic.recipes.readers import Holdout
from elastic.recipes.text_files import Bytes, ByteWindows, text_files

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

_END = b"\xff"
"""Closes each document of a stream or a mixture. No UTF-8 text has this byte."""


@dataclass
class TextGPT(Task):
    """Trains a byte-level GPT from scratch on the text at `path`."""

    path: sources.PathArgument
    """A text file or a folder that every worker can read, or a mixture: names with sources."""
    _: KW_ONLY
    stream: bool = False
    """Read `path` as shards or as a Hub dataset, each row a document."""
    text_field: str = "text"
    subset: str | None = None
    split: str | None = None
    layers: int = 2
    width: int = 64
    heads: int = 4
    context: int = 64
    """Bytes in one sample."""
    dropout: float = 0.1
    lr: float = 3e-3
    weight_decay: float = 0.1
    warmup: float = 0.05
    """The part of the run over which the learning rate rises."""
    eval_fraction: float = 0.05
    """The part of the text, at its end, that is held out. 0 for no evaluation."""
    max_eval_samples: int = 2048

    _corpus = None

    def __post_init__(self) -> None:
        if not isinstance(self.path, str | os.PathLike | Mapping):
            raise ConfigError(f"TextGPT: path is {self.path!r}. Give a text file or a folder.")
        self.path = sources.absolute("." if self.path == "" else self.path)
        arguments.check_flags(self, "stream")
        arguments.check_counts(self, "layers", "width", "heads", "context", "max_eval_samples")
        arguments.check_numbers(self, "lr", "weight_decay")
        arguments.check_numbers(self, "dropout", "warmup", "eval_fraction", below=1)
        if self.width % self.heads:
            raise ConfigError(
                f"TextGPT: {self.heads} heads do not divide a width of {self.width}. "
                "Make width a multiple of heads."
            )
        if packed := sources.sources_of(self, self.text_field):
            holdout = Holdout(self.eval_fraction, self.max_eval_samples, self.context + 1)
            self._corpus = Corpus(packed, _bytes_of, holdout)
        elif "://" in str(self.path) or self.text_field != "text":
            raise ConfigError(
                "TextGPT: a plain path is read as the bytes of local files. For a URI, or the "
                "text_field of rows, add stream: true."
            )

    def model(self) -> GPT:
        return GPT(self.layers, self.width, self.heads, self.context, self.dropout)

    def optimizer(self, model: GPT) -> Optimizer:
        return language.adamw(model, self.lr, self.weight_decay)

    def scheduler(self, optimizer: Optimizer) -> LRScheduler:
        return language.warmup_cosine(optimizer, self.progress.total_steps, self.warmup)

    def dataset(self) -> Any:
        return self._corpus.training() if self._corpus else self._datasets()[0]

    def eval_dataset(self) -> Any:
        if self._corpus:
            return self._corpus.held_out()
        return self._datasets()[1] if self.eval_fraction else None

    def loss(self, model: GPT, batch: torch.Tensor | Mapping[str, torch.Tensor]) -> Loss:
        if isinstance(batch, Mapping):
            # As with a folder's files, one document runs into the next. Only padding is left out.
            tokens = batch["input_ids"]
            targets = tokens.masked_fill(batch["document_ids"] < 0, IGNORED)[:, 1:].flatten()
            entropy = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), targets)
            return Loss(entropy, weight=(targets != IGNORED).sum())
        logits = model(batch[:, :-1]).flatten(0, 1)
        targets = batch[:, 1:].flatten()
        return Loss(F.cross_entropy(logits, targets), weight=len(targets))

    def parallelize(self, model: GPT, mesh: DeviceMesh) -> GPT:
        """Splits each block's attention by heads, and its MLP by hidden units."""
        from torch.distributed.tensor.parallel import (
            ColwiseParallel,
            ParallelStyle,
            RowwiseParallel,
            parallelize_module,
        )

        ranks = mesh["tensor"].size()
        if ranks == 1:
            return model
        if self.heads % ranks:
            raise ConfigError(
                f"TextGPT: mesh.tensor is {ranks}, which does not divide {self.heads} heads. "
                "Make heads a multiple of mesh.tensor."
            )
        plan: dict[str, ParallelStyle] = {
            **{name: ColwiseParallel() for name in ("query", "key", "value", "up")},
            **{name: RowwiseParallel() for name in ("mix", "down")},
        }
        for block in model.blocks:
            # Every rank built the same weights from the same seed, so none need be sent.
            parallelize_module(block, mesh["tensor"], plan, src_data_rank=None)
        return model

    def _datasets(self) -> tuple[ByteWindows, ByteWindows]:
        text = Bytes(text_files(str(self.path)))
        windows = (len(text) - 1) // self.context
        needed = 2 if self.eval_fraction else 1
        if windows < needed:
            raise DataError(
                f"{self.path} holds {len(text)} bytes of text, and a context of {self.context} "
                f"needs at least {needed * self.context + 1}. Add text, or lower `context`."
            )
        train, held_out = language.split(windows, self.eval_fraction, self.max_eval_samples)
        return ByteWindows(text, self.context, train), ByteWindows(text, self.context, held_out)


def _bytes_of(text: str, begins: bool, ends: bool) -> bytes:
    return text.encode() + (_END if ends else b"")
